"""Packs a call as the C++ kernels read it: its tensors' layouts, then its numbers."""

import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accel._quant.cache import Cache, encoding_of, parts_of
from accel._quant.formats import FORMATS, Format
from ..runtime.allocate import contiguous_strides
from .library import Library, torch_parallel

# These two lists number the types as `Type` in tensor.h does. Bytes that are not codes are E8M0.
_DTYPES = (
    None, torch.bool, torch.int32, torch.int64, torch.float64, torch.float32, torch.bfloat16,
    torch.float16, torch.uint8,
)  # fmt: skip
_CODES = (8, 3, 7), (8, 3, 8), (8, 2, 15), (8, 0, 0), (4, 0, 0), (4, 1, 1)
"""Each decoder's bits, mantissa bits and exponent bias."""

Field = tuple[int, ...]
"""A `Tensor` of tensor.h: a type, four strides in bytes, and room for an address."""
ABSENT: Field = (0,) * 6

Launch = Callable[[bytes, Sequence[Tensor]], None]
"""Takes a packed call, and the tensors that it has, in the order of their fields."""


def has_decoder(format: Format) -> bool:
    return (format.bits, format.mantissa, format.bias) in _CODES


def typed_field(
    kind: int, item_size: int, shape: Sequence[int], strides: Sequence[int], rank: int
) -> Field:
    """Leading axes are added up to `rank`. They, and all axes of size 1, are broadcast."""
    own = [stride * item_size * (size != 1) for size, stride in zip(shape, strides, strict=True)]
    return (kind, *[0] * (rank - len(own)), *own, *ABSENT)[: len(ABSENT)]


def field(x: Tensor | None, rank: int | None = None, codes: Format | None = None) -> Field:
    """With `codes`, `x` holds that format's."""
    if x is None:
        return ABSENT
    return typed_field(_type(x.dtype, codes), x.element_size(), x.shape, x.stride(), rank or 0)


def contiguous_field(
    dtype: torch.dtype, shape: Sequence[int], rank: int, codes: Format | None = None
) -> Field:
    return typed_field(_type(dtype, codes), dtype.itemsize, shape, contiguous_strides(shape), rank)


def cache_fields(cache: Cache | None) -> tuple[Field, Field]:
    """The codes and the scales, both as [outer, token, head, element]."""
    if cache is None:
        return ABSENT, ABSENT
    (data, scales, _), encoding = parts_of(cache), encoding_of(cache)
    if scales is not None and scales.dim() == 1:
        scales = scales[:, None]
    codes = None if encoding is None else FORMATS[encoding.format]
    return field(data, 4, codes), field(scales, 4)


def pack(fields: Sequence[Field], numbers: Sequence[int | float]) -> bytes:
    """An int becomes an `Index`, and a float a double."""
    kinds = "".join(["d" if isinstance(x, float) else "q" for x in numbers])
    integers = [n for each in fields for n in each]
    return struct.pack(f"{len(integers)}q{kinds}", *integers, *numbers)


def launcher(library: Library, fields: Sequence[Field]) -> Launch:
    entry, parallel = library.load(), torch_parallel()
    pack_addresses = struct.Struct(f"{sum(x != ABSENT for x in fields)}P").pack
    address, threads = Tensor.data_ptr, torch.get_num_threads
    assert parallel is not None

    def launch(call: bytes, tensors: Sequence[Tensor]) -> None:
        addresses = tuple(map(address, tensors))
        if 0 in addresses and any(x.numel() and not x.data_ptr() for x in tensors):
            raise RuntimeError("a tensor has elements, but its storage has been freed")
        if not entry(call, pack_addresses(*addresses), parallel, threads()):
            raise MemoryError(f"no memory is left for the scratch of the CPU's {library.name}")

    return launch


def _type(dtype: torch.dtype, codes: Format | None) -> int:
    if codes is None:
        return _DTYPES.index(dtype)
    return len(_DTYPES) + _CODES.index((codes.bits, codes.mantissa, codes.bias))
