"""Checks an append, and sends it to Triton or to torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel import _env
from accel._append import (
    Append,
    append_tensors,
    capacity_of,
    check_append_values,
    check_separate,
    check_start,
    shares_scales,
    validate_append,
)
from accel._context import GRADIENTS, context_needs, is_watched, transforms_active
from accel._device import describe
from accel._quantized import Cache, encoding_of, from_parts, parts_of
from accel.kernels import append_torch
from accel.kernels.arguments import MAX_LENGTH
from accel.op_builder import kernel_choice
from accel.op_builder.backend import refusal
from accel.op_builder.plan_cache import PlanCache

Run = Callable[[Append], Tensor | None]

MAX_HEAD_DIM = 1024

PLANS: PlanCache[Run] = PlanCache()


def append(call: Append, backend: str | None) -> Tensor | None:
    if torch.compiler.is_compiling() or is_watched():
        return _traced(call, backend)
    return _eager(call, backend)


def _eager(call: Append, backend: str | None) -> Tensor | None:
    kind: Any = None
    try:
        every = append_tensors(call)
        tensors = [t for t in every if t is not None]
        addresses = [t if t is None else t.data_ptr() for t in every]
        kind = (
            *[address if address is None else address & 15 for address in addresses],
            addresses[0] == addresses[2], _format(call.k_cache), _format(call.v_cache),
            shares_scales(call.k_cache), shares_scales(call.v_cache),
            type(call.rotary_interleaved), call.rotary_interleaved, backend,
            _env.dispatch_settings(), torch.is_grad_enabled(), transforms_active(),
        )  # fmt: skip
        run = PLANS.find(kind, tensors)
    except (AttributeError, TypeError, RuntimeError):
        run = kind = None  # Bad input, which planning will name, or tensors with no storage.
    if run is None:
        run = _plan(call, backend, has_addresses=kind is not None)
        if kind is not None:
            PLANS.keep(kind, tensors, run)
    if call.kv_lens is None:
        check_start(call)
    return run(call)


def _format(cache: Cache | None) -> str | None:
    return None if cache is None else parts_of(cache)[2]


def _differentiable(call: Append) -> list[Tensor | None]:
    """The tensors whose derivatives must flow. Quantising has none."""
    tensors = [call.q, *(call.rotary_cos, call.rotary_sin) * (call.q is not None)]
    if encoding_of(call.k_cache) is None:
        tensors += [parts_of(call.k_cache)[0], call.k, call.rotary_cos, call.rotary_sin]
    if call.v_cache is not None and encoding_of(call.v_cache) is None:
        tensors += [parts_of(call.v_cache)[0], call.v]
    return tensors


def _why_not(call: Append) -> list[str]:
    needs = [need for need in context_needs(append_tensors(call)) if need != GRADIENTS]
    reasons = kernel_choice.unsupported(
        [*needs, *context_needs(_differentiable(call))], (call.k, call.rotary_cos)
    )
    if max(call.k.shape[-1], 0 if call.v is None else call.v.shape[-1]) > MAX_HEAD_DIM:
        reasons.append(f"does not support head sizes over {MAX_HEAD_DIM}")
    if max(capacity_of(call), call.k.shape[:-2].numel()) >= MAX_LENGTH:
        reasons.append(f"does not support {MAX_LENGTH} or more slots or tokens")
    return reasons


def _bind(call: Append) -> Run:
    from accel.kernels.append_launch import AppendLaunch

    return AppendLaunch(call).bind()


def _plan(call: Append, backend: str | None, *, has_addresses: bool) -> Run:
    validate_append(call)
    if has_addresses:
        check_separate(call)
    device = describe(call.k.device)
    kernel = kernel_choice.bind_kernel(backend, device, lambda: _why_not(call), lambda: _bind(call))
    run = kernel or append_torch.append
    if device.vendor != "cpu" or not has_addresses:
        return run

    def checked(call: Append) -> Tensor | None:
        check_append_values(call)
        return run(call)

    return checked


def _traced(call: Append, backend: str | None) -> Tensor | None:
    validate_append(call)
    if needs := context_needs(_differentiable(call)):
        if backend == "triton":
            raise refusal({backend: [f"does not support {need}" for need in needs]})
        return append_torch.append(call)
    k_data, k_scales, v_data, v_scales, *others = append_tensors(call)
    # A head's scale is only read.
    written = [x if x is not None and x.dim() > 1 else None for x in (k_scales, v_scales)]
    fixed = [x if x is not None and x.dim() == 1 else None for x in (k_scales, v_scales)]
    rotated = _append_op(
        k_data, written[0], v_data, written[1],
        [t if t is None else t.detach() for t in (*others, *fixed)],
        _format(call.k_cache), _format(call.v_cache), call.rotary_interleaved, call.start, backend,
    )  # fmt: skip
    return None if call.q is None else rotated


@torch.library.custom_op(
    "accel::append_kv",
    mutates_args=("k_data", "k_scales", "v_data", "v_scales"),
    schema="(Tensor(a!) k_data, Tensor(b!)? k_scales, Tensor(c!)? v_data, Tensor(d!)? v_scales, "
    "Tensor?[] others, str? k_format, str? v_format, bool rotary_interleaved, SymInt start, "
    "str? backend) -> Tensor",
)
def _append_op(*arguments: Any) -> Tensor:
    k_data, k_scales, v_data, v_scales, others, k_format, v_format, *scalars, backend = arguments
    *others, k_fixed, v_fixed = others
    k_scales, v_scales = (
        k_scales if k_fixed is None else k_fixed,
        v_scales if v_fixed is None else v_fixed,
    )
    v_cache = None if v_data is None else from_parts(v_data, v_scales, v_format)
    call = Append._make([from_parts(k_data, k_scales, k_format), v_cache, *others, *scalars])
    rotated = _eager(call, backend)
    return call.k.new_empty(0) if rotated is None else rotated


@_append_op.register_fake
def _append_shapes(*arguments: Any) -> Tensor:
    k, _, q = arguments[4][:3]
    result: Tensor = k.new_empty(0) if q is None else q.new_empty(q.shape)
    return result
