"""One block-scaled matmul call: its arguments, their checks, and their tensor-free summary."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from accel._common.checks import FLOATS, INTEGERS, check_out_dtype, check_shape, check_tensor
from accel._quant.formats import MX_BLOCK
from accel._quant.mx import QuantizedMX, block_bytes


class MatmulCall(NamedTuple):
    """A dense or grouped matmul's arguments, with quantised operands as codes and scales."""

    x: Tensor
    x_scales: Tensor | None
    w: Tensor
    w_scales: Tensor
    bias: Tensor | None
    offsets: Tensor | None
    """The row of x at which each expert ends, or None for a dense matmul."""
    x_format: str | None
    w_format: str
    out_dtype: torch.dtype | None
    backend: str | None


def matmul_tensors(call: MatmulCall) -> tuple[Tensor | None, ...]:
    return call.x, call.x_scales, call.w, call.w_scales, call.bias, call.offsets


@dataclass(frozen=True)
class MatmulSpec:
    rows: tuple[int, ...]
    """The leading axes of x."""
    n: int
    k: int
    w_format: str
    x_format: str | None
    dtype: torch.dtype
    """The dtype that the weights are decoded to: x's, or bfloat16 if x is quantised."""
    out_dtype: torch.dtype
    bias_dtype: torch.dtype | None = None
    experts: int = 0
    """The number of experts, or 0 for a dense matmul."""
    offsets_dtype: torch.dtype | None = None

    @property
    def m(self) -> int:
        return math.prod(self.rows)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.rows, self.n

    @property
    def busy_rows(self) -> int:
        """The rows to leave room for in a tile, as each further tile decodes the weights again."""
        return min(self.m, 2 * self.rows_per_expert)

    @property
    def rows_per_expert(self) -> int:
        """The mean number of rows that share their weights, rounded up."""
        return -(-self.m // max(self.experts, 1))


def as_matmul_call(
    x: Tensor | QuantizedMX,
    w: QuantizedMX,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    offsets: Tensor | None = None,
) -> MatmulCall:
    if not isinstance(w, QuantizedMX):
        raise TypeError(f"w: expected a QuantizedMX, as from quantize_mx, got {type(w).__name__}")
    tensors, others = (w._data, w._scales, bias, offsets), (w._format, out_dtype, backend)
    if isinstance(x, QuantizedMX):
        return MatmulCall(x._data, x._scales, *tensors, x._format, *others)
    return MatmulCall(x, None, *tensors, None, *others)


def _check_parts(name: str, data: Tensor, scales: Tensor, format: str | None) -> None:
    """Checks codes and scales again, as a module's buffers can be cast or replaced at any time."""
    check_tensor(f"{name}'s blocks", data, (torch.uint8,), data)
    check_tensor(f"{name}'s scales", scales, (torch.uint8,), data)
    *rows, width = data.shape
    size = block_bytes(format)
    if width % size or list(scales.shape) != [*rows, width // size]:
        raise ValueError(f"{name}'s scales: expected one for each block, got {list(scales.shape)}")


def validate_matmul(call: MatmulCall) -> MatmulSpec:
    """Checks shapes and options. Tensor values are never read."""
    if call.offsets is not None:
        return _validate_grouped(call)
    if call.w.dim() != 2:
        raise ValueError(
            f"w: expected 2 axes, [N, K], got {call.w.dim()}; index one expert's, or use "
            "grouped_matmul"
        )
    _check_parts("w", call.w, call.w_scales, call.w_format)
    n, k = call.w.shape[0], call.w_scales.shape[1] * MX_BLOCK
    is_scaled = call.x_scales is not None
    x = check_tensor("x", call.x, (torch.uint8,) if is_scaled else FLOATS, call.w)
    shape = list(x.shape)
    if call.x_scales is not None:
        _check_parts("x", x, call.x_scales, call.x_format)
        shape[-1] = call.x_scales.shape[-1] * MX_BLOCK
    if not shape or shape[-1] != k:
        raise ValueError(f"x: expected shape [..., K={k}], got {shape}")
    if call.bias is not None:
        check_shape("bias", check_tensor("bias", call.bias, FLOATS, x), ("N", n))
    check_out_dtype(call.out_dtype)
    dtype = torch.bfloat16 if is_scaled else x.dtype
    return MatmulSpec(
        tuple(shape[:-1]), n, k, call.w_format, call.x_format, dtype, call.out_dtype or dtype,
        None if call.bias is None else call.bias.dtype,
    )  # fmt: skip


def _validate_grouped(call: MatmulCall) -> MatmulSpec:
    if call.w.dim() != 3:
        raise ValueError(f"w: expected 3 axes, [E, N, K], got {call.w.dim()}")
    _check_parts("w", call.w, call.w_scales, call.w_format)
    experts, n, k = call.w.shape[0], call.w.shape[1], call.w_scales.shape[2] * MX_BLOCK
    if experts == 0:
        raise ValueError("w: expected at least one expert, got none")
    if call.x_scales is not None:
        raise TypeError("x: expected a tensor, got QuantizedMX")
    x = check_tensor("x", call.x, FLOATS, call.w)
    check_shape("x", x, ("T", None), ("K", k))
    offsets = check_tensor("offsets", call.offsets, INTEGERS, x)
    check_shape("offsets", offsets, ("E", experts))
    if call.bias is not None:
        check_shape("bias", check_tensor("bias", call.bias, FLOATS, x), ("E", experts), ("N", n))
    return MatmulSpec(
        (x.shape[0],), n, k, call.w_format, None, x.dtype, x.dtype,
        None if call.bias is None else call.bias.dtype, experts, offsets.dtype,
    )  # fmt: skip
