"""A tensor in an OCP Microscaling format: codes, and one E8M0 scale for each 32 of them."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from accel._common.checks import FLOATS, INTEGERS, check_saved_version, check_tensor
from accel._common.torch_state import register_container
from . import codec
from .formats import E8M0, FORMATS, MX_BLOCK, MX_FORMATS, Encoding

SAVED_VERSION = 1

BLOCK_DTYPES = {torch.float4_e2m1fn_x2: "mxfp4", torch.float8_e4m3fn: "mxfp8", torch.uint8: None}
SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


class QuantizedMX:
    """MXFP4 or MXFP8 values, in blocks along the last axis. `accel.quantize_mx` makes one.

    The constructor wraps tensors that you already hold, and copies only those that are not
    contiguous. The format follows from a block's size: 16 bytes for MXFP4, 32 for MXFP8.

    Args:
        blocks: the codes' bytes, `[..., K / 32, 16 or 32]` as gpt-oss has them, or with those two
            axes joined.
        scales: E8M0 bytes, `[..., K / 32]`.
    """

    __module__ = "accel"  # Saved files name the class, so its path must survive a file move.
    _dtype = torch.float32

    def __init__(self, blocks: Tensor, scales: Tensor) -> None:
        check_tensor("blocks", blocks, BLOCK_DTYPES, blocks)
        check_tensor("scales", scales, SCALE_DTYPES, blocks)
        self._format = _format_of(blocks, scales)
        data = blocks.view(torch.uint8).contiguous()
        self._data = data.flatten(-2) if blocks.dim() > scales.dim() else data
        self._scales = scales.view(torch.uint8).contiguous()

    @property
    def blocks(self) -> Tensor:
        """The codes, as uint8 `[..., K / 32, 16 or 32]`."""
        return self._data.view(*self._scales.shape, block_bytes(self._format))

    @property
    def scales(self) -> Tensor:
        """The E8M0 scales, as uint8 `[..., K / 32]`."""
        return self._scales

    @property
    def format(self) -> str:
        return self._format

    @property
    def shape(self) -> torch.Size:
        """The shape of the dequantised tensor."""
        return torch.Size([*self._scales.shape[:-1], self._scales.shape[-1] * MX_BLOCK])

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def dtype(self) -> torch.dtype:
        """For a layer's `weight`, the dtype that the layer computes in. Otherwise float32."""
        return self._dtype

    @property
    def requires_grad(self) -> bool:
        return False

    @property
    def ndim(self) -> int:
        return self.dim()

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + self._scales.nbytes

    def dim(self) -> int:
        return self._data.dim()

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if dtype not in FLOATS:
            raise TypeError(f"dtype: expected a float of 16 bits or more, got {dtype}")
        return decode(self._data, self._scales, self._format, dtype)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> QuantizedMX:
        if isinstance(device, torch.dtype):
            raise TypeError(f"device: expected a device, got {device}; use dequantize({device})")
        data, scales = (x.to(device, non_blocking=non_blocking) for x in (self._data, self._scales))
        return assemble(data, scales, self._format)

    def __getitem__(self, index: int | slice | Tensor) -> QuantizedMX:
        """Indexes the first axis, for example to take one expert's weights or a range of rows."""
        if isinstance(index, Tensor):
            is_valid = index.dtype in INTEGERS
        else:
            is_valid = isinstance(index, (int, Integral, slice)) and not isinstance(index, bool)
        if not is_valid or self.dim() < 2:
            raise IndexError(
                "index: expected an int, a slice or a tensor of integers, and an axis before the "
                "last"
            )
        if isinstance(index, Tensor) and index.dim() == 0:
            return self[index[None]][0]  # torch would read a scalar index on the host.
        data, scales = self._data[index].contiguous(), self._scales[index].contiguous()
        return assemble(data, scales, self._format)

    def __repr__(self) -> str:
        return f"QuantizedMX({self._format}, shape={list(self.shape)}, device={self.device})"

    def __getstate__(self) -> dict[str, Any]:
        return {"version": SAVED_VERSION, "blocks": self.blocks, "scales": self._scales}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_saved_version("QuantizedMX", state.get("version"), SAVED_VERSION)
        QuantizedMX.__init__(self, state["blocks"], state["scales"])


def assemble(data: Tensor, scales: Tensor, format: str) -> QuantizedMX:
    """Builds a tensor with no checks, from valid uint8 parts of equal rank."""
    tensor = object.__new__(QuantizedMX)
    tensor._data, tensor._scales, tensor._format = data, scales, format
    return tensor


def block_bytes(format: object) -> int:
    if not isinstance(format, str) or format not in MX_FORMATS:
        raise ValueError(f"format: expected {' or '.join(MX_FORMATS)}, got {format!r}")
    return MX_BLOCK // FORMATS[MX_FORMATS[format]].per_byte


def count_blocks(name: str, k: int) -> int:
    if k <= 0 or k % MX_BLOCK:
        raise ValueError(f"{name}: expected K to be a positive multiple of {MX_BLOCK}, got {k}")
    return k // MX_BLOCK


def decode(data: Tensor, scales: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    codes = FORMATS[MX_FORMATS[format]]
    encoding = Encoding(codes.name, E8M0, scales.shape[-1])
    return codec.decode(data.view(codes.dtype), scales, encoding, dtype)


def _format_of(blocks: Tensor, scales: Tensor) -> str:
    named = BLOCK_DTYPES[blocks.dtype]
    if scales.dim() > 0 and scales.shape[-1] > 0:
        *rows, count = scales.shape
        for format in MX_FORMATS if named is None else [named]:
            size = block_bytes(format)
            if list(blocks.shape) in ([*rows, count, size], [*rows, count * size]):
                return format
    raise ValueError(
        f"scales: expected shape [..., K / {MX_BLOCK}], with 16 bytes of MXFP4 blocks or 32 of "
        f"MXFP8 for each, got {list(scales.shape)} for blocks of {list(blocks.shape)}"
    )


register_container(QuantizedMX, assemble, ("_format",))
