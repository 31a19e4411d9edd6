"""Block-scaled weights beside bf16 ones on one GPU: python -m benchmarks.mx.matmul."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import accel
from accel._samples.timing import Thunk, copies_for_cold_cache
from benchmarks.limit import read_microseconds
from benchmarks.turns import graphs_in_turns

DEVICE = torch.device("cuda", 0)
SHAPES = (8192, 8192), (28672, 4096), (5760, 2880)
ROWS = (1, 16, 32, 64, 128, 256, 1024, 4096)
_MOST_MARLIN_ROWS = 64  # With more rows, Marlin is slower than bf16 on every shape.
_E2M1 = 562949953487106  # vLLM's number for the type.


def _checked_calls(
    multiply: Callable[[Tensor, Any], Tensor], x: Tensor, weights: Sequence[Any], expected: Tensor
) -> list[Thunk]:
    error = float((multiply(x, weights[0]).float() - expected).norm() / expected.norm())
    if not error < 5e-3:
        raise SystemExit(f"{multiply} is off by {error:.2g}")
    return [functools.partial(multiply, x, w) for w in weights]


def _marlin_calls(x: Tensor, n: int, copies: int) -> list[Thunk]:
    """Marlin needs weights in its own layout, so it gets random codes, and is only timed."""
    rows, k = x.shape
    locks = torch.zeros(1024, dtype=torch.int32, device=DEVICE)
    calls: list[Thunk] = []
    for _ in range(copies):
        codes = torch.empty(k // 16, 2 * n, dtype=torch.int32, device=DEVICE).random_()
        scales = torch.randint(120, 127, (k // 32, n), dtype=torch.uint8, device=DEVICE)
        operands = x, None, codes, None, scales.view(torch.float8_e8m0fnu), None, None, locks
        settings = _E2M1, rows, n, k, False, True, False
        calls.append(functools.partial(torch.ops._C.marlin_gemm, *operands, *settings))
    return calls


def _table(format: str, n: int, k: int, has_marlin: bool) -> None:
    first = accel.quantize_mx(torch.randn(n, k, device=DEVICE), format)
    copies = copies_for_cold_cache(first.nbytes)
    scaled = [accel.QuantizedMX(first.blocks.clone(), first.scales.clone()) for _ in range(copies)]
    plain = [first.dequantize(torch.bfloat16) for _ in range(copies_for_cold_cache(2 * n * k))]
    limit = read_microseconds(first.nbytes, copies, DEVICE)
    for rows in ROWS:
        x = torch.randn(rows, k, dtype=torch.bfloat16, device=DEVICE)
        expected = x.float() @ plain[0].float().T
        calls = {
            "bf16": _checked_calls(lambda x, w: torch.matmul(x, w.T), x, plain, expected),
            "accel": _checked_calls(accel.scaled_matmul, x, scaled, expected),
        }
        if has_marlin and rows <= _MOST_MARLIN_ROWS:
            calls["Marlin"] = _marlin_calls(x, n, copies)
        us = graphs_in_turns(calls, DEVICE)
        cells = [f"{format}, {n} x {k}", str(rows)]
        cells += [f"{time:.1f}" for time in (limit, us["bf16"], us["accel"])]
        cells += [f"{us[x] / us['accel']:.2f}x" if x in us else "-" for x in ("bf16", "Marlin")]
        print(f"| {' | '.join(cells)} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--marlin", type=Path, help="vLLM 0.35's _C_stable_libtorch.abi3.so")
    library = parser.parse_args().marlin
    if library:
        torch.ops.load_library(library)
    print(torch.cuda.get_device_name(DEVICE), "microseconds\n")
    print(
        f"| weights | rows | limit | bf16 | accel | against bf16 | against Marlin |\n{'|---' * 7}|"
    )
    for shape in SHAPES:
        _table("mxfp4", *shape, has_marlin=library is not None)
    _table("mxfp8", *SHAPES[0], has_marlin=False)


if __name__ == "__main__":
    main()
