"""Attention under `torch.compile`: one custom op, or traced torch where derivatives are needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accel._context import GRADIENTS, TRANSFORMS
from accel._device import describe
from accel._problem import RAGGED_FEATURES, Problem, Result, from_tensors, tensors_of
from accel._quantized import parts_of
from accel._validate import validate
from accel.kernels import workspace
from accel.kernels.blocks import accumulator, attend_in_blocks
from accel.op_builder.backend import announce_fallback, refusal, requested_backend
from accel.op_builder.backends import DECODE, REFERENCE, SDPA


def attention(problem: Problem) -> Result:
    spec = validate(problem)
    if spec.uses(GRADIENTS, TRANSFORMS, "dropout_p"):
        # A custom op would give zero tangents, and hide its use of the generator.
        name = _traceable_backend(spec.features, problem.backend, str(problem.q.device))
        attend = (SDPA if name == "sdpa" else REFERENCE).step(spec, on_cpu=False)
        return attend_in_blocks(problem, spec, attend, on_host=not spec.uses(*RAGGED_FEATURES))

    out, lse = _attention(
        list(tensors_of(problem)), parts_of(problem.k)[2], parts_of(problem.v)[2], problem.scale,
        problem.causal, spec.left, spec.right, problem.align, problem.max_seqlen_q,
        problem.max_seqlen_k, problem.softcap, problem.return_lse, problem.num_splits,
        problem.batch_invariant, problem.backend,
    )  # fmt: skip
    return out, lse if problem.return_lse else None


def _traceable_backend(features: Sequence[str], argument: str | None, where: str) -> str:
    requested, device = requested_backend(argument), describe(torch.device(where))
    reasons = {b.name: b.unavailable(device) or b.unsupported(features) for b in DECODE.backends}
    reasons["ipex"] = reasons["ipex"] or ["cannot be traced"]
    if "batch_invariant" in features:
        reasons = {
            name: [*why, "cannot be traced batch-invariant"] for name, why in reasons.items()
        }
    name = requested or ("reference" if reasons["sdpa"] else "sdpa")
    if reasons[name]:
        raise refusal({name: reasons[name]})
    if requested is None:
        announce_fallback(device, name, reasons["triton"])
    return name


# This is torch.compiler.assume_constant_result, which would import the compiler, and so Triton.
_traceable_backend._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _problem(tensors: Sequence[Any], k_format: str, v_format: str, *scalars: Any) -> Problem:
    scale, causal, left, right, align, max_q, max_k, softcap, *overrides = scalars
    window = None if left is None and right is None else (left, right)
    options = scale, causal, window, align, max_q, max_k, softcap, 0.0, *overrides
    return from_tensors(tensors, (k_format, v_format), options)


@torch.library.custom_op(
    "accel::attention",
    mutates_args=(),
    schema="(Tensor?[] tensors, str? k_format, str? v_format, float? scale, bool causal, "
    "SymInt? left, SymInt? right, str align, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k, float? softcap, bool return_lse, "
    "SymInt? num_splits, bool batch_invariant, str? backend) -> (Tensor, Tensor)",
)
def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = _problem(*arguments)
    with workspace.keeping_nothing():
        out, lse = DECODE.plan(problem.q, problem.k, problem.v, problem.options)._run(problem)
    return out, out.new_empty(0) if lse is None else lse


@_attention.register_fake
def _attention_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = _problem(*arguments)
    spec, q = validate(problem), problem.q
    if not problem.return_lse:
        return q.new_empty(spec.out_shape), q.new_empty(0)
    return q.new_empty(spec.out_shape), q.new_empty(spec.lse_shape, dtype=accumulator(q.dtype))
