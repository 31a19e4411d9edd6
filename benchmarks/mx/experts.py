"""gpt-oss-20b's experts in MXFP4 beside bf16, on one GPU: python -m benchmarks.mx.experts.

Both sides get the same rows, already sorted by expert. "products" is the two grouped matmuls alone.
"layer" adds the biases and the activation, which `torch.compile` fuses for each side.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import accel
from accel._samples.timing import copies_for_cold_cache
from benchmarks.turns import graphs_in_turns

DEVICE = torch.device("cuda", 0)
EXPERTS, CHOSEN, WIDTH = 32, 4, 2880
TOKENS = (1, 2, 4, 8, 16, 32, 64)


class Pair(NamedTuple):
    """The weights, or the biases, of a layer's two products."""

    up: Any
    down: Any


class Step(NamedTuple):
    x: Tensor
    experts: Tensor
    """The expert of each row."""
    offsets: Tensor
    biases: Pair


def _gated(x: Tensor) -> Tensor:
    gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


_activate = torch.compile(_gated)
_add_and_activate = torch.compile(lambda x, bias, experts: _gated(x + bias[experts]))
_add = torch.compile(lambda x, bias, experts: x + bias[experts])


def _bf16_product(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(x, w.mT, offsets)


def _products(multiply: Callable[..., Tensor], step: Step, w: Pair) -> list[Tensor]:
    return [multiply(step.x, each, step.offsets) for each in w]


def _bf16_layer(step: Step, w: Pair) -> list[Tensor]:
    x = _add_and_activate(_bf16_product(step.x, w.up, step.offsets), step.biases.up, step.experts)
    return [_add(_bf16_product(x, w.down, step.offsets), step.biases.down, step.experts)]


def _accel_layer(step: Step, w: Pair) -> list[Tensor]:
    x = _activate(accel.grouped_matmul(step.x, w.up, step.offsets, step.biases.up))
    return [accel.grouped_matmul(x, w.down, step.offsets, step.biases.down)]


def _random_step(tokens: int, biases: Pair) -> Step:
    """Each token chooses its experts uniformly."""
    experts = torch.rand(tokens, EXPERTS, device=DEVICE).topk(CHOSEN).indices.flatten().sort()[0]
    x = torch.randn(len(experts), WIDTH, dtype=torch.bfloat16, device=DEVICE)
    return Step(x, experts, experts.bincount(minlength=EXPERTS).cumsum(0).int(), biases)


def _compare(step: Step, *sides: tuple[Callable[..., list[Tensor]], Sequence[Pair]]) -> str:
    for expected, found in zip(*(run(step, copies[0]) for run, copies in sides), strict=True):
        error = float((found.float() - expected).norm() / expected.float().norm())
        if not error < 1e-2:
            raise SystemExit(f"accel is off by {error:.2g}")
    plain, scaled = ([functools.partial(run, step, w) for w in copies] for run, copies in sides)
    bf16, own = graphs_in_turns({"bf16": plain, "accel": scaled}, DEVICE).values()
    return f"{bf16:.1f} | {own:.1f} | {bf16 / own:.2f}x"


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(DEVICE), "microseconds\n")
    print(
        "| tokens | experts in use | products: bf16 | accel | ratio | layer: bf16 | accel | ratio |"
        f"\n{'|---' * 8}|"
    )
    heights = 2 * WIDTH, WIDTH
    values = (torch.randn(EXPERTS, n, WIDTH, device=DEVICE) * WIDTH**-0.5 for n in heights)
    first = [accel.quantize_mx(w, "mxfp4") for w in values]
    biases = Pair(*(torch.randn(EXPERTS, n, device=DEVICE).bfloat16() for n in heights))
    # One token reads the fewest bytes, so it decides how many copies keep the cache cold.
    scaled = [
        Pair(*(accel.QuantizedMX(w.blocks.clone(), w.scales.clone()) for w in first))
        for _ in range(copies_for_cold_cache(sum(w[:CHOSEN].nbytes for w in first)))
    ]
    plain = [
        Pair(*(w.dequantize(torch.bfloat16) for w in first))
        for _ in range(copies_for_cold_cache(2 * CHOSEN * sum(heights) * WIDTH))
    ]
    for tokens in TOKENS:
        step = _random_step(tokens, biases)
        products = _compare(
            step,
            (functools.partial(_products, _bf16_product), plain),
            (functools.partial(_products, accel.grouped_matmul), scaled),
        )
        layer = _compare(step, (_bf16_layer, plain), (_accel_layer, scaled))
        print(f"| {tokens} | {len(step.experts.unique())} | {products} | {layer} |", flush=True)


if __name__ == "__main__":
    main()
