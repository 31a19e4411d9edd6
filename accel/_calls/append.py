"""One write of new tokens into a cache: its arguments, and their checks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel._common.checks import (
    FLOATS,
    INTEGERS,
    check_flag,
    check_shape,
    check_tensor,
    check_writable,
)
from accel._quant.cache import Cache, parts_of
from accel._quant.kv import QuantizedKV, check_own_scales
from .validate import check_cache


class AppendCall(NamedTuple):
    """The arguments of `accel.append_kv`. An int `kv_lens` is stored in `start`."""

    k_cache: Cache
    v_cache: Cache | None
    k: Tensor
    v: Tensor | None
    q: Tensor | None = None
    kv_lens: Tensor | None = None
    block_table: Tensor | None = None
    cu_seqlens: Tensor | None = None
    slot_mapping: Tensor | None = None
    positions: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_interleaved: bool = False
    start: int = 0


INDICES = ("kv_lens", "block_table", "cu_seqlens", "slot_mapping", "positions")


def append_tensors(call: AppendCall) -> tuple[Tensor | None, ...]:
    """K's data and scales, then V's, then the other tensor fields."""
    v_parts = (None, None) if call.v_cache is None else parts_of(call.v_cache)[:2]
    others: Any = tuple(call)[2:-2]
    return *parts_of(call.k_cache)[:2], *v_parts, *others


def written_tensors(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """Those of `append_tensors` that an append changes. Per-head scales are only read."""
    return [x for x in tensors[:4] if x is not None and x.dim() > 1]


def mark_written(tensors: Sequence[Tensor | None]) -> None:
    """Bumps the caches' versions among `append_tensors`, so autograd notices if it saved one."""
    torch.autograd.graph.increment_version(written_tensors(tensors))


def shares_scales(cache: Cache | None) -> bool:
    return isinstance(cache, QuantizedKV) and cache._shares_scales


def is_packed(call: AppendCall) -> bool:
    """Whether the new tokens are `[total, H, D]`, with no batch axis."""
    return call.cu_seqlens is not None or call.slot_mapping is not None


def batch_of(call: AppendCall) -> int:
    return call.k.shape[0] if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1


def capacity_of(call: AppendCall) -> int:
    """The number of cache slots per sequence; or with `slot_mapping`, in the whole cache."""
    if call.slot_mapping is not None:
        return call.k_cache.shape[0] * call.k_cache.shape[1]
    return call.k_cache.shape[1] * (1 if call.block_table is None else call.block_table.shape[1])


def validate_append(call: AppendCall) -> None:
    """Checks shapes and options. Tensor values are never read."""
    k = check_tensor("k", call.k, FLOATS, call.k)
    for name in INDICES:
        if getattr(call, name) is not None:
            check_tensor(name, getattr(call, name), INTEGERS, k)
    labels = ["total_tokens"] if is_packed(call) else ["batch", "tokens"]
    check_shape("k", k, *[(label, None) for label in (*labels, "kv_heads", "dim")])
    tokens = [(label, k.shape[axis]) for axis, label in enumerate(labels)]
    if call.slot_mapping is not None:
        check_shape("slot_mapping", call.slot_mapping, *tokens)
    if call.cu_seqlens is not None and (call.cu_seqlens.dim() != 1 or not len(call.cu_seqlens)):
        shape = list(call.cu_seqlens.shape)
        raise ValueError(f"cu_seqlens: expected shape [batch + 1], got {shape}")
    batch = ("batch", batch_of(call))
    if call.kv_lens is not None:
        check_shape("kv_lens", call.kv_lens, batch)
    if call.block_table is not None:
        check_shape("block_table", call.block_table, batch, ("max_pages", None))

    _check_caches(call, tokens)
    _check_rotary(call, tokens)


def _check_caches(call: AppendCall, tokens: list[tuple[str, int]]) -> None:
    k, heads = call.k, ("kv_heads", call.k.shape[-2])
    outer: list[tuple[str, int | None]] = [("pages", None), ("page_size", None)]
    if call.block_table is None and call.slot_mapping is None:
        outer = [("batch", batch_of(call)), ("slots", None)]
    _check_writable("k_cache", call.k_cache, k)
    check_shape("k_cache", call.k_cache, *outer, heads, ("dim", k.shape[-1]))
    if call.v is None and call.v_cache is None:
        return
    v = check_tensor("v", call.v, (k.dtype,), k)
    check_shape("v", v, *tokens, heads, ("value_dim", None))
    if call.v_cache is None:
        raise TypeError("v_cache: expected a cache for v, got None")
    _check_writable("v_cache", call.v_cache, k)
    shared = [(label, call.k_cache.shape[axis]) for axis, (label, _) in enumerate(outer)]
    check_shape("v_cache", call.v_cache, *shared, heads, ("value_dim", v.shape[-1]))


def _check_writable(name: str, cache: Cache, k: Tensor) -> None:
    check_cache(name, cache, k)
    check_own_scales(name, cache)
    data, scales, _ = parts_of(cache)
    for part in (data,) if scales is None or scales.dim() == 1 else (data, scales):
        check_writable(name, part)


def _check_rotary(call: AppendCall, tokens: list[tuple[str, int]]) -> None:
    k = call.k
    check_flag("rotary_interleaved", call.rotary_interleaved)
    if call.rotary_cos is None and call.rotary_sin is None:
        if call.q is not None or call.positions is not None or call.rotary_interleaved:
            raise ValueError(
                "q, positions, rotary_interleaved: these need rotary_cos and rotary_sin"
            )
        return
    cos = check_tensor("rotary_cos", call.rotary_cos, FLOATS, k)
    sin = check_tensor("rotary_sin", call.rotary_sin, (cos.dtype,), k)
    if cos.dim() != 2 or cos.shape[0] == 0 or not 0 < 2 * cos.shape[1] <= k.shape[-1]:
        raise ValueError(
            f"rotary_cos: expected shape [positions, 1 to {k.shape[-1] // 2} pairs], "
            f"got {list(cos.shape)}"
        )
    check_shape("rotary_sin", sin, ("positions", cos.shape[0]), ("pairs", cos.shape[1]))
    if call.positions is not None:
        check_shape("positions", call.positions, *tokens)
    elif call.slot_mapping is not None:
        raise ValueError("positions: expected with slot_mapping, as a slot gives no position")
    if call.q is not None:
        check_tensor("q", call.q, (k.dtype,), k)
        check_shape("q", call.q, *tokens, ("heads", None), ("dim", k.shape[-1]))


def check_separate(call: AppendCall) -> None:
    tensors = append_tensors(call)
    for pair in written_tensors(tensors[0:3:2]), written_tensors(tensors[1:4:2]):
        if len(pair) == 2 and pair[0].numel() and pair[0].data_ptr() == pair[1].data_ptr():
            raise ValueError(
                "v_cache: expected memory of its own, also for per-token scales. Where V is part "
                "of K, give None for v_cache and v"
            )
