"""The dispatching warp: it draws pieces from the queues and announces each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..attention.addressing import SeqInfo
from ..attention.arguments import Args
from ..common.gluon import Shared, vector_layout
from ..common.sync import await_grid, release_grid
from .rings import Ring, announce
from .schedule import (
    NARROW_PROGRAMS,
    Piece,
    describe_key_piece,
    describe_piece,
    find_sequence,
    total_of,
)


@gluon.jit
def dispatch(args: Args, board: Ring, is_wanted: Shared, C: gl.constexpr) -> None:
    await_grid()  # Every other role waits for an announcement before it reads memory.
    release_grid()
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
            if C.owns_keys:
                announce(board, count, describe_key_piece(args, b, number, C))
            else:
                announce(board, count, describe_piece(args, b, number, C))
            # Drawing the next piece any earlier would take it from a program that is idle.
            mbarrier.wait(is_wanted.index(0), count & 1)
            count += 1
    none = count * 0
    no_sequence = SeqInfo(none, none, none, none, none, none, none, none)
    announce(board, count, Piece(no_sequence, none, none, none, none, none, none))
