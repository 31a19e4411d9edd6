"""Checks an append, and sends it to a kernel or to torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel._calls.append import (
    AppendCall,
    append_tensors,
    capacity_of,
    check_separate,
    shares_scales,
    validate_append,
    written_tensors,
)
from accel._calls.indices import check_start, checked_append
from accel._common.aliasing import guard_offsets
from accel._common.torch_state import GRADIENTS, context_needs, is_watched, transforms_active
from accel._platform import env
from accel._platform.device import describe
from accel._quant.cache import data_of, encoding_of, format_of, from_parts
from accel.kernels.fallback import append as torch_append
from accel.kernels.native import append as native_append
from accel.kernels.native import library
from accel.kernels.runtime.sizes import MAX_LENGTH
from ..common import native_support
from ..common.choice import (
    KernelOption,
    bind_kernel,
    choose_while_tracing,
    refused_by_kernels,
    unsupported,
)
from ..common.plan_cache import PlanCache

Run = Callable[[AppendCall], Tensor | None]

MAX_HEAD_DIM = 1024

PLANS: PlanCache[Run] = PlanCache()


def append(call: AppendCall, backend: str | None) -> Tensor | None:
    if torch.compiler.is_compiling() or is_watched():
        return _traced(call, backend)
    return _eager(call, backend)


def _eager(call: AppendCall, backend: str | None) -> Tensor | None:
    kind: Any = None
    try:
        every = append_tensors(call)
        tensors = [t for t in every if t is not None]
        addresses = [t if t is None else t.data_ptr() for t in every]
        kind = (
            *[address if address is None else address & 15 for address in addresses],
            addresses[0] == addresses[2], addresses[1] == addresses[3],
            format_of(call.k_cache), format_of(call.v_cache),
            shares_scales(call.k_cache), shares_scales(call.v_cache),
            type(call.rotary_interleaved), call.rotary_interleaved, backend,
            env.dispatch_settings(), torch.is_grad_enabled(), transforms_active(),
        )  # fmt: skip
        run = PLANS.find(kind, tensors)
    except (AttributeError, TypeError, RuntimeError):
        run = kind = None  # Bad input, which planning reports, or tensors with no storage.
    if run is None:
        run = _plan(call, backend, has_addresses=kind is not None)
        if kind is not None:
            PLANS.keep(kind, tensors, run)
    if call.kv_lens is None:
        check_start(call)
    return run(call)


def _differentiable(call: AppendCall) -> list[Tensor | None]:
    """The tensors whose derivatives must flow. None flow into a quantised cache."""
    tensors = [call.q, *(call.rotary_cos, call.rotary_sin) * (call.q is not None)]
    if encoding_of(call.k_cache) is None:
        tensors += [data_of(call.k_cache), call.k, call.rotary_cos, call.rotary_sin]
    if call.v_cache is not None and encoding_of(call.v_cache) is None:
        tensors += [data_of(call.v_cache), call.v]
    return tensors


def _unsupported(call: AppendCall, backend: str) -> list[str]:
    needs = [need for need in context_needs(append_tensors(call)) if need != GRADIENTS]
    dtypes = [x.dtype for x in (call.k, call.rotary_cos) if x is not None]
    return unsupported([*needs, *context_needs(_differentiable(call))], dtypes, backend)


def _native_limits(call: AppendCall) -> list[str]:
    encodings = [encoding_of(x) for x in (call.k_cache, call.v_cache) if x is not None]
    return _unsupported(call, "native") + native_support.unsupported_formats(encodings)


def _limits(call: AppendCall) -> list[str]:
    reasons = _unsupported(call, "triton")
    if max(call.k.shape[-1], 0 if call.v is None else call.v.shape[-1]) > MAX_HEAD_DIM:
        reasons.append(f"does not support head sizes over {MAX_HEAD_DIM}")
    if max(capacity_of(call), call.k.shape[:-2].numel()) >= MAX_LENGTH:
        reasons.append(f"does not support {MAX_LENGTH} or more slots or tokens")
    return reasons


def _bind(call: AppendCall) -> Run:
    from accel.kernels.append.launch import AppendLaunch

    return AppendLaunch(call).bind()


def _plan(call: AppendCall, backend: str | None, *, has_addresses: bool) -> Run:
    validate_append(call)
    if has_addresses:
        check_separate(call)
    device = describe(call.k.device)
    triton = KernelOption(lambda: _limits(call), lambda: _bind(call))
    native = KernelOption(
        lambda: _native_limits(call), lambda: native_append.bind(call), library=library.APPEND
    )
    run: Run = bind_kernel(backend, device, triton=triton, native=native) or torch_append.append
    return (lambda later: run(checked_append(later))) if call.k.is_cpu else run


def _traced(call: AppendCall, backend: str | None) -> Tensor | None:
    validate_append(call)
    guard_offsets(written_tensors(append_tensors(call)))
    if needs := context_needs(_differentiable(call)):  # The custom op would drop derivatives.
        choose_while_tracing(backend, call.k, refused_by_kernels(needs))
        # Comparing dynamic sizes adds a guard, which torch.export rejects.
        sizes = call.start, capacity_of(call), *call.k.shape
        if call.kv_lens is None and not any(isinstance(n, torch.SymInt) for n in sizes):
            check_start(call)
        return torch_append.append(checked_append(call))
    k_data, k_scales, v_data, v_scales, *others = append_tensors(call)
    # Per-head scales are only read, so they must not be passed as mutated arguments.
    written = [x if x is not None and x.dim() > 1 else None for x in (k_scales, v_scales)]
    fixed = [x if x is not None and x.dim() == 1 else None for x in (k_scales, v_scales)]
    rotated = _append_op(
        k_data, written[0], v_data, written[1],
        [t if t is None else t.detach() for t in (*others, *fixed)],
        format_of(call.k_cache), format_of(call.v_cache), call.rotary_interleaved, call.start,
        backend,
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
    call, backend = _unflatten(*arguments)
    rotated = _eager(call, backend)
    return call.k.new_empty(0) if rotated is None else rotated


@_append_op.register_fake
def _append_shapes(*arguments: Any) -> Tensor:
    call, _ = _unflatten(*arguments)
    return call.k.new_empty(0 if call.q is None else call.q.shape)


def _unflatten(*arguments: Any) -> tuple[AppendCall, str | None]:
    k_data, k_scales, v_data, v_scales, others, k_format, v_format, *scalars, backend = arguments
    *others, k_fixed, v_fixed = others
    k_cache = from_parts(k_data, k_scales if k_fixed is None else k_fixed, k_format)
    v_cache = from_parts(v_data, v_scales if v_fixed is None else v_fixed, v_format)
    return AppendCall._make([k_cache, v_cache, *others, *scalars]), backend
