"""The split-K op's self-test."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel._problem import Problem, Result
from accel._quantized import QuantizedKV
from accel._sample_caches import CACHES
from accel._workload import (
    Dress,
    Workload,
    as_given,
    batch_invariant,
    dress_name,
    packed_and_masked,
    with_every_term,
    with_lse,
)
from accel.op_builder import merging
from accel.op_builder.backends import ATTENTION
from accel.op_builder.builder import Check

# Bounds on the relative error: a few roundings of each dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def run(problem: Problem, backend: str) -> Result:
    problem = problem._replace(backend=backend)
    return ATTENTION.plan(problem.q, problem.k, problem.v, problem.options)._run(problem)


def relative_error(result: Tensor, expected: Tensor) -> float:
    """Of the worst sequence, so that a short one's large values hide nothing. Keeps any NaN."""
    result, expected = result.to(expected).flatten(1), expected.flatten(1)
    difference = torch.where(result == expected, 0, result - expected).norm(dim=1)
    return float((difference / expected.nan_to_num(neginf=0).norm(dim=1).clamp(min=1e-30)).max())


def reference_output(problem: Problem) -> Tensor:
    """On the problem's own device, which is quick enough for large caches."""
    return run(problem, "reference")[0].float()


def in_fp64_on_cpu(problem: Problem) -> Problem:
    """Where no fault of the device can reach it."""

    def widened(x: Any) -> Any:
        if not isinstance(x, (Tensor, QuantizedKV)):
            return x
        x = x.to("cpu")
        return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x

    return Problem._make(map(widened, problem))


def _exact(problem: Problem) -> Result:
    return run(in_fp64_on_cpu(problem), "reference")


def _worst(results: Result, expected: Result) -> float:
    pairs = [
        (a, b) for a, b in zip(results, expected, strict=True) if a is not None and b is not None
    ]
    return float(torch.tensor([relative_error(*pair) for pair in pairs]).max())  # This keeps NaN.


def _attention_error(workload: Workload, dress: Dress, backend: str, device: torch.device) -> float:
    problem = workload.problem(device)
    if not workload.page_size and isinstance(problem.k, Tensor) and isinstance(problem.v, Tensor):
        for row, length in enumerate(workload.lens):
            problem.k[row, length:] = problem.v[row, length:] = torch.nan
    problem = dress(problem)
    return _worst(run(problem, backend), _exact(problem))


def _merge_error(workload: Workload, backend: str, device: torch.device) -> float:
    problem = with_lse(workload.problem(device))._replace(kv_lens=None)
    halves = slice(problem.k.shape[1] // 2), slice(problem.k.shape[1] // 2, None)
    parts = [run(problem._replace(k=problem.k[:, x], v=problem.v[:, x]), backend) for x in halves]
    lses = [lse for _, lse in parts if lse is not None]
    return _worst(merging.merge([out for out, _ in parts], lses, backend), _exact(problem))


def checks() -> list[Check]:
    ragged, half = (700, 0, 1, 65), torch.float16
    cases: list[tuple[Workload, Dress]] = [
        *((Workload(ragged, 8, 2, dtype=dtype), with_lse) for dtype in TOLERANCE),
        (Workload((1, 2), 4, 4, 64, half), as_given),
        (Workload((4099,), 8, 1, 64, torch.float32, page_size=16), as_given),
        (Workload(ragged, 8, 2, 256, half, page_size=16), as_given),
        (Workload(ragged, 8, 2, 64, half, queries=9, page_size=48), with_every_term),
        (Workload(ragged, 6, 2, 72, half, queries=3), packed_and_masked),
        (Workload((700, 700), 8, 2, 64, half), batch_invariant),
        (Workload(ragged, 16, 1, 576, half, page_size=64, value_dim=512), as_given),
        *((Workload((300, 1), 8, 2, dtype=half, page_size=16, cache=x), with_lse) for x in CACHES),
    ]
    merged = Workload((300, 300), 8, 2, dtype=half)
    return [
        *(
            Check(
                str(workload) + ("" if dress is as_given else f", {dress_name(dress)}"),
                TOLERANCE[workload.dtype],
                partial(_attention_error, workload, dress),
            )
            for workload, dress in cases
        ),
        Check(f"merge of {merged}", TOLERANCE[half], partial(_merge_error, merged)),
    ]
