"""The warp that copies Q.

Rows are (query, head) pairs. TMA copies them if they form a box; if not, the warp gathers them.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, tma

from ..attention.addressing import outer_of, owners, query_place, rows_from
from ..attention.arguments import Args
from ..common.gluon import Shared, copy_async, reinterpret, row_layout, swizzled, tma_load
from ..common.memory import head_starts, offset
from .arguments import WARPGROUP_ROWS
from .rings import Ring, as_boxes, await_free, expect_slot, mark_full, next_piece, slot_of, tile_at
from .schedule import Piece

_ROWS, _BOX, STRIP = gl.constexpr(WARPGROUP_ROWS), gl.constexpr(16), gl.constexpr(64)


@gluon.jit
def describe_rows(
    args: Args, base: gl.tensor, strides: gl.tuple, DIM: gl.constexpr, C: gl.constexpr
) -> Any:
    """A TMA descriptor of Q or the output, whose box is one strip of a consumer's rows."""
    HEADS: gl.constexpr = min(C.group, _ROWS)
    outer = args.size.batch if args.ptr.cu_seqlens_q is None else 1
    return tma.make_tensor_descriptor(
        base,
        [outer, args.size.queries, args.size.kv_heads * C.group, DIM],
        [strides[0], strides[1], strides[2], 1],
        [1, _ROWS // HEADS, HEADS, STRIP],
        swizzled(STRIP, C.dtype, 4),
    )


@gluon.jit
def corner_of(
    args: Args, piece: Piece, first_row: gl.tensor, column: gl.tensor, C: gl.constexpr
) -> Any:
    row = rows_from(piece.seq, piece.kv_head, first_row, first_row * 0, False, C)
    outer = outer_of(args, piece.seq).to(gl.int32)
    return outer, piece.seq.q_start + row.query, row.head, column


@gluon.jit
def strips_of(tile: Shared, rows: tma.tensor_descriptor) -> Any:
    BOX: gl.constexpr = rows.block_type.shape
    COUNT: gl.constexpr = tile.shape[1] // STRIP
    return reinterpret(tile, tile.dtype, [COUNT, 1, BOX[1], BOX[2], STRIP], rows.layout)


@gluon.jit
def _copy_boxes(
    args: Args,
    sources: gl.tuple,
    piece: Piece,
    first: gl.tensor,
    ring: Ring,
    count: gl.tensor,
    C: gl.constexpr,
) -> None:
    """A box may run into the next sequence's queries. Those rows' results are never stored."""
    if first < piece.seq.q_len * C.group:
        barrier = ring.full.index(slot_of(ring, count))
        expect_slot(ring, barrier)
        for part in gl.static_range(len(ring.parts)):
            source = sources[part % len(sources)]
            strips = strips_of(tile_at(ring, count, part), source)
            for i in gl.static_range(ring.parts[part].shape[2] // STRIP):
                column = part // len(sources) * C.k.block + i * STRIP
                tma_load(source, corner_of(args, piece, first, column, C), barrier, strips.index(i))
    else:
        mark_full(ring, count)


@gluon.jit
def _gather_rows(
    args: Args,
    tensors: gl.tuple,
    piece: Piece,
    first: gl.tensor,
    ring: Ring,
    count: gl.tensor,
    C: gl.constexpr,
) -> None:
    layout: gl.constexpr = row_layout(STRIP, 8, 1)
    within = gl.arange(0, _BOX, gl.SliceLayout(1, layout))
    element = gl.arange(0, STRIP, gl.SliceLayout(0, layout))[None, :]
    for box in range(gl.cdiv(gl.minimum(piece.seq.q_len * C.group - first, _ROWS), _BOX)):
        rows = rows_from(piece.seq, piece.kv_head, first + box * _BOX, within, True, C)
        owner, own_rows = owners(args, piece.seq, rows)
        for part in gl.static_range(len(ring.parts)):
            base, stride = tensors[part % len(tensors)]
            address = base + head_starts(stride, query_place(owner, own_rows), C.q_vector) + element
            boxes = as_boxes(tile_at(ring, count, part), _BOX)
            for strip in gl.static_range(boxes.shape[0] // (_ROWS // _BOX)):
                column = part // len(tensors) * C.k.block + strip * STRIP
                target = boxes.index(strip * (_ROWS // _BOX) + box)
                copy_async(target, address + column, column + element < C.k.dim)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    mark_full(ring, count)


@gluon.jit
def copy_rows(args: Args, board: Ring, tensors: gl.tuple, ring: Ring, C: gl.constexpr) -> None:
    """`tensors` are pairs of a pointer and strides, for tensors of Q's shape."""
    sources = ()
    for i in gl.static_range(len(tensors) if C.rows_are_boxes else 0):
        stride, VECTOR = tensors[i][1], C.q_vector
        strides = offset(VECTOR, stride[0]), offset(VECTOR, stride[1]), offset(VECTOR, stride[2])
        sources += (describe_rows(args, tensors[i][0], strides, C.k.dim, C),)
    pieces = 0
    piece = next_piece(board, pieces)
    while piece.tiles > 0:
        for group in range(C.row_groups):
            count, first = pieces * C.row_groups + group, piece.q_tile * C.rows + group * _ROWS
            await_free(ring, count)
            if C.rows_are_boxes:
                _copy_boxes(args, sources, piece, first, ring, count, C)
            else:
                _gather_rows(args, tensors, piece, first, ring, count, C)
        pieces += 1
        piece = next_piece(board, pieces)


@gluon.jit
def copy_queries(args: Args, board: Ring, ring: Ring, C: gl.constexpr) -> None:
    copy_rows(args, board, ((args.ptr.q, args.stride.q),), ring, C)
