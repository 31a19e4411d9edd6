"""The dispatching warp: it draws pieces from the queues, announces each, and loads its queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
)

from ..attention.addressing import SeqInfo, query_offsets, rows_from
from ..attention.arguments import Args
from ..common.sync import await_grid
from .arguments import WARPGROUP_ROWS
from .gluon import Shared, copy_async, row_layout, vector_layout
from .rings import Ring, announce, as_boxes, await_free, mark_full, tile_at
from .schedule import NARROW_PROGRAMS, Piece, describe_piece, find_sequence, total_of

_ROWS, _BOX = gl.constexpr(WARPGROUP_ROWS), gl.constexpr(16)


@gluon.jit
def _load_queries(
    args: Args, piece: Piece, first: gl.tensor, ring: Ring, count: gl.tensor, C: gl.constexpr
) -> None:
    """Rows are (query, head) pairs in any ratio, so they are gathered by cp.async and not TMA."""
    layout: gl.constexpr = row_layout(64, 8, 1)
    within = gl.arange(0, _BOX, gl.SliceLayout(1, layout))
    element = gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    await_free(ring, count)
    for box in range(gl.cdiv(gl.minimum(piece.seq.q_len * C.group - first, _ROWS), _BOX)):
        rows = rows_from(piece.seq, piece.kv_head, first + box * _BOX, within, True, C)
        address = args.ptr.q + query_offsets(args, piece.seq, rows, C) + element
        for part in gl.static_range(len(ring.parts)):
            boxes = as_boxes(tile_at(ring, count, part), _BOX)
            for strip in gl.static_range(boxes.shape[0] // (_ROWS // _BOX)):
                column = part * C.k.block + strip * 64
                target = boxes.index(strip * (_ROWS // _BOX) + box)
                copy_async(target, address + column, column + element < C.k.dim)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    mark_full(ring, count)


@gluon.jit
def dispatch(args: Args, board: Ring, q_ring: Ring, is_wanted: Shared, C: gl.constexpr) -> None:
    await_grid()  # Every other role waits for an announcement before it reads memory.
    lanes = gl.arange(0, 64, vector_layout(2, 1))
    queue = (gl.program_id(0) < gl.load(args.ptr.schedule + NARROW_PROGRAMS)).to(gl.int32)
    b, count, queues_left = 0, 0, 2
    while queues_left > 0:
        total = total_of(args, queue)
        ticket = gl.atomic_add(args.ptr.schedule + queue, 1, sem="relaxed")
        if ticket >= total:
            b, queue, queues_left = 0, queue ^ 1, queues_left - 1
        else:
            b, number = find_sequence(args, queue, ticket, b, lanes)
            piece = describe_piece(args, b, number, C)
            announce(board, count, piece)
            for group in range(C.row_groups):
                first = piece.q_tile * C.rows + group * _ROWS
                _load_queries(args, piece, first, q_ring, count * C.row_groups + group, C)
            # Drawing the next piece any earlier would take it from a program that is idle.
            mbarrier.wait(is_wanted.index(0), count & 1)
            count += 1
    none = count * 0
    no_sequence = SeqInfo(none, none, none, none, none, none, none, none)
    announce(board, count, Piece(no_sequence, none, none, none, none, none, none))
