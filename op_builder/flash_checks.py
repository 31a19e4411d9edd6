"""The FlashAttention op's self-test: outputs, gradients and tangents."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad

from accel._problem import Problem
from accel._workload import Dress, Workload, dress_name, with_every_term, without_lengths
from accel.op_builder.builder import Check
from accel.op_builder.splitk_checks import TOLERANCE, in_fp64_on_cpu, relative_error, run

Derive = Callable[[Problem, str], list[Tensor]]


def _plain_inputs(problem: Problem) -> list[Tensor]:
    return [x.detach() for x in problem[:3] if isinstance(x, Tensor)]


def gradients(problem: Problem, backend: str) -> list[Tensor]:
    inputs = [x.requires_grad_() for x in _plain_inputs(problem)]
    with torch.enable_grad():
        out, _ = run(Problem._make([*inputs, *problem[3:]]), backend)
        return [out.detach(), *torch.autograd.grad(out, inputs, problem.q.flip(-1))]


def tangents(problem: Problem, backend: str) -> list[Tensor]:
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, x.flip(-1)) for x in _plain_inputs(problem)]
        out, _ = run(Problem._make([*duals, *problem[3:]]), backend)
        return [x for x in forward_ad.unpack_dual(out) if x is not None]


def _error(
    workload: Workload, dress: Dress, derive: Derive, backend: str, device: torch.device
) -> float:
    problem = dress(workload.problem(device))
    pairs = zip(derive(problem, backend), derive(in_fp64_on_cpu(problem), "reference"), strict=True)
    return float(torch.tensor([relative_error(*pair) for pair in pairs]).max())  # This keeps NaN.


def checks() -> list[Check]:
    cases: list[tuple[Workload, Dress]] = [
        (Workload((300,), 2, 1, 128, torch.bfloat16, 300), without_lengths),
        (Workload((150,), 2, 2, 64, torch.float32, 150), without_lengths),
        (Workload((200, 90), 3, 1, 72, torch.float16, 50), with_every_term),
    ]
    return [
        Check(
            f"{derive.__name__} of {workload}, {dress_name(dress)}",
            2 * TOLERANCE[workload.dtype],  # A derivative rounds twice as many operands.
            partial(_error, workload, dress, derive),
        )
        for workload, dress in cases
        for derive in (gradients, tangents)
    ]
