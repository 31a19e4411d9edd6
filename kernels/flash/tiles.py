"""Maps a FlashAttention program to its tile, and to the key or query tiles that it loops over."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..attention.addressing import SeqInfo, load_sequence
from ..attention.arguments import Args
from ..attention.scores import queries_that_see, tile_queries, visible_keys
from ..common.memory import offset


class Span(NamedTuple):
    """Tiles from `start` to `end`. The `inner` ones need no mask, and the others are *edges*."""

    start: Any
    inner_start: Any
    inner_end: Any
    end: Any


@triton.jit
def find_tile(
    args: Args,
    offsets: tl.tensor,
    stride: tl.tuple,
    PER_TOKEN: tl.constexpr,
    SIZE: tl.constexpr,
    LAST_FIRST: tl.constexpr,
) -> Any:
    """This program's sequence, KV head and tile. Neighbours share a head, and so read its keys."""
    outer, tile = tl.program_id(0) // args.grid.tiles, tl.program_id(0) % args.grid.tiles
    b, kv_head = outer // args.size.kv_heads, outer % args.size.kv_heads
    if LAST_FIRST:  # Under a causal mask, the last tiles have the most work.
        tile = args.grid.tiles - 1 - tile
    if offsets is not None:
        # Range 0 is the tokens before the first offset, and range r is sequence r - 1. Range r
        # starts at tile `offsets[r - 1] * PER_TOKEN // SIZE + r`, where + r allows partial tiles.
        first, width = 0, args.size.batch + 2
        while width > 1:
            middle = b + width // 2
            token = tl.maximum(tl.load(offsets + offset(middle - 1, stride[0])), 0).to(tl.int64)
            start = token * PER_TOKEN // SIZE + middle
            b = tl.where(start <= tile, middle, b)
            first = tl.where(start <= tile, start.to(tl.int32), first)
            width -= width // 2
        b, tile = tl.where(b == 0, args.size.batch + 1, b - 1), tile - first
    return b, kv_head, tile


@triton.jit
def find_queries(args: Args, C: tl.constexpr) -> Any:
    """This program's sequence, KV head and query tile, and whether the tile is past the end."""
    b, kv_head, q_tile = find_tile(
        args, args.ptr.cu_seqlens_q, args.stride.cu_seqlens_q, C.group, C.rows, True
    )
    seq = load_sequence(args, b, C)
    return seq, kv_head, q_tile, q_tile * C.rows >= seq.q_len * C.group


@triton.jit
def _span(
    start: tl.tensor, low: tl.tensor, high: tl.tensor, end: tl.tensor, STEP: tl.constexpr
) -> Span:
    """The span from `start` to `end`, whose inner tiles lie wholly between `low` and `high`."""
    inner_start = start + tl.cdiv(tl.maximum(low - start, 0), STEP) * STEP
    inner_end = start + tl.maximum(high - start, 0) // STEP * STEP
    has_inner = inner_start < inner_end
    inner_start = tl.where(has_inner, inner_start, start)
    inner_end = tl.where(has_inner, inner_end, start)
    return Span(start, inner_start, inner_end, end)


@triton.jit
def key_span(args: Args, seq: SeqInfo, q_tile: tl.tensor, C: tl.constexpr) -> Span:
    first_query, last_query = tile_queries(seq, q_tile, C)
    start, end = visible_keys(args, seq, first_query, last_query)
    low, high = visible_keys(args, seq, last_query, first_query)
    return _span(start, low, high if C.has_inner else start, end, C.block_n)


@triton.jit
def row_span(
    args: Args, seq: SeqInfo, first_key: tl.tensor, last_key: tl.tensor, C: tl.constexpr
) -> Span:
    """The rows, or (query, head) pairs, that see a tile of keys. Starts on a tile boundary."""
    start, end = queries_that_see(args, seq, first_key, last_key)
    low, high = queries_that_see(args, seq, last_key, first_key)
    start = start * C.group // C.rows * C.rows
    high = high * C.group if C.has_inner else start
    return _span(start, low * C.group, high, end * C.group, C.rows)


@triton.jit
def has_edges(span: Span) -> tl.tensor:
    """Callers skip an empty edge loop, as even a loop with no steps fills its pipeline buffers."""
    return span.end - span.start > span.inner_end - span.inner_start


@triton.jit
def loop_range(span: Span, IS_EDGE: tl.constexpr) -> Any:
    """The bounds of the inner or the edge loop. Edge steps omit inner tiles: see `tile_at`."""
    if IS_EDGE:
        return span.start, span.end - (span.inner_end - span.inner_start)
    else:
        return span.inner_start, span.inner_end


@triton.jit
def tile_at(span: Span, step: tl.tensor, IS_EDGE: tl.constexpr) -> tl.tensor:
    if IS_EDGE:
        return tl.where(step < span.inner_start, step, step + span.inner_end - span.inner_start)
    else:
        return step
