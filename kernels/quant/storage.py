"""How the kernels load a cache and its scales: in which words, and how many at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from accel._platform.device import Device
from accel._quant.cache import Cache, parts_of
from accel._quant.formats import E8M0, FORMATS, FP32, PER_HEAD, Encoding
from accel._tuning.config import MIN_TILE
from ..runtime.layout import Layout, element_layout, is_aligned_to, word_layout
from ..runtime.sizes import MAX_BLOCK, next_power_of_2
from .decoders import Decoder, decoder

_WORDS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


@dataclass(frozen=True)
class Storage:
    """How K's or V's heads are loaded, passed as `S`. The defaults suit an unquantised cache."""

    dim: int
    block: int
    tail: int
    """A head is loaded as `block` elements, then `tail` more if not 0. Both are powers of two."""
    vector: int
    """Words per aligned vector load."""
    decoders: tuple[Decoder, ...] = (Decoder(),)
    planes: int = 1
    """Elements per word. Each plane has its own decoder: see `decode`."""
    is_plain: bool = True
    is_fp32: bool = False
    has_infinity: bool = False
    scales: str | None = None
    per_head: bool = False
    per_token: bool = False
    has_shift: bool = False
    groups: int = 1
    scales_per_word: int = 1


def cache_layout(data: Tensor, encoding: Encoding | None, *, in_words: bool = True) -> Layout:
    if encoding is None:
        return element_layout(data)
    # xformers' int4 rows are only 4-byte aligned, the narrowest load that can be pipelined.
    in_words = in_words and data.shape[-1] % 2 == 0 and is_aligned_to(data, 2)
    return word_layout(data, _WORDS[2 if in_words else 1], (16, 4))


def scale_layout(scales: Tensor, encoding: Encoding, *, in_words: bool = True) -> Layout:
    """One word of scales holds a scale, a scale and its shift, or four E8M0 scales."""
    if encoding.scales == PER_HEAD:
        return word_layout(scales[:, None], torch.float32, ())
    if encoding.scales == FP32:
        return word_layout(scales, torch.float32, ())
    if encoding.scales == E8M0:
        in_words = in_words and encoding.groups % 4 == 0 and is_aligned_to(scales, 4)
        return word_layout(scales, _WORDS[4 if in_words else 1], ())
    if not is_aligned_to(scales, 4):
        raise ValueError("each scale and its shift must be one aligned 32-bit word")
    return word_layout(scales, torch.uint32, ())


def starts_with(k: Cache, v: Cache) -> bool:
    """Whether each head of `v` aliases the start of `k`'s head. Their strides must be equal."""
    (keys, _, k_format), (values, _, v_format) = parts_of(k), parts_of(v)
    is_same_memory = keys.data_ptr() == values.data_ptr()
    if keys.is_meta:  # Meta tensors have no addresses.
        is_same_memory = is_same_memory and keys.untyped_storage() is values.untyped_storage()
    is_same_type = keys.dtype == values.dtype and k_format == v_format
    return is_same_memory and is_same_type and values.shape[-1] <= keys.shape[-1]


def tail_of(dim: int, block: int, planes: int) -> int:
    return max(MIN_TILE * planes, next_power_of_2(dim - block)) if dim > block else 0


def describe_cache(
    dim: int,
    encoding: Encoding | None,
    words: Layout,
    scales: Layout | None,
    dtype: torch.dtype,
    device: Device,
) -> Storage:
    planes = 1 if encoding is None else words.dtype.itemsize * FORMATS[encoding.format].per_byte
    block = max(MIN_TILE * planes, min(next_power_of_2(dim), MAX_BLOCK))
    tail = tail_of(dim, block, planes)
    if encoding is None:
        return Storage(dim, block, tail, words.vector)

    return Storage(
        dim, block, tail, words.vector,
        decoders=tuple(decoder(encoding.format, plane, device) for plane in range(planes)),
        planes=planes,
        is_plain=False,
        is_fp32=dtype == torch.float32,
        has_infinity=FORMATS[encoding.format].has_infinity,
        scales=encoding.scales,
        per_head=encoding.scales == PER_HEAD,
        per_token=encoding.per_token,
        has_shift=encoding.has_shift,
        groups=encoding.groups,
        scales_per_word=scales.dtype.itemsize if scales and encoding.scales == E8M0 else 1,
    )  # fmt: skip
