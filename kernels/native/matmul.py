"""Lowers a block-scaled matmul to `MatmulCall` in matmul.cpp."""

from collections.abc import Callable

import torch
from torch import Tensor

from accel._calls.matmul import MatmulCall, MatmulSpec
from accel._quant import mx
from accel._quant.formats import FORMATS, MX_BLOCK, MX_FORMATS
from ..runtime.allocate import allocator
from . import abi
from .library import MATMUL


def _vector(dtype: torch.dtype | None, length: int) -> abi.Field:
    return abi.ABSENT if dtype is None else abi.contiguous_field(dtype, (length,), 1)


def bind(spec: MatmulSpec) -> Callable[[MatmulCall], Tensor]:
    """The function to run on each call that `spec` describes."""
    m, n, k, experts = spec.m, spec.n, spec.k, max(spec.experts, 1)
    codes = FORMATS[MX_FORMATS[spec.w_format]]
    fields = [
        abi.contiguous_field(spec.dtype, (m, k), 2),
        abi.contiguous_field(torch.uint8, (experts * n, k // codes.per_byte), 2, codes),
        abi.contiguous_field(torch.uint8, (experts * n, k // MX_BLOCK), 2),
        _vector(spec.bias_dtype, experts * n),
        _vector(spec.offsets_dtype, experts),
        abi.contiguous_field(spec.out_dtype, (m, n), 2),
    ]
    launch, packed = abi.launcher(MATMUL, fields), abi.pack(fields, (m, n, k, experts))
    new_out = allocator(torch.device("cpu"), spec.out_shape, spec.out_dtype)

    def run(call: MatmulCall) -> Tensor:
        x = call.x
        if call.x_scales is not None and call.x_format is not None:
            x = mx.decode(x, call.x_scales, call.x_format, spec.dtype)
        given = x, call.w, call.w_scales, call.bias, call.offsets
        inputs, out = [t.contiguous() for t in given if t is not None], new_out()
        launch(packed, (*inputs, out))
        return out

    return run
