"""The matrix products of a block's derivatives, which are summed and returned in fp32 or fp64."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel._common.torch_state import functorch_active
from accel._platform.device import capabilities, describe
from .blockwise import accumulator

Product = Callable[[Tensor, Tensor], Tensor]
"""`a @ b`, for operands of shape `[sequences, heads, rows, columns]` and any float dtypes."""


def product_for(like: Tensor) -> Product:
    """For bf16 inputs, the operands are rounded to bf16 for the matrix units, as in the kernels.

    The range of fp16 is too narrow for the operands of a second derivative.
    """
    if like.dtype == torch.bfloat16 and _has_mixed_bmm(like) and not functorch_active():
        return _Rounded.apply
    dtype = accumulator(like.dtype)
    return lambda a, b: a.to(dtype) @ b.to(dtype)


def _has_mixed_bmm(like: Tensor) -> bool:
    return like.is_cuda and capabilities(describe(like.device)).has_mixed_bmm


class _Rounded(torch.autograd.Function):
    """Torch's `bmm` of bf16 operands into fp32 has no derivatives."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        left, right = (x.bfloat16().flatten(0, 1) for x in (a, b))
        product = torch.bmm(left, right, out_dtype=torch.float32)
        return product.unflatten(0, a.shape[:2])

    @staticmethod
    def backward(ctx: Any, d_product: Tensor) -> Any:
        (a, b), (wants_a, wants_b) = ctx.saved_tensors, ctx.needs_input_grad
        multiply: Product = _Rounded.apply
        rounded = d_product.bfloat16()
        return (
            multiply(rounded, b.mT) if wants_a else None,
            multiply(a.mT, rounded) if wants_b else None,
        )
