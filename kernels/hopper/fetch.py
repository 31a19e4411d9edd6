"""The fetching warps: one copies tiles of K by TMA, and one copies tiles of V.

A piece's tiles are taken last first, so that the one with a causal mask leads.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ..attention.addressing import SeqInfo, page_of
from ..attention.arguments import Args
from ..attention.scores import visible_keys
from ..common.gluon import (
    Shared,
    reinterpret,
    row_layout,
    strip_width,
    swizzled,
    tma_load,
    vector_layout,
)
from ..common.memory import Place, offset
from .rings import Ring, as_boxes, await_free, expect_slot, mark_full, next_piece, slot_of, tile_at
from .schedule import Piece

_ZEROED_ROWS = gl.constexpr(8)


@gluon.jit
def describe_runs(
    base: gl.tensor, stride: gl.tuple, shape: gl.tuple, RUN: gl.constexpr, S: gl.constexpr
) -> Any:
    """A TMA descriptor whose box is one strip of a run of tokens. `shape` is outer, head, token."""
    DTYPE: gl.constexpr = base.dtype.element_ty
    WIDTH: gl.constexpr = strip_width(S.block, DTYPE)
    return tma.make_tensor_descriptor(
        base,
        [shape[0], shape[1], shape[2], S.dim],
        [offset(S.vector, stride[0]), offset(S.vector, stride[2]), offset(S.vector, stride[1]), 1],
        [1, 1, RUN, WIDTH],
        swizzled(WIDTH, DTYPE, 4),
    )


@gluon.jit
def describe_cache(
    args: Args, cache: gl.tensor, stride: gl.tuple, S: gl.constexpr, C: gl.constexpr
) -> Any:
    slots = C.page_size if C.page_size else args.size.slots
    shape = args.grid.k_outer, args.size.kv_heads, slots
    return describe_runs(cache, stride, shape, C.page_run, S)


@gluon.jit
def live_keys(args: Args, seq: SeqInfo) -> Any:
    """The keys [low, high) that some query sees. Any other slot may hold NaN."""
    low, high = visible_keys(args, seq, 0, seq.q_len - 1)
    return low, gl.where(low < high, high, -(1 << 29))


@gluon.jit
def tile_start(piece: Piece, step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return piece.first_key + (piece.tiles - 1 - step) * C.block_n


@gluon.jit
def _locate_runs(args: Args, seq: SeqInfo, first: gl.tensor, C: gl.constexpr) -> Any:
    """Each run's outer index and slot. A run with no live key gets a slot that reads as zeros."""
    low, high = live_keys(args, seq)
    lanes = gl.arange(0, 32, vector_layout(1, 1))  # Each lane looks up one run.
    key = first + lanes * C.page_run
    is_live = (key < gl.minimum(high, first + C.block_n)) & (key + C.page_run > low)
    outer, slot = seq.number * (args.grid.k_outer > 1), seq.row_start + seq.k_start + key
    if C.page_size:
        outer = page_of(args, seq, slot, is_live, C)
        slot = (slot.to(gl.uint32) % C.page_size).to(gl.int32)
    slot, runs = gl.where(is_live, slot, -C.page_run), ()
    for run in gl.static_range(C.block_n // C.page_run):
        is_own = lanes == run
        runs += ((gl.sum(gl.where(is_own, outer, 0), 0), gl.sum(gl.where(is_own, slot, 0), 0)),)
    return runs


@gluon.jit
def copy_tile(
    sources: gl.tuple,
    runs: gl.tuple,
    head: gl.tensor,
    ring: Ring,
    count: gl.tensor,
    barrier: Shared,
) -> None:
    """Fills a slot's parts: with one source's block and tail, or with a block from each source."""
    WIDTH: gl.constexpr = sources[0].block_type.shape[3]
    RUN: gl.constexpr = sources[0].block_type.shape[2]
    BLOCK: gl.constexpr = ring.parts[0].shape[2]
    await_free(ring, count)
    expect_slot(ring, barrier)
    for part in gl.static_range(len(ring.parts)):
        tile, source = tile_at(ring, count, part), sources[part % len(sources)]
        boxes = reinterpret(
            tile,
            tile.dtype,
            [len(runs) * (tile.shape[1] // WIDTH), 1, 1, RUN, WIDTH],
            source.layout,
        )
        for run in gl.static_range(len(runs)):
            for strip in gl.static_range(tile.shape[1] // WIDTH):
                column = part // len(sources) * BLOCK + strip * WIDTH
                corner = [runs[run][0], head, runs[run][1], column]
                tma_load(source, corner, barrier, boxes.index(strip * len(runs) + run))


@gluon.jit
def _cuts_run(bound: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Whether a bound, counted from a tile's start, lies inside one of the tile's runs."""
    return (bound.to(gl.uint32) < C.block_n) & (bound.to(gl.uint32) % C.page_run != 0)


@gluon.jit
def _zero_dead_rows(tile: Shared, low: gl.tensor, high: gl.tensor, C: gl.constexpr) -> None:
    """TMA copies whole runs, and a NaN in one would survive its weight of 0."""
    boxes = as_boxes(tile, _ZEROED_ROWS)
    PER_STRIP: gl.constexpr = C.block_n // _ZEROED_ROWS
    layout: gl.constexpr = row_layout(boxes.shape[2], 128 // tile.dtype.primitive_bitwidth, 1)
    within = gl.arange(0, _ZEROED_ROWS, gl.SliceLayout(1, layout))[:, None]
    start = gl.maximum(low, 0) // C.page_run * C.page_run
    end = gl.minimum(gl.cdiv(high, C.page_run) * C.page_run, C.block_n)
    for first in range(start, end, _ZEROED_ROWS):
        if first < low or first + _ZEROED_ROWS > high:
            is_live = (first + within >= low) & (first + within < high)
            for strip in gl.static_range(boxes.shape[0] // PER_STRIP):
                box = boxes.index(strip * PER_STRIP + first // _ZEROED_ROWS)
                box.store(gl.where(is_live, box.load(layout), 0).to(tile.dtype))


@gluon.jit
def copy_live_tile(
    sources: gl.tuple,
    runs: gl.tuple,
    head: gl.tensor,
    ring: Ring,
    count: gl.tensor,
    low: gl.tensor,
    high: gl.tensor,
    spare_uses: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """`copy_tile`, with zeros in the rows outside [low, high). Returns the new `spare_uses`."""
    SPARE: gl.constexpr = ring.free.shape[0]
    is_cut = _cuts_run(low, C) | _cuts_run(high, C)
    barrier = ring.full.index(gl.where(is_cut, SPARE, slot_of(ring, count)))
    copy_tile(sources, runs, head, ring, count, barrier)
    if is_cut:
        mbarrier.wait(barrier, spare_uses & 1)
        for part in gl.static_range(len(sources)):  # A tail holds no values.
            _zero_dead_rows(tile_at(ring, count, part), low, high, C)
        fence_async_shared()
        mark_full(ring, count)
        spare_uses += 1
    return spare_uses


@gluon.jit
def live_places(args: Args, piece: Piece, keys: gl.tensor, C: gl.constexpr) -> Any:
    """Where `keys` lie, and which of them may be read."""
    seq = piece.seq
    low, high = live_keys(args, seq)
    is_live = (keys >= low) & (keys < high)
    outer, slot = seq.number, seq.row_start + seq.k_start + keys
    if C.page_size:
        outer, slot = page_of(args, seq, slot, is_live, C), slot % C.page_size
    return Place(outer, slot, piece.kv_head), is_live


@gluon.jit
def stream_keys(
    args: Args,
    board: Ring,
    sources: gl.tuple,
    ring: Ring,
    is_wanted: Shared,
    IS_K: gl.constexpr,
    NEEDS_ZEROS: gl.constexpr,
    C: gl.constexpr,
) -> None:
    pieces, count, spare_uses = 0, 0, 0
    piece = next_piece(board, pieces)
    while piece.tiles > 0:
        low, high = live_keys(args, piece.seq)
        for step in range(piece.tiles):
            if IS_K:  # The last tile asks for the next piece.
                mbarrier.arrive(is_wanted.index(0), pred=step == piece.tiles - 1)
            first, head = tile_start(piece, step, C), piece.kv_head
            runs = _locate_runs(args, piece.seq, first, C)
            if NEEDS_ZEROS:
                spare_uses = copy_live_tile(
                    sources, runs, head, ring, count, low - first, high - first, spare_uses, C
                )
            else:
                copy_tile(sources, runs, head, ring, count, ring.full.index(slot_of(ring, count)))
            count += 1
        pieces += 1
        piece = next_piece(board, pieces)


@gluon.jit
def fetch(
    args: Args, board: Ring, ring: Ring, is_wanted: Shared, IS_K: gl.constexpr, C: gl.constexpr
) -> None:
    S: gl.constexpr = C.k if IS_K else C.v
    cache, stride = (args.ptr.k, args.stride.k) if IS_K else (args.ptr.v, args.stride.v)
    source = describe_cache(args, cache, stride, S, C)
    stream_keys(args, board, (source,), ring, is_wanted, IS_K, C.v_in_k or not IS_K, C)
