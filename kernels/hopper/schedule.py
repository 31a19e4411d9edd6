"""Cuts a call into pieces of work, from lengths that only the device knows.

A *piece* is one tile of query rows, for one KV head, with all or a split of its keys. Programs
draw numbered pieces from two queues. *Wide* sequences, which fill more than one warp group's rows,
are limited by the tensor cores; *narrow* ones are limited by memory. Both queues are drawn from at
once, so a step's decodes hide behind its prompts.

This kernel is plain Triton. It leaves a header, then a column of `sequences` integers for each
of the names below.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..attention.addressing import SeqInfo, load_sequence
from ..attention.arguments import Args, Sizes, Strides, Terms
from ..attention.scores import queries_that_see, tile_queries, visible_keys
from ..common.sync import await_grid, release_grid
from .arguments import WARPGROUP_ROWS, HopperGrid, HopperPointers

HEADER, COLUMNS = 4, 5
# The header holds the next ticket of each queue, and the programs that start on the narrow one.
NARROW_PROGRAMS = tl.constexpr(2)
# The first three columns are running totals: of each queue's pieces, and of the tiles to merge.
WIDE, NARROW, MERGES, SPLITS, FIRST_PARTIAL = map(tl.constexpr, range(COLUMNS))
SCAN = tl.constexpr(128)  # Sequences read at a time.

_HEADER, _NARROW_ROWS = tl.constexpr(HEADER), tl.constexpr(WARPGROUP_ROWS)
_SLACK = tl.constexpr(1.1)  # A piece may exceed an even share by this much, to avoid a split.
_LEAST_TILES, _NARROW_TILES = tl.constexpr(4.0), tl.constexpr(16.0)
_NARROW_COST = tl.constexpr(0.5)  # A narrow tile's time, as a share of a wide tile's.


class Piece(NamedTuple):
    seq: Any
    kv_head: Any
    q_tile: Any
    first_key: Any
    end_key: Any
    tiles: Any
    """Tiles of keys: at least 1, even with no keys, so that every piece runs the same protocol."""
    partial: Any
    """The row of `partials` that takes the sequence's first row, or -1 if it is not split."""


@triton.jit
def column(args: Args, name: tl.tensor) -> tl.tensor:
    return args.ptr.schedule + _HEADER + name * args.grid.sequences


@triton.jit
def _demand(args: Args, b: tl.tensor, C: tl.constexpr) -> Any:
    """Each sequence's rows, its tiles of rows, and the most tiles of keys that one sees.

    Where pieces own keys, the live keys stand for the rows.
    """
    seq = load_sequence(args, b, C)
    start, end = visible_keys(args, seq, 0, seq.q_len - 1)
    keys = tl.minimum(end - start, args.term.left + args.term.right + C.rows)
    rows = tl.maximum(end - start, 0) * (seq.q_len > 0) if C.owns_keys else seq.q_len * C.group
    return rows, tl.cdiv(rows, C.rows), tl.maximum(tl.cdiv(keys, C.block_n), 1).to(tl.float32)


@triton.jit
def _splits(rows: tl.tensor, key_tiles: tl.tensor, share: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Partial results then hold under 2 * C.rows rows for each program, whatever the lengths."""
    # Fewer rows have smaller partial results, and so can afford the shorter pieces that fill gaps.
    longest = tl.maximum(share * tl.minimum(rows / C.rows, 1.0), _LEAST_TILES)
    longest = tl.maximum(longest, tl.minimum(share / 4, _NARROW_TILES) * (rows <= _NARROW_ROWS))
    return tl.ceil(key_tiles / longest).to(tl.int32)


@triton.jit
def _store_totals(address: tl.tensor, x: tl.tensor, before: tl.tensor, live: tl.tensor) -> Any:
    tl.store(address, before + tl.cumsum(x, 0), live)
    return before + tl.sum(x, 0)


@triton.jit
def hopper_schedule(
    ptr: HopperPointers,
    stride: Strides,
    size: Sizes,
    term: Terms,
    grid: HopperGrid,
    C: tl.constexpr,
) -> None:
    args = Args(ptr, stride, size, term, grid)
    if C.overlap_launch:
        await_grid()
        release_grid()

    wide_work, narrow_work = tl.zeros([SCAN], tl.float32), tl.zeros([SCAN], tl.float32)
    for first in tl.range(0, grid.sequences, SCAN, num_stages=1):
        rows, q_tiles, key_tiles = _demand(args, first + tl.arange(0, SCAN), C)
        wide_work += q_tiles * key_tiles * (rows > _NARROW_ROWS)
        narrow_work += q_tiles * key_tiles * (rows <= _NARROW_ROWS)
    wide_total, narrow_total = tl.sum(wide_work, 0), tl.sum(narrow_work, 0)
    share = (wide_total + narrow_total) * size.kv_heads * _SLACK / grid.programs
    narrow_time = narrow_total * _NARROW_COST
    narrow_programs = grid.programs * narrow_time / tl.maximum(wide_total + narrow_time, 1.0)
    header = tl.where(tl.arange(0, _HEADER) == NARROW_PROGRAMS, narrow_programs.to(tl.int32), 0)
    tl.store(ptr.schedule + tl.arange(0, _HEADER), header)

    wide, narrow, merges, partials = 0, 0, 0, 0
    for first in tl.range(0, grid.sequences, SCAN, num_stages=1):
        b = first + tl.arange(0, SCAN)
        rows, q_tiles, key_tiles = _demand(args, b, C)
        live, splits = b < grid.sequences, tl.full([SCAN], 1, tl.int32)
        if ptr.partials is not None:
            splits = _splits(rows, key_tiles, share, C)
            split_rows = tl.where(splits > 1, rows, 0)
            merge_tiles = tl.cdiv(split_rows, C.merge_rows) * size.kv_heads
            merges = _store_totals(column(args, MERGES) + b, merge_tiles, merges, live)
            own = split_rows * size.kv_heads * splits
            tl.store(column(args, FIRST_PARTIAL) + b, partials + tl.cumsum(own, 0) - own, live)
            tl.store(column(args, SPLITS) + b, splits, live)
            partials += tl.sum(own, 0)
        pieces = q_tiles * size.kv_heads * splits
        wide = _store_totals(column(args, WIDE) + b, pieces * (rows > _NARROW_ROWS), wide, live)
        narrow = _store_totals(
            column(args, NARROW) + b, pieces * (rows <= _NARROW_ROWS), narrow, live
        )


@triton.jit
def total_of(args: Args, name: tl.tensor) -> tl.tensor:
    return tl.load(column(args, name) + args.grid.sequences - 1)


@triton.jit
def find_sequence(
    args: Args, name: tl.tensor, ticket: tl.tensor, b: tl.tensor, lanes: tl.tensor
) -> Any:
    """The sequence, from `b` on, whose range of a column of totals holds `ticket`; and the ticket's
    number within that range. `lanes` counts from 0, in the caller's layout.
    """
    totals, passed = column(args, name), b * 0 + lanes.shape[0]
    while passed == lanes.shape[0]:
        ends = tl.load(totals + b + lanes, b + lanes < args.grid.sequences, other=0x7FFFFFFF)
        passed = tl.sum((ends <= ticket).to(tl.int32), 0)
        b += passed
    return b, ticket - tl.load(totals + b - 1, b > 0, other=0)


@triton.jit
def partial_row(
    args: Args, seq: SeqInfo, kv_head: tl.tensor, split: tl.tensor, C: tl.constexpr
) -> Any:
    first = tl.load(column(args, FIRST_PARTIAL) + seq.number)
    return first + (split * args.size.kv_heads + kv_head) * seq.q_len * C.group


@triton.jit
def _head_and_tile(args: Args, number: tl.tensor, tiles: tl.tensor) -> Any:
    """A numbered piece's KV head, tile and split. Neighbouring pieces share their heads' data."""
    section = args.grid.section
    rest, sections = number // section // tiles, args.size.kv_heads // section
    return rest % sections * section + number % section, number // section % tiles, rest // sections


@triton.jit
def describe_key_piece(args: Args, b: tl.tensor, number: tl.tensor, C: tl.constexpr) -> Piece:
    """A tile of keys, which loops over each query head's tiles of queries from `q_tile` down."""
    seq = load_sequence(args, b, C)
    start, end = visible_keys(args, seq, 0, seq.q_len - 1)
    kv_head, tile, _ = _head_and_tile(args, number, tl.cdiv(end - start, C.rows))
    start += tile * C.rows  # Under a causal mask, the first keys have the most work.
    end = tl.minimum(end, start + C.rows)
    first_query, end_query = queries_that_see(args, seq, start, end - 1)
    q_tile = tl.maximum(end_query - 1, 0) // C.block_n
    tiles = tl.maximum(q_tile + 1 - first_query // C.block_n, 1) * C.group
    return Piece(seq, kv_head, q_tile, start, end, tiles, b * 0 - 1)


@triton.jit
def describe_piece(args: Args, b: tl.tensor, number: tl.tensor, C: tl.constexpr) -> Piece:
    seq = load_sequence(args, b, C)
    q_tiles = tl.cdiv(seq.q_len * C.group, C.rows)
    kv_head, tile, split = _head_and_tile(args, number, q_tiles)
    q_tile = q_tiles - 1 - tile  # Under a causal mask, the last rows have the most work.

    first_query, last_query = tile_queries(seq, q_tile, C)
    start, end = visible_keys(args, seq, first_query, last_query)
    if args.ptr.block_table is not None:  # TMA copies whole runs of a page.
        start -= (seq.k_start + start) % C.page_run
    tiles, partial = tl.cdiv(tl.maximum(end - start, 0), C.block_n), b * 0 - 1
    if args.ptr.partials is not None:
        splits = tl.load(column(args, SPLITS) + b)
        each, extra = tiles // splits, tiles % splits
        start += (split * each + tl.minimum(split, extra)) * C.block_n
        tiles = each + (split < extra)
        partial = tl.where(splits > 1, partial_row(args, seq, kv_head, split, C), -1)
    end = tl.minimum(end, start + tiles * C.block_n)
    return Piece(seq, kv_head, q_tile, start, end, tl.maximum(tiles, 1), partial)
