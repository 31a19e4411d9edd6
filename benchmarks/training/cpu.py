"""How training's time and memory grow on a CPU: python -m benchmarks.training.cpu."""

import time
from collections.abc import Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import profile

import accel
from .passes import Attend, Thunk, check, gradients, header, heads_first, line

_TURNS, _TURN_SECONDS = 5, 1.5


def _peak_bytes(step: Thunk) -> int:
    """The most that torch's allocator holds during `step`, beyond what it held before."""
    with profile(profile_memory=True) as recording:
        step()
    recorded: Any = recording.profiler
    events = [x for x in recorded.kineto_results.events() if x.name() == "[memory]"]
    return int(max(accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns()))))


def _seconds(step: Thunk) -> float:
    """Every turn lasts about as long, since the best of short turns would escape more noise."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _TURN_SECONDS:
        step()
        calls += 1
    return elapsed / calls


def _row(name: str, steps: Mapping[str, Thunk]) -> None:
    sizes = [_peak_bytes(step) / 1e6 for step in steps.values()]
    turns = [[_seconds(step) for step in steps.values()] for _ in range(_TURNS)]
    times = [min(x) for x in zip(*turns, strict=True)]
    cells = (f"{key}: {t:.3f} s, {n:.0f} MB" for key, t, n in zip(steps, times, sizes, strict=True))
    line(name, *cells, f"{times[1] / times[0]:.2f}x", f"{sizes[1] / sizes[0]:.2f}x")


def _leaves(*tokens: int) -> list[Tensor]:
    return [torch.randn(*tokens, heads, 64, requires_grad=True) for heads in (8, 2, 2)]


def _training(attend: Attend, leaves: list[Tensor]) -> Thunk:
    return partial(gradients, attend, leaves, leaves[0].detach())


def _ours(leaves: list[Tensor], **options: Any) -> Thunk:
    return _training(partial(accel.attention, causal=True, **options), leaves)


def _packed(count: int) -> Thunk:
    offsets = torch.arange(count + 1) * 64
    return _ours(_leaves(64 * count), cu_seqlens_q=offsets, cu_seqlens_k=offsets)


def _ragged(count: int) -> Thunk:
    return _ours(_leaves(count, 64), kv_lens=64 - torch.arange(count) % 32)


def _windowed(length: int) -> Thunk:
    return _ours(_leaves(1, length), window=(127, 0))


def main() -> None:
    print(f"Forward and backward, with {torch.get_num_threads()} threads")
    header("causal, 8/2 heads of 64, fp32", "first", "second", "time", "memory")
    for name, step, size in (
        ("packed sequences of 64", _packed, 32),
        ("ragged sequences of up to 64", _ragged, 32),
        ("tokens, under a window of 128", _windowed, 3200),
    ):
        _row(name, {str(n): step(n) for n in (size, 10 * size)})

    leaves = _leaves(1, 8192)
    sdpa = heads_first(partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True))
    theirs = _training(sdpa, leaves)
    for name, ours in (
        ("8192 tokens", _ours(leaves)),
        ("8192 tokens, with kv_lens", _ours(leaves, kv_lens=torch.tensor([8192]))),
    ):
        check(name, ours(), theirs(), 1e-4)
        _row(name, {"torch's SDPA": theirs, "accel": ours})


if __name__ == "__main__":
    main()
