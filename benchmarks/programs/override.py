"""Times diffusers' transformers with and without the SDPA override."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import accel
from accel._platform.device import describe
from accel._samples.timing import Thunk, host_microseconds
from accel.compat.sdpa import override
from benchmarks.turns import medians_in_turns

DEVICE = torch.device(accel.get_accelerator().device())
DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
_TEXT_TOKENS = 512

Context = Callable[[], contextlib.AbstractContextManager[object]]


class Case(NamedTuple):
    name: str
    model: Any
    x: Tensor
    others: dict[str, Tensor]

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.model(x, **self.others).sample
        return out


def _dit_cases(is_tiny: bool, dtype: torch.dtype) -> Iterator[Case]:
    """DiT-XL/2. One small image is bound by host time, so the override's own cost shows most."""
    sizes = {"num_layers": 2, "num_attention_heads": 2} if is_tiny else {}
    model = _built("DiTTransformer2DModel", dtype, **sizes)
    for batch, side in [(2, 16)] if is_tiny else [(1, 32), (32, 32), (8, 64)]:
        x = torch.randn(batch, 4, side, side, dtype=dtype, device=DEVICE)
        labels = torch.arange(batch, device=DEVICE)
        name = f"DiT, {batch} x {side * side // 4} tokens"
        yield Case(name, model, x, {"timestep": labels + 500, "class_labels": labels})


def _flux_cases(is_tiny: bool, dtype: torch.dtype) -> Iterator[Case]:
    """FLUX.1's width, with 2 of its 19 double blocks and 4 of its 38 single ones."""
    sizes = {"num_layers": 2, "num_single_layers": 4, "num_attention_heads": 1 if is_tiny else 24}
    model = _built("FluxTransformer2DModel", dtype, **sizes)
    randn = functools.partial(torch.randn, dtype=dtype, device=DEVICE)
    for side in [8] if is_tiny else [32, 64]:
        steps = torch.arange(float(side), device=DEVICE)
        others = {
            "encoder_hidden_states": randn(1, _TEXT_TOKENS, 4096), "timestep": randn(1).sigmoid(),
            "pooled_projections": randn(1, 768), "txt_ids": steps.new_zeros(_TEXT_TOKENS, 3),
            "img_ids": torch.cartesian_prod(steps[:1], steps, steps),
        }  # fmt: skip
        name = f"Flux, 1 x {side * side + _TEXT_TOKENS} tokens"
        yield Case(name, model, randn(1, side * side, 64), others)


def _built(name: str, dtype: torch.dtype, **sizes: int) -> Any:
    with DEVICE:
        model = getattr(importlib.import_module("diffusers"), name)(**sizes)
    return model.type(dtype).eval()


def _milliseconds(thunk: Thunk, contexts: Mapping[str, Context], rounds: int) -> dict[str, float]:
    """Wall times, as the override costs host time."""

    def time(name: str) -> float:
        with contexts[name]():
            return host_microseconds(thunk, DEVICE, calls=1, repeats=3) / 1e3

    return medians_in_turns(time, contexts, rounds)


def _forward_row(case: Case, rounds: int) -> list[str]:
    thunk = torch.no_grad()(functools.partial(case.forward, case.x))
    with override():
        found = thunk()
    _check(found, thunk())
    ms = _milliseconds(thunk, {"torch": contextlib.nullcontext, "accel": override}, rounds)
    return [*(f"{x:.2f}" for x in ms.values()), f"{ms['torch'] / ms['accel']:.3f}x"]


@contextlib.contextmanager
def _math_sdpa() -> Iterator[None]:
    """Under autocast and a JVP, the math kernel's backward pass fails, so cast for it instead."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def in_one_dtype(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        with torch.autocast(DEVICE.type, enabled=False):
            return attend(query.to(DTYPE), key.to(DTYPE), value.to(DTYPE), **options)

    patch = mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", in_one_dtype)
    with sdpa_kernel(SDPBackend.MATH), patch:
        yield


def _jvp_row(case: Case, rounds: int, has_backward: bool) -> list[str]:
    velocity = torch.randn_like(case.x)

    def step() -> Tensor:
        with torch.set_grad_enabled(has_backward):
            # Without autocast, torch's layer norm gives a bf16 input an fp32 tangent on a GPU.
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type != "cpu"):
                out, d_out = torch.func.jvp(case.forward, (case.x,), (velocity,))[:2]
            tangent: Tensor = d_out.detach()
            del d_out  # MeanFlow stops the tangent's gradient, and so frees its graph.
            if has_backward:
                (out - tangent).square().mean().backward()
                case.model.zero_grad()
        return tangent

    contexts: dict[str, Context] = {"math": _math_sdpa, "accel": override}
    tangents, peaks = {}, {}
    for name, context in contexts.items():
        with context(), contextlib.suppress(torch.OutOfMemoryError):
            tangents[name], peaks[name] = step(), _peak_mib(step)
        case.model.zero_grad()
    if len(tangents) == len(contexts):
        _check(tangents["accel"], tangents["math"])
    ms = _milliseconds(step, {name: contexts[name] for name in peaks}, -(-rounds // 8))
    times = [f"{ms[name]:.2f}" if name in ms else "out of memory" for name in contexts]
    return times + [peaks.get(name, "-") for name in contexts]


def _peak_mib(thunk: Thunk) -> str:
    """What a call needs beyond the weights. torch keeps no such count on a CPU."""
    if DEVICE.type == "cpu":
        return "-"
    module = torch.get_device_module(DEVICE.type)
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    thunk()
    return str((module.max_memory_allocated() - before) >> 20)


def _check(found: Tensor, expected: Tensor) -> None:
    error = float((found - expected).float().norm() / expected.float().norm())
    if not error < 0.05:  # Two right answers in bf16 drift apart over many layers.
        raise SystemExit(f"the override's result is off by {error:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16, help="turns, or an eighth as many JVPs")
    parser.add_argument("--tiny", action="store_true", help="models small enough for a CPU")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds: expected at least 1")
    torch.manual_seed(0)
    cases = [x for build in (_dit_cases, _flux_cases) for x in build(arguments.tiny, DTYPE)]

    beside_math = "math SDPA, ms | override, ms | math SDPA, MiB | override, MiB"
    tables: dict[str, Callable[[Case, int], list[str]]] = {
        "forward | torch, ms | override, ms | speed": _forward_row,
        f"JVP | {beside_math}": functools.partial(_jvp_row, has_backward=False),
        f"JVP and backward | {beside_math}": functools.partial(_jvp_row, has_backward=True),
    }
    print(f"{describe(DEVICE).name}, torch {torch.__version__}, {DTYPE}")
    for heading, row in tables.items():
        print(f"\n| {heading} |\n{'|---' * (heading.count('|') + 1)}|")
        for case in cases:
            print(f"| {case.name} | {' | '.join(row(case, arguments.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
