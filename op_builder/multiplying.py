"""A block-scaled product for autograd and the tracers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from accel._context import GRADIENTS, is_watched, refuse_tangents, transforms_active
from accel._formats import MX_BLOCK
from accel._product import Product, validate_product
from accel.kernels import matmul_pieces, workspace
from accel.kernels.matmul_pieces import IN_TORCH
from accel.op_builder.backend import refusal
from accel.op_builder.matmul_routes import Route, find_route


def multiply(call: Product) -> Tensor:
    if torch.compiler.is_compiling() or is_watched():
        return _traced(call)
    route = find_route(call)
    if route.needs != (GRADIENTS,):  # With any other need, the route is plain torch.
        return route.forward(call)
    out: Tensor = _Linear.apply(route, *call)  # type: ignore[no-untyped-call]
    return out


def _not_a_view(out: Tensor) -> Tensor:
    """Autograd would not let a view that a custom function made be changed in place."""
    return out if out._base is None else out.detach()


def _save(ctx: Any, call: Product) -> None:
    """Only the codes are kept for the backward pass, which decodes them again."""
    ctx.save_for_backward(call.w, call.w_scales)
    ctx.options, ctx.x_dtype = call[5:], call.x.dtype
    ctx.bias_dtype = None if call.bias is None else call.bias.dtype


def _bias_gradient(ctx: Any, d_out: Tensor) -> Tensor:
    rows = d_out[None].flatten(0, -2)
    return rows.sum(0, dtype=torch.promote_types(d_out.dtype, ctx.bias_dtype)).to(ctx.bias_dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, *arguments: Any) -> Tensor:
        ctx.route, call = route, Product(*arguments)
        _save(ctx, call)
        return _not_a_view(route.forward(call))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        d_x = d_bias = None
        if ctx.needs_input_grad[1]:
            w, w_scales = ctx.saved_tensors
            d_x = ctx.route.gradient_of_x(
                d_out, Product(d_out, None, w, w_scales, None, *ctx.options)
            )
        if ctx.needs_input_grad[5]:
            d_bias = _bias_gradient(ctx, d_out)
        return None, d_x, None, None, None, d_bias, None, None, None, None


def _traced(call: Product) -> Tensor:
    spec = validate_product(call)
    if transforms_active():  # A custom op would give zero tangents.
        if call.backend == "triton":
            raise refusal({"triton": ["does not support torch.func transforms while tracing"]})
        return matmul_pieces.multiply(call, spec, IN_TORCH)
    out: Tensor = _matmul_op(*call)
    return out


_SCHEMA = (
    "Tensor x, Tensor? x_scales, Tensor w, Tensor w_scales, Tensor? bias, str? x_format, "
    "str w_format, ScalarType? out_dtype, str? backend"
)


@torch.library.custom_op("accel::scaled_matmul", mutates_args=(), schema=f"({_SCHEMA}) -> Tensor")
def _matmul_op(*arguments: Any) -> Tensor:
    refuse_tangents()
    call = Product(*arguments)
    with workspace.keeping_nothing():
        return _not_a_view(find_route(call).forward(call))


@_matmul_op.register_fake
def _matmul_shape(*arguments: Any) -> Tensor:
    call = Product(*arguments)
    spec = validate_product(call)
    return call.w.new_empty(spec.out_shape, dtype=spec.out_dtype)


@torch.library.custom_op(
    "accel::scaled_matmul_backward",
    mutates_args=(),
    schema="(Tensor d_out, Tensor w, Tensor w_scales, str w_format, str? backend) -> Tensor",
)
def _backward_op(*arguments: Any) -> Tensor:
    d_out, w, w_scales, w_format, backend = arguments
    call = Product(
        _backward_shape(*arguments), None, w, w_scales, None, None, w_format, None, backend
    )
    return find_route(call).gradient_of_x(d_out, call).contiguous()


@_backward_op.register_fake
def _backward_shape(d_out: Tensor, w: Tensor, w_scales: Tensor, *_: Any) -> Tensor:
    return d_out.new_empty((*d_out.shape[:-1], w_scales.shape[1] * MX_BLOCK))


def _op_gradients(ctx: Any, d_out: Tensor) -> Any:
    _, w_format, _, backend = ctx.options
    d_x = d_bias = None
    if ctx.needs_input_grad[0]:
        d_x = _backward_op(d_out.to(ctx.x_dtype), *ctx.saved_tensors, w_format, backend)
    if ctx.needs_input_grad[4]:
        d_bias = _bias_gradient(ctx, d_out)
    return d_x, None, None, None, d_bias, None, None, None, None


_matmul_op.register_autograd(
    _op_gradients, setup_context=lambda ctx, inputs, output: _save(ctx, Product(*inputs))
)


def _second_gradient(ctx: Any, d_x: Tensor) -> Any:
    w, w_scales = ctx.saved_tensors
    d_out = _matmul_op(d_x, None, w, w_scales, None, None, ctx.w_format, None, ctx.backend)
    return d_out, None, None, None, None


def _save_weights(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.w_format, ctx.backend = inputs[3:]


_backward_op.register_autograd(_second_gradient, setup_context=_save_weights)
