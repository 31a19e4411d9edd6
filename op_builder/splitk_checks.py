"""The split-K op's self-test."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from accel._problem import Problem, Result
from accel._workload import (
    Dress,
    Workload,
    as_given,
    dress_name,
    packed_and_masked,
    with_every_term,
    with_lse,
)
from accel.op_builder import merging
from accel.op_builder.backends import DECODE
from accel.op_builder.builder import Check

# Bounds on the relative error: a few roundings of each dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def run(problem: Problem, backend: str) -> Result:
    problem = problem._replace(backend=backend)
    return DECODE.plan(problem.q, problem.k, problem.v, problem.options)._run(problem)


def relative_error(result: Tensor, expected: Tensor) -> float:
    """Of the worst sequence, so that a short one's large values hide nothing. Keeps any NaN."""
    result, expected = result.to(expected).flatten(1), expected.flatten(1)
    difference = torch.where(result == expected, 0, result - expected).norm(dim=1)
    return float((difference / expected.nan_to_num(neginf=0).norm(dim=1).clamp(min=1e-30)).max())


def reference_output(problem: Problem) -> Tensor:
    """On the problem's own device, which is quick enough for large caches."""
    return run(problem, "reference")[0].float()


def _exact(problem: Problem) -> Result:
    """In fp64 on the CPU, where no fault of the device can reach it."""
    tensors = [t if t is None else t.cpu() for t in problem.tensors]
    tensors = [t.double() if t is not None and t.is_floating_point() else t for t in tensors]
    return run(Problem._make([*tensors, *problem[len(tensors) :]]), "reference")


def _worst(results: Result, expected: Result) -> float:
    pairs = [
        (a, b) for a, b in zip(results, expected, strict=True) if a is not None and b is not None
    ]
    return float(torch.tensor([relative_error(*pair) for pair in pairs]).max())  # This keeps NaN.


def _attention_error(workload: Workload, dress: Dress, backend: str, device: torch.device) -> float:
    problem = workload.problem(device)
    if not workload.page_size:
        for row, length in enumerate(workload.lens):
            problem.k[row, length:] = problem.v[row, length:] = torch.nan
    problem = dress(problem)
    return _worst(run(problem, backend), _exact(problem))


def _merge_error(workload: Workload, backend: str, device: torch.device) -> float:
    problem = with_lse(workload.problem(device))._replace(kv_lens=None)
    halves = zip(problem.k.chunk(2, 1), problem.v.chunk(2, 1), strict=True)
    parts = [run(problem._replace(k=k, v=v), backend) for k, v in halves]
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
