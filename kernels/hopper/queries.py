"""The warp that gathers Q. Rows are (query, head) pairs in any ratio, so it cannot use TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from ..attention.addressing import query_offsets, rows_from
from ..attention.arguments import Args
from .arguments import WARPGROUP_ROWS
from .gluon import copy_async, row_layout
from .rings import Ring, as_boxes, await_free, mark_full, next_piece, tile_at
from .schedule import Piece

_ROWS, _BOX = gl.constexpr(WARPGROUP_ROWS), gl.constexpr(16)


@gluon.jit
def _start_copy(
    args: Args, piece: Piece, first: gl.tensor, ring: Ring, count: gl.tensor, C: gl.constexpr
) -> None:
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


@gluon.jit
def gather_queries(args: Args, board: Ring, ring: Ring, C: gl.constexpr) -> None:
    # With a slot to spare for each group, both copies can be in flight at once.
    TOGETHER: gl.constexpr = 2 if C.q_stages == 4 else 1
    pieces = 0
    piece = next_piece(board, pieces)
    while piece.tiles > 0:
        for group in range(0, C.row_groups, TOGETHER):
            count, first = pieces * C.row_groups + group, piece.q_tile * C.rows + group * _ROWS
            for i in gl.static_range(TOGETHER):
                _start_copy(args, piece, first + i * _ROWS, ring, count + i, C)
            for i in gl.static_range(TOGETHER):
                async_copy.wait_group(TOGETHER - 1 - i)
                fence_async_shared()
                mark_full(ring, count + i)
        pieces += 1
        piece = next_piece(board, pieces)
