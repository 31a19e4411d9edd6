"""The block-scaled matmul's gradients, and its custom ops for `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel._calls.indices import checked_matmul
from accel._calls.matmul import MatmulCall, validate_matmul
from accel._common.torch_state import (
    GRADIENTS,
    TRANSFORMS,
    are_plain,
    is_watched,
    refuse_tangents,
    transforms_active,
)
from accel._quant.formats import MX_BLOCK
from accel.kernels.fallback import grouped
from accel.kernels.fallback.matmul import IN_TORCH
from accel.kernels.runtime import workspace
from ..common.choice import choose_while_tracing, refused_by_kernels
from .plan import MatmulPlan, find_plan, torch_plan


def multiply(call: MatmulCall) -> Tensor:
    if torch.compiler.is_compiling() or is_watched():
        return _traced(call)
    plan, call = find_plan(call), checked_matmul(call)
    if plan.needs != (GRADIENTS,):  # With any other need, the plan is plain torch.
        return plan.forward(call)
    out: Tensor = _Linear.apply(plan, *call)  # type: ignore[no-untyped-call]
    return out


def _not_a_view(out: Tensor) -> Tensor:
    """Detaches a view: autograd forbids in-place changes to a view from a custom function."""
    return out if out._base is None else out.detach()


def _save(ctx: Any, call: MatmulCall) -> None:
    """Only the codes are kept for the backward pass, which decodes them again."""
    ctx.save_for_backward(call.w, call.w_scales, call.offsets)
    ctx.w_format, ctx.backend, ctx.x_dtype = call.w_format, call.backend, call.x.dtype
    ctx.bias_dtype = None if call.bias is None else call.bias.dtype


def _with_weights(x: Tensor, *weights: Any) -> MatmulCall:
    w, scales, offsets, format, backend = weights
    return MatmulCall(x, None, w, scales, None, offsets, None, format, None, backend)


def _saved_weights(ctx: Any) -> tuple[Any, ...]:
    return *ctx.saved_tensors, ctx.w_format, ctx.backend


def _gradients(ctx: Any, d_out: Tensor, gradient_of_x: Callable[..., Tensor]) -> list[Any]:
    """One gradient, or None, for each field of `MatmulCall`. The fields are the last inputs."""
    fields, found = MatmulCall._fields, {}
    wanted = dict(zip(fields, ctx.needs_input_grad[-len(fields) :], strict=True))
    weights = _saved_weights(ctx)
    if wanted["x"]:
        found["x"] = gradient_of_x(d_out.to(ctx.x_dtype), *weights)
    if wanted["bias"]:
        if (offsets := _with_weights(d_out, *weights).offsets) is None:
            dtype = torch.promote_types(d_out.dtype, ctx.bias_dtype)
            total = d_out[None].flatten(0, -2).sum(0, dtype=dtype)
        else:
            total = grouped.sum_by_expert(d_out, offsets)
        found["bias"] = total.to(ctx.bias_dtype)
    return [found.get(name) for name in fields]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: MatmulPlan, *arguments: Any) -> Tensor:
        ctx.plan, call = plan, MatmulCall(*arguments)
        _save(ctx, call)
        return _not_a_view(plan.forward(call))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        def gradient_of_x(d_out: Tensor, *weights: Any) -> Any:
            call = _with_weights(d_out, *weights)
            if call.offsets is None or are_plain([d_out]):
                return ctx.plan.gradient_of_x(d_out, call)
            # The grouped gradient may be a raw launch, which torch can neither batch nor derive.
            return (_gradient_of_x if transforms_active() else _backward_op)(d_out, *weights)

        return None, *_gradients(ctx, d_out, gradient_of_x)


def _traced(call: MatmulCall) -> Tensor:
    spec, call = validate_matmul(call), checked_matmul(call)
    if transforms_active():  # A custom op would give zero tangents.
        choose_while_tracing(call.backend, call.w, refused_by_kernels([TRANSFORMS]))
        return torch_plan(spec, IN_TORCH).forward(call)
    out: Tensor = _matmul_op(*call)
    return out


_SCHEMA = (
    "Tensor x, Tensor? x_scales, Tensor w, Tensor w_scales, Tensor? bias, Tensor? offsets, "
    "str? x_format, str w_format, ScalarType? out_dtype, str? backend"
)


@torch.library.custom_op("accel::scaled_matmul", mutates_args=(), schema=f"({_SCHEMA}) -> Tensor")
def _matmul_op(*arguments: Any) -> Tensor:
    refuse_tangents()
    call = MatmulCall(*arguments)
    with workspace.keeping_nothing():
        return _not_a_view(find_plan(call).forward(call))


@_matmul_op.register_fake
def _matmul_shape(*arguments: Any) -> Tensor:
    call = MatmulCall(*arguments)
    spec = validate_matmul(call)
    return call.w.new_empty(spec.out_shape, dtype=spec.out_dtype)


def _gradient_of_x(d_out: Tensor, *weights: Any) -> Tensor:
    call = _with_weights(_backward_shape(d_out, *weights), *weights)
    return find_plan(call).gradient_of_x(d_out, call).contiguous()


@torch.library.custom_op(
    "accel::scaled_matmul_backward",
    mutates_args=(),
    schema="(Tensor d_out, Tensor w, Tensor w_scales, Tensor? offsets, str w_format, "
    "str? backend) -> Tensor",
)
def _backward_op(d_out: Tensor, *weights: Any) -> Tensor:
    with workspace.keeping_nothing():
        return _gradient_of_x(d_out, *weights)


@_backward_op.register_fake
def _backward_shape(d_out: Tensor, w: Tensor, w_scales: Tensor, *_: Any) -> Tensor:
    return d_out.new_empty((*d_out.shape[:-1], w_scales.shape[-1] * MX_BLOCK))


_matmul_op.register_autograd(
    lambda ctx, d_out: tuple(_gradients(ctx, d_out, _backward_op)),
    setup_context=lambda ctx, inputs, output: _save(ctx, MatmulCall(*inputs)),
)


def _second_gradient(ctx: Any, d_x: Tensor) -> Any:
    weights = _saved_weights(ctx)
    return _matmul_op(*_with_weights(d_x, *weights)), *[None] * len(weights)


_backward_op.register_autograd(
    _second_gradient, setup_context=lambda ctx, inputs, output: _save(ctx, _with_weights(*inputs))
)
