"""Ring buffers in shared memory, through which one role hands tiles or pieces to others.

Use number `count` of a ring is in slot `count % stages`. Its producer waits for `free`, fills the
slot and signals `full`; each consumer waits for `full`, reads the slot and signals `free`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..attention.addressing import SeqInfo
from ..common.gluon import Shared, reinterpret, strip_width, swizzled, vector_layout
from .schedule import Piece

_SEQ_FIELDS = gl.constexpr(len(SeqInfo._fields))
_FIELDS = gl.constexpr(len(SeqInfo._fields) + len(Piece._fields) - 1)
_BOARD_STAGES = gl.constexpr(2)


class Ring(NamedTuple):
    parts: Any
    """The buffers: for tiles, one for a head's block and perhaps one for its tail."""
    full: Any
    """One barrier for each slot, and a spare for a copy that needs work before it is handed on."""
    free: Any


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def new_ring(
    STAGES: gl.constexpr,
    ROWS: gl.constexpr,
    S: gl.constexpr,
    DTYPE: gl.constexpr,
    READERS: gl.constexpr,
) -> Ring:
    parts = (gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, S.block], swizzled(S.block, DTYPE)),)
    if S.tail:
        parts += (
            gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, S.tail], swizzled(S.tail, DTYPE)),
        )
    return Ring(parts, new_barriers(STAGES + 1, 1), new_barriers(STAGES, READERS))


@gluon.jit
def new_pair_ring(
    STAGES: gl.constexpr, ROWS: gl.constexpr, READERS: gl.constexpr, C: gl.constexpr
) -> Ring:
    """A ring whose slots hold a tile of each of two tensors."""
    S: gl.constexpr = C.k
    ring = new_ring(STAGES, ROWS, S, C.dtype, READERS)
    second = gl.allocate_shared_memory(C.dtype, ring.parts[0].shape, ring.parts[0].layout)
    return Ring((ring.parts[0], second), ring.full, ring.free)


@gluon.jit
def expect_slot(ring: Ring, barrier: Shared) -> None:
    """Makes `barrier` wait for TMA to fill a slot."""
    first = ring.parts[0]
    WIDTH: gl.constexpr = first.shape[2] + (ring.parts[1].shape[2] if len(ring.parts) > 1 else 0)
    mbarrier.expect(barrier, first.shape[1] * WIDTH * first.dtype.primitive_bitwidth // 8)


@gluon.jit
def slot_of(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % ring.free.shape[0]).to(gl.int32)


@gluon.jit
def _phase(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // ring.free.shape[0]).to(gl.int32) & 1


@gluon.jit
def await_free(ring: Ring, count: gl.tensor) -> None:
    mbarrier.wait(ring.free.index(slot_of(ring, count)), _phase(ring, count) ^ 1)


@gluon.jit
def await_full(ring: Ring, count: gl.tensor) -> None:
    mbarrier.wait(ring.full.index(slot_of(ring, count)), _phase(ring, count))


@gluon.jit
def mark_full(ring: Ring, count: gl.tensor) -> None:
    mbarrier.arrive(ring.full.index(slot_of(ring, count)))


@gluon.jit
def mark_free(ring: Ring, count: gl.tensor) -> None:
    mbarrier.arrive(ring.free.index(slot_of(ring, count)))


@gluon.jit
def tile_at(ring: Ring, count: gl.tensor, PART: gl.constexpr) -> Any:
    return ring.parts[PART].index(slot_of(ring, count))


@gluon.jit
def as_boxes(tile: Shared, ROWS: gl.constexpr) -> Any:
    """A tile as boxes of `ROWS` rows of one strip, in the order of memory: strip by strip."""
    WIDTH: gl.constexpr = strip_width(tile.shape[1], tile.dtype)
    COUNT: gl.constexpr = tile.shape[0] // ROWS * (tile.shape[1] // WIDTH)
    return reinterpret(tile, tile.dtype, [COUNT, ROWS, WIDTH], swizzled(WIDTH, tile.dtype))


@gluon.jit
def new_board(READERS: gl.constexpr) -> Ring:
    """The ring through which pieces are announced."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    fields = gl.allocate_shared_memory(gl.int32, [_BOARD_STAGES * _FIELDS, 1], layout)
    return Ring((fields,), new_barriers(_BOARD_STAGES, 1), new_barriers(_BOARD_STAGES, READERS))


@gluon.jit
def announce(board: Ring, count: gl.tensor, piece: Piece) -> None:
    await_free(board, count)
    first = slot_of(board, count) * _FIELDS
    for i in gl.static_range(_FIELDS):
        value = piece.seq[i] if i < _SEQ_FIELDS else piece[i - _SEQ_FIELDS + 1]
        board.parts[0].index(first + i).store(gl.full([1], value, gl.int32, vector_layout(1, 1)))
    mark_full(board, count)


@gluon.jit
def next_piece(board: Ring, count: gl.tensor) -> Piece:
    """A piece with no tiles says that the queues are empty."""
    await_full(board, count)
    first, x = slot_of(board, count) * _FIELDS, ()
    for i in gl.static_range(_FIELDS):
        x += (gl.sum(board.parts[0].index(first + i).load(vector_layout(1, gl.num_warps())), 0),)
    mark_free(board, count)
    seq = SeqInfo(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7])
    return Piece(seq, x[8], x[9], x[10], x[11], x[12], x[13])
