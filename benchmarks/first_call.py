"""Times a process's first call, and counts the kernels that miss Triton's existing disk cache."""

import time

import torch

import accel
from benchmarks.cases import CASES


def main() -> None:
    accelerator = accel.get_accelerator()
    call = CASES["b1_1k"].call(accelerator.device())
    accelerator.synchronize()
    start = time.perf_counter()
    import triton  # Importing Triton counts towards the first call.

    hits: list[bool] = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
    with torch.no_grad():
        accel.attention(*call[:3], **call.options, backend="triton")
    accelerator.synchronize()
    seconds = time.perf_counter() - start
    print(
        f"{seconds:.2f} s; {hits.count(False)} kernels compiled, {hits.count(True)} from the cache"
    )


if __name__ == "__main__":
    main()
