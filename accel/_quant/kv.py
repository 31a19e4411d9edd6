"""`QuantizedKV`: a cache of codes and scales that can be indexed, copied and saved."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel._common.aliasing import guard_offsets
from accel._common.checks import (
    check_saved_version,
    check_shape,
    check_tensor,
    check_writable,
    one_of,
)
from accel._common.torch_state import register_container
from . import codec
from .checks import checked_scales, named_format
from .formats import (
    FORMATS,
    FP8_FORMATS,
    PER_HEAD,
    SCALE_KINDS,
    UNSCALED,
    Encoding,
    check_groups,
    check_head_size,
    find_format,
    scales_per_group,
)

SAVED_VERSION = 1


class QuantizedKV:
    """Keys or values as codes and scales. Accepted wherever a `k` or `v` tensor is.

    `accel.quantize_kv` and `accel.empty_kv` make one. The constructor wraps tensors that you
    already hold, without copying them.

    Args:
        data: the codes, `[..., heads, dim]`, or `[..., heads, dim / 2]` bytes for 4-bit formats.
        scales: for fp8 and int8, a number or an fp32 tensor with one element, one for each head,
            or one for each token and head. The manual has the layouts of the other formats.
        format: needed only if `data` is uint8.
    """

    __module__ = "accel"  # Saved files name the class, so its path must survive a file move.

    def __init__(
        self, data: Tensor, scales: Tensor | float | None = None, format: str | None = None
    ) -> None:
        found = named_format(data, format)
        self._data = data if data.dtype == found.dtype else data.view(found.dtype)
        self._format = found.name
        # True for a slice of a head whose per-token scale also serves the rest of the head.
        self._shares_scales = False
        self._scales = checked_scales(scales, self._data, found)
        check_head_size("data", found, self.shape[-1], self.groups)

    @staticmethod
    def from_xformers(
        packed: Tensor, format: str, *, groups: int = 1, scale_shift: Tensor | None = None
    ) -> QuantizedKV:
        """Reads xformers' int32 rows in place: "int4", or "fp8" with their `scale_shift` words.

        xformers on ROCm writes "fp8_e4m3fnuz".
        """
        check_tensor("packed", packed, (torch.int32,), packed)
        if packed.dim() < 2 or packed.stride(-1) != 1:
            raise ValueError("packed: expected [..., heads, words] with adjacent words")
        found = find_format(format)
        if torch.float16 not in found.scale_dtypes:
            raise ValueError(f"format: expected int4, fp8 or fp8_e4m3fnuz, got {format!r}")
        check_groups(found, groups)
        if found.bits == 4:
            if scale_shift is not None:
                raise ValueError("scale_shift: expected None for int4, whose rows hold their own")
            words, packed = packed[..., :groups], packed[..., groups:]
        else:
            scale_shift = check_tensor("scale_shift", scale_shift, (torch.int32,), packed)
            check_shape("scale_shift", scale_shift, *(("packed's", n) for n in packed.shape[:-1]))
            words = scale_shift[..., None]
        return QuantizedKV(packed.view(torch.uint8), words.view(torch.float16), format)

    @property
    def data(self) -> Tensor:
        return self._data

    @property
    def scales(self) -> Tensor | None:
        """The scales: `[heads]`, or `[..., heads, n]` if each token has its own."""
        return self._scales

    @property
    def format(self) -> str:
        return self._format

    @property
    def groups(self) -> int:
        """How many scales each token has for each head."""
        if self._scales is None or self._scales.dim() == 1:
            return 1
        return self._scales.shape[-1] // scales_per_group(self._scales.dtype)

    @property
    def shape(self) -> torch.Size:
        """The shape of the dequantised tensor."""
        *outer, row = self._data.shape
        return torch.Size([*outer, row * FORMATS[self._format].per_byte])

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + (0 if self._scales is None else self._scales.nbytes)

    def dim(self) -> int:
        return self._data.dim()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
            raise TypeError(f"dtype: expected a float of 16 bits or more, got {dtype}")
        return codec.decode(self._data, self._scales, own_encoding(self), dtype)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> QuantizedKV:
        if isinstance(device, torch.dtype):
            raise TypeError(f"device: expected a device, got {device}; use dequantize({device})")
        data = self._data.to(device, non_blocking=non_blocking)
        if data is self._data:
            return self
        scales = self._scales
        scales = None if scales is None else scales.to(device, non_blocking=non_blocking)
        return assemble(data, scales, self._format)

    def cpu(self) -> QuantizedKV:
        return self.to("cpu")

    def clone(self) -> QuantizedKV:
        return self._mapped(Tensor.clone)

    def contiguous(self) -> QuantizedKV:
        """Codes and scales in the order of `shape`'s axes. They are copied only if need be."""
        return self._mapped(Tensor.contiguous)

    def pin_memory(self) -> QuantizedKV:
        # Pinning keeps strides, and an expanded scale cannot be copied into.
        return self._mapped(lambda x: (x.contiguous() if x.dim() == 1 else x).pin_memory())

    def _mapped(self, copy: Callable[[Tensor], Tensor]) -> QuantizedKV:
        scales = None if self._scales is None else copy(self._scales)
        is_shared = self._shares_scales and scales is self._scales
        return assemble(copy(self._data), scales, self._format, is_shared)

    def copy_(self, source: QuantizedKV, non_blocking: bool = False) -> QuantizedKV:
        """Copies the tokens of a cache of the same format, from any device."""
        for target, values in self._writes(..., source, non_blocking):
            target.copy_(values, non_blocking)
        return self

    def __setitem__(self, index: Any, source: QuantizedKV) -> None:
        outer = tuple(_full_index(index, self.dim())[:-2])
        for target, values in self._writes(index, source, non_blocking=False):
            target[outer] = values.to(target.device)

    def _writes(
        self, index: Any, source: QuantizedKV, non_blocking: bool
    ) -> list[tuple[Tensor, Tensor]]:
        """The (target, values) of codes and of scales. Only the last two axes are indexed here."""
        target = self[(..., *_full_index(index, self.dim())[-2:])]
        if not isinstance(source, QuantizedKV):
            raise TypeError(
                f"source: expected a QuantizedKV, got {type(source).__name__}; "
                "accel.append_kv quantises and writes a tensor"
            )
        if own_encoding(source) != own_encoding(target) or source.shape[-2:] != target.shape[-2:]:
            raise ValueError(f"source: expected the format and heads of {target}, got {source}")
        check_own_scales("index", target)
        data, scales, new_scales = source._data, target._scales, source._scales
        writes = []
        if scales is not None and new_scales is not None:
            if scales.dim() > 1:
                writes.append((scales, new_scales))
            else:
                data = _rescaled(source, scales, non_blocking)
        # Few of torch's kernels take fp8.
        writes.insert(0, (target._data.view(torch.uint8), data.view(torch.uint8)))
        for written, _ in writes:
            check_writable("index", written)
        guard_offsets([written for written, _ in writes])
        return writes

    def __copy__(self) -> QuantizedKV:
        return assemble(self._data, self._scales, self._format, self._shares_scales)

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: Any) -> QuantizedKV:
        """Takes any index on the leading axes, but only slices on the last two."""
        *outer, heads, elements = _full_index(index, self.dim())
        codes, columns = self._columns(elements)
        data, scales, index = self._data, self._scales, (*outer, heads, codes)
        if any(isinstance(x, (Tensor, list)) for x in outer):  # Few of torch's kernels take fp8.
            data = data.view(torch.uint8)[index].view(data.dtype)
        else:
            data = data[index]
        if scales is not None:
            scales = scales[heads] if scales.dim() == 1 else scales[(*outer, heads, columns)]
        is_cut = data.shape[-1] != self._data.shape[-1] and self.groups == 1
        shares_scales = self._shares_scales or (is_cut and own_encoding(self).per_token)
        return assemble(data, scales, self._format, shares_scales)

    def _columns(self, elements: slice) -> tuple[slice, slice]:
        """The slices of the codes and of the scales that hold a head's `elements`."""
        if elements == slice(None):
            return elements, elements
        dim, groups, format = self.shape[-1], self.groups, FORMATS[self._format]
        start, stop = _position(elements.start, 0, dim), _position(elements.stop, dim, dim)
        unit = dim // groups if groups > 1 or format.group_size else format.per_byte
        if elements.step not in (None, 1) or start % unit or stop % unit:
            raise IndexError(f"index: expected whole runs of {unit} elements, got {elements}")
        kept = (stop - start) // unit if groups > 1 else 1
        if not format.group_size and kept not in format.group_counts:
            raise IndexError(f"index: expected {one_of(format.group_counts)} groups, got {kept}")
        check_head_size("index", format, stop - start, kept)
        codes = slice(start // format.per_byte, stop // format.per_byte)
        if self._scales is None or groups == 1:
            return codes, slice(None)
        width = self._scales.shape[-1] // groups
        return codes, slice(start // unit * width, stop // unit * width)

    def __repr__(self) -> str:
        return (
            f"QuantizedKV({self._format}, shape={list(self.shape)}, groups={self.groups}, "
            f"scales={own_encoding(self).scales}, device={self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        data, scales = self._data, self._scales
        if data.dtype in FP8_FORMATS:  # Plain pickle cannot load torch's fp8 tensors.
            data = data.view(torch.uint8)
        if scales is not None and scales.untyped_storage() is data.untyped_storage():
            data, scales = data.clone(), scales.clone()  # Torch saves a storage as one dtype only.
        state = {"version": SAVED_VERSION, "format": self._format, "data": data, "scales": scales}
        return state | {"shares_scales": self._shares_scales}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_saved_version("QuantizedKV", state.get("version"), SAVED_VERSION)
        QuantizedKV.__init__(self, state["data"], state["scales"], state["format"])
        self._shares_scales = bool(state["shares_scales"])


def assemble(
    data: Tensor, scales: Tensor | None, format: str, shares_scales: bool = False
) -> QuantizedKV:
    """Builds a cache with no checks, from parts that are known to be valid."""
    cache = object.__new__(QuantizedKV)
    cache._data, cache._scales, cache._format = data, scales, format
    cache._shares_scales = shares_scales
    return cache


def check_own_scales(name: str, cache: Tensor | QuantizedKV) -> None:
    if isinstance(cache, QuantizedKV) and cache._shares_scales:
        raise ValueError(
            f"{name}: this slice shares each token's scale with the rest of its head, which a "
            "write would spoil. Write whole heads, or use a scale for each head"
        )


def _rescaled(source: QuantizedKV, scales: Tensor, non_blocking: bool) -> Tensor:
    """The codes of `source`'s values under other per-head scales. Equal scales keep every code."""
    own = source._scales
    assert own is not None
    if not torch.compiler.is_compiling() and own.device == scales.device:
        is_same = own.data_ptr() == scales.data_ptr() and own.stride() == scales.stride()
        if is_same or (own.is_cpu and torch.equal(own, scales)):
            return source._data
    # Comparing scales on a GPU would need a sync, so the GPU converts the codes in any case.
    device = scales.device if own.is_cpu else own.device
    source = source.to(device, non_blocking=non_blocking)
    scales = scales.to(device, non_blocking=non_blocking)
    codes = codec.encode(source.dequantize(), own_encoding(source), scales)[0].view(torch.uint8)
    is_equal = own.to(device, non_blocking=non_blocking) == scales
    return torch.where(is_equal[:, None], source._data.view(torch.uint8), codes)


def own_encoding(cache: QuantizedKV) -> Encoding:
    scales = cache._scales
    if scales is None:
        return Encoding(cache._format, UNSCALED)
    kind = PER_HEAD if scales.dim() == 1 else SCALE_KINDS[scales.dtype]
    return Encoding(cache._format, kind, cache.groups)


def _position(given: int | None, default: int, size: int) -> int:
    """A slice's bound, clamped as by `slice.indices`, which torch 2.8 cannot trace."""
    return default if given is None else min(max(given + size if given < 0 else given, 0), size)


def _full_index(index: Any, rank: int) -> list[Any]:
    """The index with an entry for every axis, of which the last two must be slices."""
    entries = list(index) if isinstance(index, tuple) else [index]
    used = sum(
        x.dim() if isinstance(x, Tensor) and x.dtype == torch.bool else 1
        for x in entries
        if x is not None and x is not ...
    )
    gaps = [position for position, x in enumerate(entries) if x is ...] or [len(entries)]
    entries = [*entries[: gaps[0]], *[slice(None)] * (rank - used), *entries[gaps[0] + 1 :]]
    if used > rank or len(gaps) > 1 or not all(isinstance(x, slice) for x in entries[-2:]):
        raise IndexError(f"index: expected at most {rank} axes, with slices on the last two")
    return entries


register_container(QuantizedKV, assemble, ("_format", "_shares_scales"))
