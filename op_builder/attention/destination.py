"""Attention with `out=`: a kernel writes there if it can, and otherwise the result is copied."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accel._calls.attention import AttentionCall, Result, tensors_of
from accel._common.aliasing import guard_offsets
from accel._common.checks import check_shape, check_tensor, check_writable
from accel._common.torch_state import is_lazy, is_watched, shares_storage, transforms_active
from accel._quant.cache import Cache
from . import traced
from .backends.base import Plan
from .dispatch import ATTENTION, as_call


def attend(q: Tensor, k: Cache, v: Cache, out: Tensor | None, **options: Any) -> Result:
    if torch.compiler.is_compiling():
        call = as_call(q, k, v, options)
        result, lse = traced.attention(call)
        if out is None:
            return result, lse
        _check(out, call)
        guard_offsets([out])
        return out.copy_(result), lse

    plan, call = ATTENTION.plan(q, k, v, options), AttentionCall(q, k, v, **options)
    if out is None:
        return plan._run(call)
    _check(out, call)
    if _is_written_in_place(out, plan, call):
        torch.autograd.graph.increment_version(out)
        return plan._run(call, out)
    result, lse = plan._run(call)
    return out.copy_(result), lse


def explain(q: Tensor, k: Cache, v: Cache, out: Tensor | None = None, **options: Any) -> Plan:
    plan = ATTENTION.plan(q, k, v, options)
    if out is None:
        return plan
    call = AttentionCall(q, k, v, **options)
    _check(out, call)
    is_copied = not _is_written_in_place(out, plan, call)
    return replace(plan, notes=[*plan.notes, *["the result is copied to out"] * is_copied])


def _check(out: Tensor, call: AttentionCall) -> None:
    """`call` has been validated."""
    q = call.q
    check_tensor("out", out, (call.out_dtype or q.dtype,), q)
    if out.shape != (*q.shape[:-1], call.v.shape[-1]):
        rows = [("q's", size) for size in q.shape[:-1]]
        check_shape("out", out, *rows, ("value_dim", call.v.shape[-1]))
    if not out.is_contiguous():
        check_writable("out", out)
    tensors = (out, *tensors_of(call)) if torch.is_grad_enabled() else ()
    if any(x is not None and x.requires_grad for x in tensors):
        raise ValueError("out: expected None, as a tensor of this call requires a gradient")


def _is_written_in_place(out: Tensor, plan: Plan, call: AttentionCall) -> bool:
    if not plan._takes_out or type(out) is not Tensor or transforms_active() or is_watched():
        return False
    if not out.is_contiguous() or is_lazy(out) or out.data_ptr() % 16:
        return False
    if out.is_inference() and not torch.is_inference_mode_enabled():  # `copy_` raises the error.
        return False
    # One program may store its rows while another still reads the inputs.
    return not any(x is not None and shares_storage(x, out) for x in tensors_of(call))
