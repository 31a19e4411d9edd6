"""Block-scaled matmul through torch's own, dequantising a bounded piece of weights at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from accel._calls.matmul import MatmulCall, MatmulSpec
from accel._quant import mx
from .blockwise import accumulator


class Dequantizer(NamedTuple):
    decode: Callable[[Tensor, Tensor, str, torch.dtype], Tensor]
    """Maps (codes, scales, format, dtype) to dequantised rows."""
    elements: int
    """The maximum weights dequantised at a time."""


IN_TORCH = Dequantizer(mx.decode, 1 << 22)


def _pieces(spec: MatmulSpec, dequantizer: Dequantizer) -> list[slice]:
    step = max(1, dequantizer.elements // spec.k)
    return [slice(first, first + step) for first in range(0, max(spec.n, 1), step)]


def _weights(call: MatmulCall, spec: MatmulSpec, rows: slice, dequantizer: Dequantizer) -> Tensor:
    return dequantizer.decode(call.w[rows], call.w_scales[rows], call.w_format, spec.dtype)


def multiply(call: MatmulCall, spec: MatmulSpec, dequantizer: Dequantizer) -> Tensor:
    x = call.x.reshape(spec.m, call.x.shape[-1])
    if call.x_scales is not None and call.x_format is not None:
        scales = call.x_scales.reshape(spec.m, call.x_scales.shape[-1])
        x = dequantizer.decode(x, scales, call.x_format, spec.dtype)
    if not has_one_dtype(spec):
        x = x.to(accumulator(torch.promote_types(spec.dtype, spec.out_dtype)))

    outs = []
    with torch.autocast(x.device.type, enabled=False):
        for rows in _pieces(spec, dequantizer):
            w = _weights(call, spec, rows, dequantizer).to(x.dtype)
            bias = None if call.bias is None else call.bias[rows].to(x.dtype)
            outs.append(torch.nn.functional.linear(x, w, bias).to(spec.out_dtype))
    return (outs[0] if len(outs) == 1 else torch.cat(outs, 1)).reshape(spec.out_shape)


def has_one_dtype(spec: MatmulSpec) -> bool:
    """Whether torch can multiply in the operands' dtype without rounding anything too early."""
    return spec.out_dtype == spec.dtype and spec.bias_dtype in (None, spec.dtype)


def gradient_of_x(
    d_out: Tensor, call: MatmulCall, spec: MatmulSpec, dequantizer: Dequantizer
) -> Tensor:
    d_out, pieces = d_out.to(spec.dtype), _pieces(spec, dequantizer)
    dtype = spec.dtype if len(pieces) == 1 else accumulator(spec.dtype)
    with torch.autocast(d_out.device.type, enabled=False):
        total = None
        for rows in pieces:
            part = (d_out[..., rows] @ _weights(call, spec, rows, dequantizer)).to(dtype)
            total = part if total is None else total + part
    assert total is not None
    return total.to(spec.dtype)
