"""Cuts a call of any layout into tiles: some queries of some sequences, and the keys that they see.

A key's position is its slot in its sequence's row of the cache, which is also its bias column.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from accel._calls.attention import RAGGED_FEATURES, AttentionCall, AttentionSpec, Window
from accel._common.torch_state import SUBCLASSES, TANGENTS, TRANSFORMS, functorch_active, is_traced
from .regions import Box, Masked, Pages, Region, Rows

_CACHE_ELEMENTS = 1 << 26  # Maximum K and V elements per tile, unless one sequence has more.


class _Limits(NamedTuple):
    most_scores: int
    """Per tile, unless one query needs more."""
    best_scores: int
    fewest_queries: int
    """Only `most_scores` cuts a tile shorter than this, as each tile reads its keys again."""


# A CPU is quickest on tiles that its cache holds. A GPU needs large ones to hide the host's time.
_CPU_LIMITS, _GPU_LIMITS = _Limits(1 << 24, 1 << 20, 192), _Limits(1 << 25, 1 << 25, 1024)


class Sequences(NamedTuple):
    """Where some sequences' tokens stand. A field is an int, or holds one for each sequence."""

    rows: slice
    first_key: int | Tensor
    diagonal: int | Tensor
    """The position of the first query among the keys."""
    first_draft: int | Tensor
    """The key of a draft mask's first column."""


class Tile(NamedTuple):
    sequences: Sequences
    queries: slice
    keys: slice
    window: Window
    """The sides of the window that need a mask."""
    live: Tensor | None
    """A `[sequences, keys]` mask, or None if every key is live."""
    q: Region
    kv: Region
    """Both regions give `[sequences, tokens, heads, ...]`, with zeros for unused tokens."""


def knows_lengths(spec: AttentionSpec, on_cpu: bool) -> bool:
    """Whether the host can learn every sequence's length without a sync."""
    can_read_values = on_cpu and not spec.uses(TANGENTS, TRANSFORMS, SUBCLASSES)
    return can_read_values or not spec.uses(*RAGGED_FEATURES)


def are_lengths_unwrapped(call: AttentionCall, spec: AttentionSpec) -> bool:
    """Whether a transform hid a CPU's lengths from the plan, but has since unwrapped them.

    Each one but `vmap` does so before it runs an `autograd.Function`.
    """
    was_hidden = spec.uses(TANGENTS, TRANSFORMS) and not spec.uses(SUBCLASSES)
    return was_hidden and call.q.is_cpu and not (functorch_active() or is_traced())


def _cut(
    call: AttentionCall, spec: AttentionSpec, rows: slice, queries: int, keys: int, *, trims: bool
) -> Iterator[tuple[slice, slice]]:
    """Ranges of `rows` and of their queries. `trims` says that a tile takes only visible keys."""
    if rows.stop == rows.start or queries == 0:
        return
    if torch.compiler.is_compiling():  # A loop would specialise the graph on the sizes.
        yield rows, slice(0, queries)
        return

    limits, height = _CPU_LIMITS if call.q.is_cpu else _GPU_LIMITS, queries
    if trims and (spec.left is not None or spec.right is not None):
        reach = keys if spec.left is None or spec.right is None else spec.left + spec.right + 1
        height = min(height, max(reach // 4, limits.fewest_queries))  # About a fifth is masked.
        keys = keys if spec.uses("draft_depths") else min(keys, reach + height)
    scores = max(spec.q_heads * keys, 1)
    best = max(limits.best_scores // scores, limits.fewest_queries)
    height = min(height, best, max(limits.most_scores // scores, 1))
    cached = max(keys * spec.kv_heads * (spec.head_dim + spec.value_dim), 1)
    count = max(min(limits.best_scores // (scores * height), _CACHE_ELEMENTS // cached), 1)
    count = 1 if spec.uses("batch_invariant") else count
    for b in range(rows.start, rows.stop, count):
        for query in range(0, queries, height):
            yield slice(b, min(b + count, rows.stop)), slice(query, min(query + height, queries))


def sliced_tiles(call: AttentionCall, spec: AttentionSpec) -> Iterator[Tile]:
    """Reads the lengths on the host, and takes only the keys that a tile's queries can see."""
    for run, (q_start, q_end), row_start, start, length in _runs(call, spec):
        first_draft = start + length - (q_end - q_start)
        diagonal = first_draft if call.align == "bottom_right" else start
        for rows, queries in _cut(call, spec, run, q_end - q_start, length, trims=True):
            keys, window = _trim_to_window(spec, diagonal, queries, start, start + length)
            q = _tokens(rows, queries, q_start if spec.packed_q else None)
            kv = _slots(call, spec, rows, keys, row_start if spec.packed_k else None)
            sequences = Sequences(rows, start, diagonal, first_draft)
            yield Tile(sequences, queries, keys, window, None, q, kv)


def _runs(
    call: AttentionCall, spec: AttentionSpec
) -> Iterator[tuple[slice, tuple[int, int], int, int, int]]:
    """Yields (sequences, query range, row start, key start, length) per run of alike sequences."""
    if not spec.uses(*RAGGED_FEATURES):
        yield slice(0, spec.batch), (0, spec.queries), 0, 0, spec.slots
        return
    q_rows = _packed_ranges(call.cu_seqlens_q) or [(0, spec.queries)] * spec.batch
    k_rows = _packed_ranges(call.cu_seqlens_k) or [(0, spec.slots)] * spec.batch
    starts = [0] * spec.batch if call.kv_starts is None else call.kv_starts.tolist()
    lengths = [None] * spec.batch if call.kv_lens is None else call.kv_lens.tolist()
    # Packed sequences with no keys are alike, but a region of packed tokens holds one sequence.
    apart = range(spec.batch) if spec.packed_k else [0] * spec.batch
    b = 0
    for key, run in groupby(zip(q_rows, k_rows, starts, lengths, apart, strict=True)):
        (queries, (row_start, row_end), start, length, _), count = key, len(list(run))
        length = row_end - row_start - start if length is None else length
        yield slice(b, b + count), queries, row_start, start, length
        b += count


def _packed_ranges(offsets: Tensor | None) -> list[tuple[int, int]]:
    return [] if offsets is None else list(pairwise(offsets.tolist()))


def _trim_to_window(
    spec: AttentionSpec, diagonal: int, queries: slice, start: int, end: int
) -> tuple[slice, Window]:
    """The keys that `queries` can see, and the sides of the window that still need a mask."""
    first, last = diagonal + queries.start, diagonal + queries.stop - 1
    shallowest = diagonal if spec.uses("draft_depths") else first
    start = start if spec.left is None else min(max(shallowest - spec.left, start), end)
    end = end if spec.right is None else max(min(last + spec.right + 1, end), start)
    left = spec.left if spec.left is not None and last - spec.left > start else None
    right = spec.right if spec.right is not None and first + spec.right + 1 < end else None
    return slice(start, end), (left, right)


def masked_tiles(call: AttentionCall, spec: AttentionSpec) -> Iterator[Tile]:
    """Keeps the lengths on the device, and clamps them as the Triton kernels do."""
    device = call.q.device
    q_start, q_len = _device_ranges(call.cu_seqlens_q, spec.queries, spec.batch, device)
    row_start, room = _device_ranges(call.cu_seqlens_k, spec.slots, spec.batch, device)
    start = torch.zeros_like(room)
    if call.kv_starts is not None:
        start = call.kv_starts.clamp(min=0).minimum(room)
    length = room - start
    if call.kv_lens is not None:
        length = call.kv_lens.clamp(min=0).minimum(length)
    first_draft = start + length - q_len
    diagonal = first_draft if call.align == "bottom_right" else start
    first = start if spec.left is None else start.maximum(diagonal - spec.left)
    end = torch.where(q_len > 0, start + length, 0)  # Keys that no query sees may be NaN.
    if spec.right is not None:
        end = end.minimum(diagonal + q_len + spec.right)

    keys, longest = slice(0, min(spec.max_keys, spec.slots)), min(spec.max_queries, spec.queries)
    slot = torch.arange(keys.stop, device=device)
    for rows, queries in _cut(call, spec, slice(0, spec.batch), longest, keys.stop, trims=False):
        q = _tokens(rows, queries, None)
        if spec.packed_q:
            query = torch.arange(queries.start, queries.stop, device=device)
            q = Masked(_gathered(q_start[rows], query, spec.queries), query < q_len[rows, None])
        live = (slot >= first[rows, None]) & (slot < end[rows, None])
        kv = _slots(call, spec, rows, keys, None)
        if spec.packed_k:
            kv = _gathered(row_start[rows], slot, spec.slots)
        sequences = Sequences(rows, start[rows], diagonal[rows], first_draft[rows])
        yield Tile(sequences, queries, keys, (spec.left, spec.right), live, q, Masked(kv, live))


def _device_ranges(
    offsets: Tensor | None, total: int, batch: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each sequence's start and length on a token axis that may be packed."""
    if offsets is None:
        start = torch.zeros(batch, dtype=torch.int64, device=device)
        return start, start + total
    bounds = offsets.long().clamp(0, total)
    return bounds[:-1], bounds.diff().clamp(min=0)


def _gathered(starts: Tensor, tokens: Tensor, total: int) -> Region:
    return Rows((starts[:, None] + tokens).clamp(max=total - 1))


def _tokens(rows: slice, tokens: slice, packed_start: int | None) -> Region:
    if packed_start is None:
        return Box((rows, tokens))
    return Box((slice(0, 1), slice(packed_start + tokens.start, packed_start + tokens.stop)), 1)


def _slots(
    call: AttentionCall, spec: AttentionSpec, rows: slice, keys: slice, packed_start: int | None
) -> Region:
    if call.block_table is None:
        return _tokens(rows, keys, packed_start)
    size = spec.page_size
    pages = call.block_table[rows, keys.start // size : (keys.stop + size - 1) // size]
    return Pages(Rows(pages.clamp(0, spec.pages - 1)), keys.start % size, keys.stop - keys.start)
