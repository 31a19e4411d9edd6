"""Attention under `torch.compile`: custom ops, or else traced torch."""

from typing import Any

import torch
from torch import Tensor

from accel._calls.attention import RAGGED_FEATURES, AttentionCall, Result
from accel._calls.indices import checked_attention
from accel._calls.schema import SCHEMA, flatten, unflatten
from accel._calls.validate import validate
from accel._common.torch_state import GRADIENTS, TRANSFORMS, refuse_tangents
from accel.kernels.fallback.attention import attend_in_blocks
from accel.kernels.fallback.blockwise import accumulator
from accel.kernels.runtime import workspace
from ..common.choice import choose_while_tracing
from .backends import flash_autograd, sdpa_autograd
from .backends.sdpa import REFERENCE, SDPA
from .dispatch import ATTENTION


def attention(call: AttentionCall) -> Result:
    spec = validate(call)
    if not spec.uses(GRADIENTS, TRANSFORMS, "dropout_p"):
        out, lse = _attention(*flatten(call))
        return out, lse if call.return_lse else None

    # `_attention` would give zero tangents, and hide dropout's use of the random generator.
    limits = {name: backend.limits(spec) for name, backend in ATTENTION.backends.items()}
    if spec.uses("batch_invariant"):
        for name in ("sdpa", "reference"):
            limits[name] += ["cannot be traced batch-invariant"]
    name = choose_while_tracing(call.backend, call.q, limits, list(limits))
    call = checked_attention(call, spec)
    if name == "triton":
        return flash_autograd.attend(call)
    if not spec.uses(TRANSFORMS) and type(call.q) in (Tensor, torch.nn.Parameter):
        return sdpa_autograd.attend(call, name)
    attend = (SDPA if name == "sdpa" else REFERENCE).step(spec, on_cpu=False)
    return attend_in_blocks(call, spec, attend, on_host=not spec.uses(*RAGGED_FEATURES))


@torch.library.custom_op(
    "accel::attention", mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor)"
)
def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    refuse_tangents()
    call = unflatten(arguments)
    with workspace.keeping_nothing():
        out, lse = ATTENTION.plan(call.q, call.k, call.v, call.options)._run(call)
    return out, out.new_empty(0) if lse is None else lse


@_attention.register_fake
def _attention_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = unflatten(arguments)
    spec, q = validate(call), call.q
    out = q.new_empty(spec.out_shape, dtype=spec.out_dtype)
    if not call.return_lse:
        return out, out.new_empty(0)
    return out, q.new_empty(spec.lse_shape, dtype=accumulator(q.dtype))
