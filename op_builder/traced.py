"""Attention under `torch.compile`: custom ops, or else traced torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accel._context import GRADIENTS, TRANSFORMS, refuse_tangents
from accel._device import describe
from accel._problem import RAGGED_FEATURES, Problem, Result
from accel._validate import validate
from accel.kernels import workspace
from accel.kernels.blocks import accumulator, attend_in_blocks
from accel.op_builder import flash_backend, flash_ops, triton_support
from accel.op_builder.backend import announce_fallback, refusal, requested_backend
from accel.op_builder.backends import ATTENTION, REFERENCE, SDPA
from accel.op_builder.op_schema import SCHEMA, flatten, unflatten


def attention(problem: Problem) -> Result:
    spec = validate(problem)
    if not spec.uses(GRADIENTS, TRANSFORMS, "dropout_p"):
        out, lse = _attention(*flatten(problem))
        return out, lse if problem.return_lse else None

    # That op would give zero tangents, and hide its use of the generator.
    limits = tuple(flash_backend.why_not(spec))
    name = _traceable_backend(
        spec.features, limits, spec.dtype, problem.backend, str(problem.q.device)
    )
    if name == "triton":
        return flash_ops.attend(problem)
    attend = (SDPA if name == "sdpa" else REFERENCE).step(spec, on_cpu=False)
    return attend_in_blocks(problem, spec, attend, on_host=not spec.uses(*RAGGED_FEATURES))


def _traceable_backend(
    features: Sequence[str],
    limits: Sequence[str],
    dtype: torch.dtype,
    argument: str | None,
    where: str,
) -> str:
    """`limits` are the FlashAttention kernels' reasons to refuse."""
    requested, device = requested_backend(argument), describe(torch.device(where))
    reasons = {b.name: b.unavailable(device) or b.unsupported(features) for b in ATTENTION.backends}
    reasons["triton"] += [*limits, *triton_support.unsupported_dtype(dtype)]
    if requested is None and device.vendor == "cpu":
        reasons["triton"] += ["the interpreter runs only when it is requested"]
    reasons["ipex"] = reasons["ipex"] or ["cannot be traced"]
    if "batch_invariant" in features:
        for name in ("sdpa", "reference"):
            reasons[name] += ["cannot be traced batch-invariant"]
    name = requested or next((name for name, why in reasons.items() if not why), "reference")
    if reasons[name]:
        raise refusal({name: reasons[name]})
    if requested is None and name != "triton":
        announce_fallback(device, name, reasons["triton"])
    return name


# This is torch.compiler.assume_constant_result, which would import the compiler, and so Triton.
_traceable_backend._dynamo_marked_constant = True  # type: ignore[attr-defined]


@torch.library.custom_op(
    "accel::attention", mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor)"
)
def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    refuse_tangents()
    problem = unflatten(arguments)
    with workspace.keeping_nothing():
        out, lse = ATTENTION.plan(problem.q, problem.k, problem.v, problem.options)._run(problem)
    return out, out.new_empty(0) if lse is None else lse


@_attention.register_fake
def _attention_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = unflatten(arguments)
    spec, q = validate(problem), problem.q
    out = q.new_empty(spec.out_shape, dtype=spec.out_dtype)
    if not problem.return_lse:
        return out, out.new_empty(0)
    return out, q.new_empty(spec.lse_shape, dtype=accumulator(q.dtype))
