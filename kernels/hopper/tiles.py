"""What a consumer does to a tile in its registers: masks, row sums and conversions."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..attention.addressing import rows_from
from ..attention.arguments import Args
from ..attention.scores import tile_queries, visible_keys
from ..common.gluon import accumulator_layout, quad_layout
from .arguments import WARPGROUP_ROWS
from .schedule import Piece

_ROWS = gl.constexpr(WARPGROUP_ROWS)


class View(NamedTuple):
    """A consumer's rows, and what they see of a piece's keys."""

    rows: Any
    inner_start: Any
    inner_end: Any
    """Every row sees the keys from `inner_start` to `inner_end`, so those need no mask."""


@gluon.jit
def view_of(args: Args, piece: Piece, first_row: gl.tensor, C: gl.constexpr) -> View:
    first_query, last_query = tile_queries(piece.seq, piece.q_tile, C)
    start, end = visible_keys(args, piece.seq, last_query, first_query)
    within = gl.arange(0, _ROWS, gl.SliceLayout(1, accumulator_layout(C.block_n)))
    rows = rows_from(piece.seq, piece.kv_head, first_row, within, True, C)
    return View(rows, start, gl.minimum(end, piece.end_key))


@gluon.jit
def columns_of(tile: gl.tensor, first: gl.tensor) -> Any:
    """Numbers a tile's columns from `first`, as a sum: each thread's first column, and constants.

    Bits 1 and 2 of a column come from the lane. A comparison with the other bits takes no register.
    """
    within = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    return (first + (within & 6))[None, :], (within & ~6)[None, :]


@gluon.jit
def masked(
    args: Args,
    piece: Piece,
    view: View,
    first: gl.tensor,
    tile: gl.tensor,
    FILL: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """`tile`, whose keys start at `first`, with `FILL` wherever a row does not see a key."""
    if first < view.inner_start or first + C.block_n > view.inner_end:
        own_first, column = columns_of(tile, first)
        start, end = visible_keys(args, piece.seq, view.rows.query, view.rows.query)
        is_seen = column < gl.minimum(end, piece.end_key)[:, None] - own_first
        if C.hides_early_keys:
            is_seen &= column >= start[:, None] - own_first
        tile = gl.where(is_seen, tile, FILL)
    return tile


@gluon.jit
def as_operand(weights: gl.tensor, acc: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Rounds the weights in pairs. Singly, each pair would be packed again in every iteration."""
    BF16: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
    PTX: gl.constexpr = BF16 if C.v_dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    p = gl.inline_asm_elementwise(PTX, "=r,r,r", [weights], C.v_dtype, is_pure=True, pack=2)
    return gl.convert_layout(p, gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def for_rows_of(tile: gl.tensor, x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)


@gluon.jit
def thread_sums(weights: gl.tensor) -> gl.tensor:
    """Each thread's part of the row sums. The shuffles that join them wait for the piece's end."""
    by_thread = weights.reshape([_ROWS, weights.shape[1] // 8, 4, 2])
    return gl.convert_layout(gl.sum(gl.sum(by_thread, 3), 1), quad_layout(), assert_trivial=True)
