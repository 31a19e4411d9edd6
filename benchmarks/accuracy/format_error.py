"""Each cache format's size, and its error on captured activations. It needs no GPU."""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import accel
from accel._quant.cache import Cache

FORMATS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "int8": {"format": "int8"},
    "fp8": {"format": "fp8"},
    "fp8, one scale": {"format": "fp8", "scale": "tensor"},
    "fp8_e5m2": {"format": "fp8_e5m2"},
    **{f"int4, groups={n}": {"format": "int4", "groups": n} for n in (8, 4, 2, 1)},
    "mxfp4": {"format": "mxfp4"},
}


def _stored(x: Tensor, options: dict[str, Any] | None) -> Cache:
    return x.bfloat16().float() if options is None else accel.quantize_kv(x, **options)


def _error(q: Tensor, k: Tensor, v: Tensor, k_format: str, v_format: str) -> float:
    exact = accel.attention(q, k, v, causal=True)
    caches = _stored(k, FORMATS[k_format]), _stored(v, FORMATS[v_format])
    return float((accel.attention(q, *caches, causal=True) - exact).norm() / exact.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="from benchmarks.accuracy.capture_activations")
    captured = torch.load(parser.parse_args().file, weights_only=True)
    layers = [[x.float() for x in tensors] for tensors in captured.values()]
    print("| format | bytes for a head of 128 | K and V | K alone | V alone | V, with K in int8 |")
    print("|---" * 6 + "|")
    for name, options in FORMATS.items():
        size = (
            256 if options is None else _stored(torch.ones(1, 1000, 1, 128), options).nbytes // 1000
        )
        errors = [
            statistics.mean(_error(q, k, v, *pair) for q, k, v in layers)
            for pair in ((name, name), (name, "bf16"), ("bf16", name), ("int8", name))
        ]
        print(f"| {name} | {size} | {' | '.join(f'{error:.1%}' for error in errors)} |")


if __name__ == "__main__":
    main()
