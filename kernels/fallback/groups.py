"""Turns any layout into groups of padded, dense sequences, for attention in plain torch."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from accel._calls.attention import RAGGED_FEATURES, AttentionCall, AttentionSpec
from accel._quant.kv import Cache, rearranged

_CACHE_ELEMENTS = 1 << 26  # Maximum K and V elements per group, unless one sequence has more.


class SequenceGroup(NamedTuple):
    sequences: slice
    q: Tensor
    k: Cache
    v: Cache
    first_slot: int
    """The bias column of the first key."""
    diagonal: int | Tensor
    """The position of the first query among the keys: an int, or one for each sequence."""
    first_draft: int | Tensor
    """The key of a draft mask's first column: an int, or one for each sequence."""
    live: Tensor | None
    """A `[sequences, keys]` mask, or None if every key is live. Masked K and V are zeroed."""


def _batches(spec: AttentionSpec, start: int, end: int, keys: int) -> Iterator[slice]:
    if torch.compiler.is_compiling():  # A loop would specialise the graph on the sizes.
        yield slice(start, end)
        return
    elements = keys * spec.kv_heads * (spec.head_dim + spec.value_dim)
    step = 1 if spec.uses("batch_invariant") else max(1, _CACHE_ELEMENTS // max(elements, 1))
    for first in range(start, end, step):
        yield slice(first, min(first + step, end))


def sliced_groups(call: AttentionCall, spec: AttentionSpec) -> Iterator[SequenceGroup]:
    """Reads the lengths on the host, and takes only the keys that some query can see."""
    b = 0
    for (q_start, q_end), row_start, start, length, count in _runs(call, spec):
        queries = q_end - q_start
        diagonal = length - queries if call.align == "bottom_right" else 0
        first = 0 if spec.left is None else max(diagonal - spec.left, 0)
        end = length if spec.right is None else min(diagonal + queries + spec.right, length)
        slots = slice(row_start + start + first, row_start + start + max(first, end))

        for rows in _batches(spec, b, b + count, slots.stop - slots.start):
            q, caches = _rows(call.q, rows)[:, q_start:q_end], (call.k, call.v)
            k, v = (rearranged(c, _slice_cache, call.block_table, rows, slots) for c in caches)
            draft = length - queries - first
            yield SequenceGroup(rows, q, k, v, start + first, diagonal - first, draft, None)
        b += count


def _runs(
    call: AttentionCall, spec: AttentionSpec
) -> Iterator[tuple[tuple[int, int], int, int, int, int]]:
    """Yields (query range, row start, key start, length, count) per run of alike sequences."""
    if not spec.uses(*RAGGED_FEATURES):
        yield (0, spec.queries), 0, 0, spec.slots, spec.batch
        return
    q_rows = _packed_ranges(call.cu_seqlens_q) or [(0, spec.queries)] * spec.batch
    k_rows = _packed_ranges(call.cu_seqlens_k) or [(0, spec.slots)] * spec.batch
    starts = [0] * spec.batch if call.kv_starts is None else call.kv_starts.tolist()
    lengths = [None] * spec.batch if call.kv_lens is None else call.kv_lens.tolist()
    for key, run in groupby(zip(q_rows, k_rows, starts, lengths, strict=True)):
        queries, (row_start, row_end), start, length = key
        length = row_end - row_start - start if length is None else length
        yield queries, row_start, start, length, len(list(run))


def _packed_ranges(offsets: Tensor | None) -> list[tuple[int, int]]:
    return [] if offsets is None else list(pairwise(offsets.tolist()))


def _rows(tensor: Tensor, rows: slice) -> Tensor:
    is_packed = tensor.dim() == 3
    return tensor.expand(rows.stop - rows.start, -1, -1, -1) if is_packed else tensor[rows]


def _slice_cache(cache: Tensor, table: Tensor | None, rows: slice, slots: slice) -> Tensor:
    if table is None:
        return _rows(cache, rows)[:, slots]
    # Whole pages are copied, which is several times faster than indexing each slot.
    page_size = cache.shape[1]
    first_page, skipped = slots.start // page_size, slots.start % page_size
    pages = table[rows, first_page : (slots.stop + page_size - 1) // page_size]
    gathered = cache.index_select(0, pages.clamp(0, cache.shape[0] - 1).flatten())
    dense = gathered.reshape(pages.shape[0], pages.shape[1] * page_size, *cache.shape[2:])
    return dense[:, skipped : skipped + slots.stop - slots.start]


def masked_groups(call: AttentionCall, spec: AttentionSpec) -> Iterator[SequenceGroup]:
    """Keeps the lengths on the device, and clamps them as the Triton kernels do."""
    device = call.q.device
    q_start, queries = device_ranges(call.cu_seqlens_q, spec.queries, spec.batch, device)
    row_start, room = device_ranges(call.cu_seqlens_k, spec.slots, spec.batch, device)
    start = torch.zeros_like(room)
    if call.kv_starts is not None:
        start = call.kv_starts.clamp(min=0).minimum(room)
    length = room - start
    if call.kv_lens is not None:
        length = call.kv_lens.clamp(min=0).minimum(length)
    diagonal = start + length - queries if call.align == "bottom_right" else start
    first = start if spec.left is None else start.maximum(diagonal - spec.left)
    end = start + length
    if spec.right is not None:
        end = end.minimum(diagonal + queries + spec.right)

    keys = min(spec.max_keys, spec.slots)
    slot = torch.arange(keys, device=device)
    for rows in _batches(spec, 0, spec.batch, keys):
        live = (slot >= first[rows, None]) & (slot < end[rows, None])
        q = call.q[rows]
        if spec.packed_q:
            q = _unpack(call.q, q_start[rows], min(spec.max_queries, spec.queries))
            exists = torch.arange(q.shape[1], device=device) < queries[rows, None]
            q = torch.where(exists[..., None, None], q, 0)  # NaN in padding would reach dK.
        starts, caches = row_start[rows] if spec.packed_k else None, (call.k, call.v)
        k, v = (rearranged(c, _live_slots, call.block_table, rows, starts, live) for c in caches)
        first_draft = (start + length - queries)[rows]
        yield SequenceGroup(rows, q, k, v, 0, diagonal[rows], first_draft, live)


def _live_slots(
    cache: Tensor, table: Tensor | None, rows: slice, packed_starts: Tensor | None, live: Tensor
) -> Tensor:
    if packed_starts is None:
        dense = _slice_cache(cache, table, rows, slice(0, live.shape[1]))
    else:
        dense = _unpack(cache, packed_starts, live.shape[1])
    return torch.where(live[..., None, None], dense, 0)


def device_ranges(
    offsets: Tensor | None, total: int, batch: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each sequence's start and length on a token axis that may be packed."""
    if offsets is None:
        start = torch.zeros(batch, dtype=torch.int64, device=device)
        return start, start + total
    bounds = offsets.long().clamp(0, total)
    return bounds[:-1], bounds.diff().clamp(min=0)


def _unpack(packed: Tensor, starts: Tensor, width: int) -> Tensor:
    token = starts[:, None] + torch.arange(width, device=packed.device)
    return packed[token.clamp(max=packed.shape[0] - 1)]
