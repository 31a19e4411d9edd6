"""The kernel's error on captured activations, beside plain attention's in the same dtype."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch
from torch import Tensor

import accel


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q * q.shape[-1] ** -0.5, k)
    keep = torch.ones_like(scores, dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(~keep, -torch.inf).softmax(-1), v)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="from benchmarks.accuracy.capture_activations")
    device = accel.get_accelerator().device()
    layers = torch.load(parser.parse_args().file, map_location=device, weights_only=True)
    print("| layer | dtype | queries | accel's largest error | plain attention's | ratio |")
    print("|---" * 6 + "|")
    ratios = []
    for layer, tensors in layers.items():
        for dtype in (torch.bfloat16, torch.float16):
            for queries in (1, tensors[0].shape[1]):
                q, k, v = (x.to(dtype) for x in (tensors[0][:, -queries:], *tensors[1:]))
                exact = plain_attention(q.double(), k.double(), v.double())
                outs = (
                    accel.attention(q, k, v, causal=True, backend="triton"),
                    plain_attention(q, k, v),
                )
                own, plain = (float((out - exact).abs().max()) for out in outs)
                ratios.append(own / plain)
                figures = f"{own:.1e} | {plain:.1e} | {ratios[-1]:.2f}"
                print(f"| {layer} | {dtype} | {queries} | {figures} |")
    print(f"largest ratio: {max(ratios):.2f}")
    return int(not all(ratio <= 2 for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main())
