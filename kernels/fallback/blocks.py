"""Attention in plain torch, a bounded block of queries at a time.

This module applies every option, so a fall-back backend only has to attend to one `Block`.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from accel._calls.attention import QUANTIZED, AttentionCall, AttentionSpec, Result, Window
from accel._quant.kv import Cache, data_of, rearranged
from .groups import SequenceGroup, device_ranges, masked_groups, sliced_groups

_SCORE_ELEMENTS = 1 << 24  # Maximum scores per block, unless one query per sequence needs more.
_DEQUANTISED_ELEMENTS = 1 << 22  # Maximum elements of K, or of V, dequantised at a time.


class Block(NamedTuple):
    """`keep`, `addend` and `sinks` broadcast to `[sequences, kv_heads, group, queries, keys]`."""

    q: Tensor
    """`[sequences, kv_heads, group, queries, dim]`"""
    k: Tensor
    v: Tensor
    """`k` and `v` are `[sequences, kv_heads, keys, dim]`."""
    keep: Tensor | None
    addend: Tensor | None
    sinks: Tensor | None
    scale: float
    softcap: float | None
    dropout_p: float
    splits: int


Attend = Callable[[Block], Result]
"""An `Attend` returns the output shaped like `q`, and the LSE shaped like `q[..., 0]`."""


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def softmax_with_lse(logits: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """A row of all -inf logits gets weights of 0, an LSE of -inf, and finite derivatives."""
    if logits.shape[axis] == 0:
        return logits, logits.sum(axis) - torch.inf
    row_max = logits.detach().amax(axis, keepdim=True)
    is_empty = row_max == -torch.inf
    weights = (logits - row_max.masked_fill(is_empty, 0)).exp()
    row_sum = weights.sum(axis, keepdim=True).masked_fill(is_empty, 1)
    return weights / row_sum, (row_max + row_sum.log()).squeeze(axis)


def attend_in_blocks(
    call: AttentionCall, spec: AttentionSpec, attend: Attend, *, on_host: bool
) -> Result:
    """`on_host` allows reading lengths on the host, which on a GPU would force a sync."""
    if spec.batch == 0 or spec.max_queries == 0 or spec.queries == 0:
        return _without_keys(call, spec)
    groups = sliced_groups(call, spec) if on_host else masked_groups(call, spec)
    with torch.autocast(call.q.device.type, enabled=False):
        results = [_attend_group(call, spec, group, attend) for group in groups]
    outs, lses = [out for out, _ in results], [lse for _, lse in results if lse is not None]

    if spec.packed_q and on_host:
        outs, lses = ([x.flatten(0, 1) for x in parts] for parts in (outs, lses))
    out, lse = _join(outs, 0), _join(lses, 0) if lses else None
    if call.cu_seqlens_q is not None:
        pack = _pad if on_host else _pack
        out = pack(out, call.cu_seqlens_q, spec, out.new_zeros(()))
        if lse is not None:
            lse = pack(lse, call.cu_seqlens_q, spec, _lse_without_keys(call, spec))
    return out.contiguous(), None if lse is None else lse.mT.contiguous()


def _lse_without_keys(call: AttentionCall, spec: AttentionSpec) -> Tensor:
    lse = call.q.new_full((spec.q_heads,), -torch.inf, dtype=accumulator(spec.dtype))
    return lse if call.sinks is None else call.sinks.to(lse.dtype)


def _without_keys(call: AttentionCall, spec: AttentionSpec) -> Result:
    # Derive the zeros from the inputs, so that a backward pass through an empty batch works.
    inputs = [data_of(x) for x in (call.q, call.k, call.v)]
    inputs = [x for x in inputs if x.dtype == spec.dtype]
    terms = call.bias, call.alibi_slopes, call.sinks
    inputs += [x[None] for x in terms if x is not None and x.is_floating_point()]
    zero = torch.stack([x[..., :0].sum().to(spec.out_dtype) for x in inputs]).sum()
    out = zero.expand(spec.out_shape).clone(memory_format=torch.contiguous_format)
    lse = (_lse_without_keys(call, spec) + zero.to(spec.dtype))[:, None].expand(spec.lse_shape)
    return out, lse.clone(memory_format=torch.contiguous_format) if call.return_lse else None


def _join(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _pad(packed: Tensor, offsets: Tensor, spec: AttentionSpec, filler: Tensor) -> Tensor:
    """Adds `filler` for the packed queries before the first sequence and after the last."""
    first = int(offsets[0])
    counts = first, spec.queries - first - len(packed)
    before, after = (filler.expand(count, *packed.shape[1:]) for count in counts)
    return torch.cat([before, packed, after])


def _pack(padded: Tensor, offsets: Tensor, spec: AttentionSpec, filler: Tensor) -> Tensor:
    starts, lengths = device_ranges(offsets, spec.queries, spec.batch, padded.device)
    token = torch.arange(spec.queries, device=padded.device)
    b = torch.searchsorted(starts + lengths, token, right=True).clamp(max=spec.batch - 1)
    query = token - starts[b]
    rows = padded[b, query.clamp(0, padded.shape[1] - 1)]
    is_live = (query >= 0) & (query < lengths[b])
    return torch.where(is_live.view(-1, *[1] * (rows.dim() - 1)), rows, filler)


def _attend_group(
    call: AttentionCall, spec: AttentionSpec, group: SequenceGroup, attend: Attend
) -> Result:
    """Returns `[sequences, queries, heads, ...]`."""
    sequences, queries = group.q.shape[:2]
    chunks: Iterable[slice] = [slice(0, queries)]
    if not torch.compiler.is_compiling() and queries > 1:
        step = max(1, _SCORE_ELEMENTS // (sequences * spec.q_heads * max(group.k.shape[1], 1)))
        chunks = (slice(i, min(i + step, queries)) for i in range(0, queries, step))

    outs, lses = [], []
    for chunk in chunks:
        out, lse = _attend_queries(call, spec, group, chunk, attend)
        if spec.v_encoding is not None and spec.v_encoding.has_shift:  # Saturate like dequantize().
            largest = min(torch.finfo(spec.out_dtype).max, torch.finfo(out.dtype).max)
            out = out.clamp(-largest, largest)
        outs.append(out.flatten(1, 2).transpose(1, 2).to(spec.out_dtype))
        if call.return_lse and lse is not None:
            lses.append(lse.flatten(1, 2).transpose(1, 2))
    return _join(outs, 1), _join(lses, 1) if lses else None


def _attend_queries(
    call: AttentionCall, spec: AttentionSpec, group: SequenceGroup, queries: slice, attend: Attend
) -> Result:
    """Dequantises a quantised cache piece by piece, so `attend` must return the LSE to merge by."""
    keys, left, right = slice(0, group.k.shape[1]), spec.left, spec.right
    if not isinstance(group.diagonal, Tensor):
        keys, left, right = _trim_to_window(spec, group.diagonal, queries, keys.stop)
    if not spec.uses(QUANTIZED) or torch.compiler.is_compiling():
        return attend(_block(call, spec, group, queries, keys, (left, right)))

    width = len(group.q) * spec.kv_heads * max(spec.head_dim, spec.value_dim)
    step = max(1, _DEQUANTISED_ELEMENTS // width)
    merged: Result | None = None
    for first in range(keys.start, max(keys.stop, keys.start + 1), step):
        piece = slice(first, min(first + step, keys.stop))
        block = _block(call, spec, group, queries, piece, (left, right))
        part = attend(block if merged is None else block._replace(sinks=None))
        merged = part if merged is None else _merge(merged, part)
    assert merged is not None
    return merged


def _merge(*parts: Result) -> Result:
    weights, lse = softmax_with_lse(torch.stack([x for _, x in parts if x is not None]), 0)
    return (torch.stack([out for out, _ in parts]) * weights[..., None]).sum(0), lse


def _block(
    call: AttentionCall,
    spec: AttentionSpec,
    group: SequenceGroup,
    queries: slice,
    keys: slice,
    window: Window,
) -> Block:
    device, heads, (left, right) = group.q.device, (spec.kv_heads, spec.group), window
    diagonal = _per_sequence(group.diagonal)
    conditions = [] if group.live is None else [group.live[:, None, None, None, keys]]
    addend = None
    if left is not None or right is not None or call.alibi_slopes is not None:
        position = torch.arange(queries.start, queries.stop, device=device).view(1, 1, 1, -1, 1)
        distance = position + diagonal - torch.arange(keys.start, keys.stop, device=device)
        if right is not None:
            conditions.append(distance >= -right)
        if call.draft_depths is not None:
            distance = _tree_distance(call.draft_depths, group, queries, keys)
        if left is not None:
            conditions.append(distance <= left)
        if call.alibi_slopes is not None:
            slopes = call.alibi_slopes.expand(spec.batch, -1)[group.sequences]
            slopes = slopes.to(accumulator(spec.dtype)).unflatten(1, heads)
            addend = -slopes[..., None, None] * distance.abs()

    if call.bias is not None:
        columns = slice(group.first_slot + keys.start, group.first_slot + keys.stop)
        bias = call.bias[(None,) * (4 - call.bias.dim())]
        bias = bias.expand(spec.batch, -1, spec.max_queries, spec.max_keys)
        bias = bias[group.sequences, :, queries, columns]
        bias = bias.unsqueeze(1) if bias.shape[1] == 1 else bias.unflatten(1, heads)
        if bias.dtype == torch.bool:
            conditions.append(bias)
        else:
            addend = bias if addend is None else addend + bias

    if call.draft_mask is not None:
        conditions.append(_draft_keep(call.draft_mask, group, queries, keys))

    is_widened = spec.uses(QUANTIZED) or spec.out_dtype != spec.dtype
    dtype = accumulator(spec.dtype) if is_widened else spec.dtype
    q = group.q[:, queries].to(dtype).transpose(1, 2).unflatten(1, heads)
    k, v = _heads_first(group.k, keys, dtype), _heads_first(group.v, keys, dtype)
    if call.batch_invariant:  # A library's summation order can depend on alignment.
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    return Block(
        q=q,
        k=k,
        v=v,
        keep=functools.reduce(torch.logical_and, conditions) if conditions else None,
        addend=addend,
        sinks=None if call.sinks is None else call.sinks.view(*heads, 1, 1),
        scale=spec.scale,
        softcap=call.softcap,
        dropout_p=call.dropout_p,
        splits=call.num_splits or 1,
    )


def _per_sequence(x: int | Tensor) -> int | Tensor:
    return x.view(-1, 1, 1, 1, 1) if isinstance(x, Tensor) else x


def _heads_first(cache: Cache, keys: slice, dtype: torch.dtype) -> Tensor:
    piece = rearranged(cache, torch.narrow, 1, keys.start, keys.stop - keys.start)
    values = piece.to(dtype) if isinstance(piece, Tensor) else piece.dequantize(dtype)
    return values.transpose(1, 2)


def _draft_keep(draft_mask: Tensor, group: SequenceGroup, queries: slice, keys: slice) -> Tensor:
    mask = draft_mask[group.sequences, None, None, queries]
    column = _draft_columns(group, keys).expand(*mask.shape[:-1], -1)
    return mask.gather(-1, column.clamp(0, mask.shape[-1] - 1)) | (column < 0)


def _tree_distance(depths: Tensor, group: SequenceGroup, queries: slice, keys: slice) -> Tensor:
    """How far each key lies behind each query, with draft tokens placed by their depths."""
    depths = depths[group.sequences, None, None, None]
    column = _draft_columns(group, keys).expand(*depths.shape[:-1], -1)
    key_depths = depths.gather(-1, column.clamp(0, depths.shape[-1] - 1))
    return depths.mT[..., queries, :] - torch.where(column < 0, column, key_depths)


def _draft_columns(group: SequenceGroup, keys: slice) -> Tensor:
    """Each key's index among the draft tokens, which is negative for the keys before them."""
    key = torch.arange(keys.start, keys.stop, device=group.q.device).view(1, 1, 1, 1, -1)
    return key - _per_sequence(group.first_draft)


def _trim_to_window(
    spec: AttentionSpec, diagonal: int, queries: slice, keys: int
) -> tuple[slice, int | None, int | None]:
    """The keys that `queries` can see, and the sides of the window that still need a mask."""
    first, last = diagonal + queries.start, diagonal + queries.stop - 1
    shallowest = diagonal if spec.uses("draft_depths") else first
    start = 0 if spec.left is None else min(max(shallowest - spec.left, 0), keys)
    end = keys if spec.right is None else max(min(last + spec.right + 1, keys), start)
    left = spec.left if spec.left is not None and last - spec.left > start else None
    right = spec.right if spec.right is not None and first + spec.right + 1 < end else None
    return slice(start, end), left, right
