"""Block-scaled weights beside bf16 ones on one GPU: python -m benchmarks.matmul."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import accel
from accel._samples.timing import copies_for_cold_cache, device_microseconds
from benchmarks.limit import read_microseconds

DEVICE = torch.device("cuda", 0)
SIZE = 8192
ROWS = (1, 4, 16, 64, 256, 4096)


def _time(
    multiply: Callable[[Tensor, Any], Tensor], x: Tensor, weights: Sequence[Any], expected: Tensor
) -> float:
    error = float((multiply(x, weights[0]).float() - expected).norm() / expected.norm())
    if not error < 5e-3:
        raise SystemExit(f"{multiply} is off by {error:.2g}")
    return device_microseconds([functools.partial(multiply, x, w) for w in weights], DEVICE, 9)


@torch.no_grad()
def main() -> None:
    print(torch.cuda.get_device_name(DEVICE), "microseconds\n")
    print(
        "| weights | rows | limit | bf16 | dequantise, then bf16 | accel | against bf16 "
        f"| against dequantising | of the limit |\n{'|---' * 9}|"
    )
    # torch.compile fuses dequantisation into one kernel, where eager torch launches many.
    dequantize = torch.compile(lambda w: w.dequantize(torch.bfloat16), dynamic=False)
    for format in ("mxfp4", "mxfp8"):
        first = accel.quantize_mx(torch.randn(SIZE, SIZE, device=DEVICE), format)
        copies = copies_for_cold_cache(first.nbytes)
        scaled = [
            accel.QuantizedMX(first.blocks.clone(), first.scales.clone()) for _ in range(copies)
        ]
        plain = [
            first.dequantize(torch.bfloat16) for _ in range(copies_for_cold_cache(2 * SIZE**2))
        ]
        limit = read_microseconds(first.nbytes, copies, DEVICE)
        for rows in ROWS:
            x = torch.randn(rows, SIZE, dtype=torch.bfloat16, device=DEVICE)
            expected = x.float() @ plain[0].float().T
            bf16 = _time(lambda x, w: torch.matmul(x, w.T), x, plain, expected)
            decoding = _time(lambda x, w: torch.matmul(x, dequantize(w).T), x, scaled, expected)
            own = _time(accel.scaled_matmul, x, scaled, expected)
            times = " | ".join(f"{us:.1f}" for us in (limit, bf16, decoding, own))
            ratios = f"{bf16 / own:.2f}x | {decoding / own:.2f}x | {limit / own:.0%}"
            print(f"| {format} | {rows} | {times} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
