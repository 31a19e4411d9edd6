"""The public functions that make and fill KV caches."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from accel._accelerators.lookup import op_finder
from accel._common.checks import FLOATS
from accel._quant.allocate import DeviceLike, Scale, allocate, check_cache_shape
from accel._quant.cache import Cache
from accel._quant.formats import FP8_FORMATS
from accel._quant.kv import QuantizedKV
from accel.op_builder.kv_cache.op import KVCacheOp

_op = op_finder("kv_cache", KVCacheOp())


@overload
def empty_kv(shape: Sequence[int], format: torch.dtype, *, device: DeviceLike = ...) -> Tensor: ...
@overload
def empty_kv(
    shape: Sequence[int],
    format: str,
    *,
    groups: int = ...,
    scale: Scale = ...,
    device: DeviceLike = ...,
) -> QuantizedKV: ...
def empty_kv(
    shape: Sequence[int],
    format: str | torch.dtype,
    *,
    groups: int = 1,
    scale: Scale = "token",
    device: DeviceLike = None,
) -> Cache:
    """A cache of zeros for `append_kv`, `[batch or pages, slots, heads, dim]`.

    `format`, `groups` and `scale` are as for `quantize_kv`, except that a scale for each head or
    for the tensor must be given. A dtype as the format makes a plain tensor.
    """
    if not isinstance(format, torch.dtype):
        return allocate("shape", shape, format, groups, scale, device, torch.zeros)
    check_cache_shape("shape", shape)
    if format not in (*FLOATS, *FP8_FORMATS):
        raise ValueError(f"format: expected a format's name or a float dtype, got {format}")
    if groups != 1 or not isinstance(scale, str) or scale != "token":
        raise ValueError(f"groups, scale: a cache of {format} has none; give a format's name")
    return torch.zeros(shape, dtype=format, device=device)


def quantize_kv(
    x: Tensor, format: str, *, groups: int = 1, scale: Scale = "token", backend: str | None = None
) -> QuantizedKV:
    """Quantises keys or values, `[batch or pages, slots, heads, dim]` or `[tokens, heads, dim]`.

    Values beyond the format's range saturate. No gradient flows back to `x`.

    Args:
        format: "fp8" (e4m3fn), "fp8_e4m3fnuz", "fp8_e5m2", "int8", "int4" or "mxfp4".
        groups: for int4, splits a head into 1, 2, 4 or 8 groups, each with a scale and a shift.
        scale: for fp8 and int8, one scale per "token", per "head" or per "tensor"; or the scale's
            value, as a number or as an fp32 tensor with one element per head.
    """
    return _op(x).quantize_kv(x, format, groups=groups, scale=scale, backend=backend)


def append_kv(
    k_cache: Cache,
    v_cache: Cache | None,
    k: Tensor,
    v: Tensor | None,
    kv_lens: Tensor | int | None = None,
    *,
    slot_mapping: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    positions: Tensor | None = None,
    q: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | None:
    """Writes sequence b's new tokens in place from slot `kv_lens[b]`, quantising them if need be.

    `k` and `v` are `[B, tokens, Hkv, D]`. `kv_lens` is not changed. A length or a page of -1 marks
    padding, which is dropped. Any other token with no slot raises if the lengths are on the host,
    and is dropped if they are on a GPU. Where V is part of K, give None for `v_cache` and `v`.

    Args:
        slot_mapping: integer `[total]`, in place of `kv_lens`. The new tokens are then
            `[total, H, D]`, and token t goes to page `slot_mapping[t] // page_size`. A negative
            slot is dropped.
        block_table: integer `[B, max_pages]`. The caches are then `[pages, page_size, Hkv, D]`.
        cu_seqlens: integer `[B + 1]` offsets. The new tokens are then `[total, H, D]`.
        rotary_cos, rotary_sin: `[positions, pairs]`. They rotate the first `2 * pairs` elements.
        rotary_interleaved: pairs elements (2n, 2n + 1), rather than (n, n + pairs).
        positions: integer, one for each new token. A token's default position is its slot.
        q: queries to rotate likewise, in the same launch.

    Returns:
        The rotated queries, if `q` was given.
    """
    return _op(k).append_kv(
        k_cache, v_cache, k, v, kv_lens, slot_mapping=slot_mapping, block_table=block_table,
        cu_seqlens=cu_seqlens, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
        rotary_interleaved=rotary_interleaved, positions=positions, q=q, backend=backend,
    )  # fmt: skip
