"""Chooses how a block-scaled product is formed: by one kernel, or by decoding and then torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from accel import _env
from accel._context import GRADIENTS, context_needs, transforms_active
from accel._device import Device, describe
from accel._formats import FORMATS, MX_FORMATS
from accel._product import Product, ProductSpec, validate_product
from accel._tuning.config import Config
from accel._tuning.lookup import find_row
from accel._tuning.table import Shape, bucket
from accel.kernels import matmul_pieces
from accel.kernels.arguments import MAX_LENGTH
from accel.kernels.matmul_pieces import IN_TORCH, Decoder
from accel.op_builder import kernel_choice, triton_support
from accel.op_builder.plan_cache import PlanCache

if TYPE_CHECKING:
    from accel.kernels.matmul_launch import Matmul

OP = "scaled_matmul"
_DECODED_ELEMENTS = 1 << 26  # By the kernel, at a time.


class Route(NamedTuple):
    forward: Callable[[Product], Tensor]
    gradient_of_x: Callable[[Tensor, Product], Tensor]
    needs: tuple[str, ...] = ()
    """The call's, as `context_needs` gives them."""


ROUTES: PlanCache[Route] = PlanCache()


def find_route(call: Product) -> Route:
    if transforms_active():  # Layouts do not tell transforms apart.
        return _route(call)
    tensors = [t for t in call[:5] if t is not None]
    kind = *call[5:], call.bias is None, _env.dispatch_settings(), torch.is_grad_enabled()
    try:
        route = ROUTES.find(kind, tensors)
    except (AttributeError, TypeError, RuntimeError):  # Bad input, which planning will name.
        return _route(call)
    if route is None:
        route = _route(call)
        ROUTES.keep(kind, tensors, route)
    return route


def shape_of(spec: ProductSpec) -> Shape:
    return (
        ("weights", f"{FORMATS[MX_FORMATS[spec.w_format]].bits}-bit"),
        ("activations", "16-bit" if spec.x_format is None else "scaled"),
        bucket(OP, "rows", spec.m),
    )


def fitted(spec: ProductSpec, device: Device, config: Config, where: torch.device) -> Matmul:
    from accel.kernels.matmul_launch import Matmul

    return triton_support.fitted(functools.partial(Matmul, spec, device), config, device, where)


def _route(call: Product) -> Route:
    spec, where = validate_product(call), call.w.device
    device, needs = describe(where), context_needs(call[:5])

    def why_not() -> list[str]:
        x = call.x if spec.x_format is None else None
        reasons = kernel_choice.unsupported([n for n in needs if n != GRADIENTS], (x, call.bias))
        reasons += triton_support.unsupported_dtype(spec.out_dtype)
        if max(spec.m, spec.n, spec.k) >= MAX_LENGTH:
            reasons.append(f"does not support sizes of {MAX_LENGTH} or more")
        return list(dict.fromkeys(reasons))

    def bind() -> Route:
        scheduled = triton_support.scheduled_as(device)
        return kernel_route(spec, scheduled, find_row(scheduled, OP, shape_of(spec)).config, where)

    kernel = kernel_choice.bind_kernel(call.backend, device, why_not, bind)
    return (kernel or _in_pieces(spec, IN_TORCH))._replace(needs=needs)


def kernel_route(spec: ProductSpec, device: Device, config: Config, where: torch.device) -> Route:
    from accel.kernels.matmul_launch import Dequantize

    @functools.cache
    def decoder(format: str) -> Callable[[Tensor, Tensor], Tensor]:
        return Dequantize(format, spec.k, spec.dtype, device).bind(where)

    def decode(data: Tensor, scales: Tensor, format: str, dtype: torch.dtype) -> Tensor:
        return decoder(format)(data, scales)

    route = _in_pieces(spec, Decoder(decode, _DECODED_ELEMENTS))
    is_wanted = dict(config.options).get("dequantize") and matmul_pieces.has_one_dtype(spec)
    if is_wanted or spec.dtype == torch.float32:
        for format in (spec.w_format, spec.x_format or spec.w_format):
            decoder(format)  # Now, while a failure to build can still fall back.
        return route
    return route._replace(forward=fitted(spec, device, config, where).bind(where))


def _in_pieces(spec: ProductSpec, decoder: Decoder) -> Route:
    return Route(
        functools.partial(matmul_pieces.multiply, spec=spec, decoder=decoder),
        functools.partial(matmul_pieces.gradient_of_x, spec=spec, decoder=decoder),
    )
