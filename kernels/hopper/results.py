"""Writes what a consumer found for a piece: final results, or a partial one to be merged."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ..attention.addressing import lse_offsets, out_offsets, owners, rows_from, with_sinks
from ..attention.arguments import Args
from ..attention.softmax import State, normalise
from ..common.gluon import Shared, tma_store
from ..common.memory import offset
from .queries import STRIP, corner_of, describe_rows, strips_of
from .schedule import Piece


class Outlet(NamedTuple):
    """A consumer's way to store by TMA, which leaves it free to start its next piece."""

    target: Any
    buffer: Any


@gluon.jit
def open_outlet(args: Args, buffer: Shared, C: gl.constexpr) -> Outlet:
    token = offset(args.size.kv_heads, C.group * C.v.dim)
    strides = token * args.size.queries, token, offset(1, C.v.dim)
    return Outlet(describe_rows(args, args.ptr.out, strides, C.v.dim, C), buffer)


@gluon.jit
def _store_boxes(
    args: Args,
    piece: Piece,
    first_row: gl.tensor,
    out: gl.tensor,
    outlet: Outlet,
    COLUMN: gl.constexpr,
    C: gl.constexpr,
) -> None:
    if out.shape[1] > C.out_width:  # A narrow buffer takes half of the columns at a time.
        left, right = gl.split(out.reshape([out.shape[0], 2, out.shape[1] // 2]).permute(0, 2, 1))
        _store_boxes(args, piece, first_row, left, outlet, COLUMN, C)
        _store_boxes(args, piece, first_row, right, outlet, COLUMN + left.shape[1], C)
    else:
        tma.store_wait(0)
        outlet.buffer.store(out)
        fence_async_shared()
        strips = strips_of(outlet.buffer, outlet.target)
        for i in gl.static_range(C.out_width // STRIP):
            corner = corner_of(args, piece, first_row, COLUMN + i * STRIP, C)
            tma_store(outlet.target, corner, strips.index(i))


@gluon.constexpr_function
def _store_layout(width: int) -> Any:
    """The accumulator's rows, with 4 adjacent columns in each thread, which takes one shuffle."""
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    registers = [*columns[:2], [8, 0], *columns[4:]]
    lanes = [columns[3], columns[2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def store_rows(
    base: gl.tensor,
    starts: gl.tensor,
    live: gl.tensor,
    out: gl.tensor,
    COLUMN: gl.constexpr,
    C: gl.constexpr,
) -> None:
    if out.dtype.primitive_bitwidth == 16:  # Each quad would otherwise write half a sector.
        out = gl.convert_layout(out, _store_layout(out.shape[1]))
    by_row: gl.constexpr = gl.SliceLayout(1, out.type.layout)
    starts = gl.convert_layout(starts, by_row, assert_trivial=True)
    live = gl.convert_layout(live, by_row, assert_trivial=True)
    element = COLUMN + gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))[None, :]
    gl.store(base + starts[:, None] + element, out, live[:, None] & (element < C.v.dim))


@gluon.jit
def _store_final(
    args: Args,
    piece: Piece,
    first_row: gl.tensor,
    state: State,
    outlet: Outlet,
    COLUMN: gl.constexpr,
    C: gl.constexpr,
) -> None:
    within = gl.arange(0, state.acc.shape[0], state.row_max.type.layout)
    rows = rows_from(piece.seq, piece.kv_head, first_row, within, True, C)
    out, lse = normalise(with_sinks(args, rows, state))
    owner, own_rows = owners(args, piece.seq, rows)
    out = out.to(args.ptr.out.dtype.element_ty)
    if outlet is not None and first_row + out.shape[0] <= piece.seq.q_len * C.group:
        _store_boxes(args, piece, first_row, out, outlet, COLUMN, C)
    else:
        starts = out_offsets(args, owner, own_rows, C)
        store_rows(args.ptr.out, starts, own_rows.live, out, COLUMN, C)
    if args.ptr.lse is not None and COLUMN == 0:
        gl.store(args.ptr.lse + lse_offsets(args, owner, own_rows, C), lse, own_rows.live)


@gluon.jit
def _store_partial(
    args: Args,
    piece: Piece,
    first_row: gl.tensor,
    state: State,
    COLUMN: gl.constexpr,
    C: gl.constexpr,
) -> None:
    row = first_row + gl.arange(0, state.acc.shape[0], state.row_max.type.layout)
    live = row < piece.seq.q_len * C.group
    partial = args.ptr.partials + offset(piece.partial + row, C.partial_size)
    element = COLUMN + gl.arange(0, state.acc.shape[1], gl.SliceLayout(0, state.acc.type.layout))
    gl.store(partial[:, None] + element[None, :], state.acc, live[:, None])
    if COLUMN == 0:
        gl.store(partial + C.v.block, state.row_max, live)
        gl.store(partial + C.v.block + 1, state.row_sum, live)


@gluon.jit
def store_piece(
    args: Args,
    piece: Piece,
    first_row: gl.tensor,
    state: State,
    outlet: Outlet,
    COLUMN: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """`state` holds the rows from `first_row`, and V's columns from `COLUMN`."""
    if args.ptr.partials is not None and piece.partial >= 0:
        _store_partial(args, piece, first_row, state, COLUMN, C)
    else:
        _store_final(args, piece, first_row, state, outlet, COLUMN, C)
