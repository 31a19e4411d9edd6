"""The two consumer warp groups, which multiply on the tensor cores and run the softmax."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..attention.arguments import Args
from ..attention.scores import score_tile
from ..attention.softmax import State, base2_step, base_e_max
from ..common.gluon import accumulator_layout
from ..common.memory import offset
from .arguments import WARPGROUP_ROWS
from .fetch import tile_start
from .results import open_outlet, store_piece
from .rings import Ring, await_free, await_full, mark_free, mark_full, next_piece, slot_of, tile_at
from .schedule import Piece
from .tiles import View, as_operand, for_rows_of, masked, thread_sums, view_of

_ROWS = gl.constexpr(WARPGROUP_ROWS)


class Operands(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    """For MLA, whose V lies within K, this ring passes softmax weights between the consumers."""
    out: Any
    """A buffer for each consumer, through which TMA stores its results; or None."""
    scales: Any
    """For each slot of `k`, its keys' own scales. For MLA, the row statistics of the weights."""
    turns: Any
    """A barrier for each consumer, which says that the other has issued its products; or None."""


class Scoring(NamedTuple):
    """What turns a piece's products into scores."""

    view: View
    head_scale: Any


@gluon.jit
def _multiply_keys(x: Operands, q_count: gl.tensor, count: gl.tensor, C: gl.constexpr) -> Any:
    products = gl.full([_ROWS, C.block_n], 0.0, gl.float32, accumulator_layout(C.block_n))
    for part in gl.static_range(len(x.k.parts)):
        q, k = tile_at(x.q, q_count, part), tile_at(x.k, count, part).permute((1, 0))
        products = warpgroup_mma(q, k, products, use_acc=part > 0, is_async=True)
    return products


@gluon.jit
def _softmax(
    args: Args,
    piece: Piece,
    scoring: Scoring,
    x: Operands,
    step: gl.tensor,
    count: gl.tensor,
    products: gl.tensor,
    old_max: gl.tensor,
    C: gl.constexpr,
) -> Any:
    """`base2_step` on a finished product. It frees K's slot, unless V lies there too."""
    columns: gl.constexpr = gl.SliceLayout(0, accumulator_layout(C.block_n))
    if C.k.per_token:
        products *= x.scales.index(slot_of(x.k, count)).load(columns)[None, :]
    elif C.k.per_head:
        products *= scoring.head_scale
    if not C.v_in_k:
        mark_free(x.k, count)

    view, first = scoring.view, tile_start(piece, step, C)
    if not C.defers_scale:
        products *= args.term.scale
        keys = first + gl.arange(0, C.block_n, columns)
        products = score_tile(args, piece.seq, view.rows, keys, piece.end_key, products, False)
    products = masked(args, piece, view, first, products, float("-inf"), C)
    return base2_step(old_max, products, args.term.scale if C.defers_scale else 1.0)


@gluon.jit
def _overlapped_loop(
    args: Args,
    piece: Piece,
    scoring: Scoring,
    x: Operands,
    q_count: gl.tensor,
    count: gl.tensor,
    turn: gl.tensor,
    takes_turns: gl.tensor,
    state: State,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> State:
    """Issues Q @ K for a tile together with P @ V for the one before, and runs the softmax while
    the second multiplies. The consumers take turns to issue, so one's softmax hides the other's.
    """
    await_full(x.k, count)
    products = warpgroup_mma_wait(0, [_multiply_keys(x, q_count, count, C)])
    row_max, weights, _ = _softmax(args, piece, scoring, x, 0, count, products, state.row_max, C)
    sums, p, acc = thread_sums(weights), as_operand(weights, state.acc, C), state.acc

    for step in range(1, piece.tiles):
        last = count + step - 1
        await_full(x.k, last + 1)
        mbarrier.wait(x.turns.index(GROUP), ((turn + (step - 1) * takes_turns) & 1) ^ (1 - GROUP))
        pending_products = _multiply_keys(x, q_count, last + 1, C)
        await_full(x.v, last)
        pending_acc = warpgroup_mma(p, tile_at(x.v, last, 0), acc, is_async=True)
        mbarrier.arrive(x.turns.index(1 - GROUP), pred=takes_turns)

        products = warpgroup_mma_wait(1, [pending_products])
        row_max, weights, rescale = _softmax(
            args, piece, scoring, x, step, last + 1, products, row_max, C
        )
        sums = sums * for_rows_of(sums, rescale)[:, None] + thread_sums(weights)
        await_full(x.v, last)  # Already true. The branch keeps ptxas from hoisting the next wait.
        acc, p = warpgroup_mma_wait(0, [pending_acc, p])
        mark_free(x.v, last)
        p = as_operand(weights, acc, C)
        acc *= for_rows_of(acc, rescale)[:, None]

    mark_free(x.q, q_count)
    last = count + piece.tiles - 1
    await_full(x.v, last)
    acc, p = warpgroup_mma_wait(0, [warpgroup_mma(p, tile_at(x.v, last, 0), acc, is_async=True), p])
    mark_free(x.v, last)
    return State(row_max, gl.convert_layout(gl.sum(sums, 1), row_max.type.layout), acc)


@gluon.jit
def _leading_loop(
    args: Args,
    piece: Piece,
    scoring: Scoring,
    x: Operands,
    q_count: gl.tensor,
    count: gl.tensor,
    state: State,
    C: gl.constexpr,
) -> State:
    """MLA's first consumer. It forms the weights for both, and takes the first half of V."""
    row_max, row_sum, acc = state.row_max, state.row_sum, state.acc
    for step in tl.range(piece.tiles, disable_licm=True):  # Hoisted descriptors would spill.
        await_full(x.k, count + step)
        products = warpgroup_mma_wait(0, [_multiply_keys(x, q_count, count + step, C)])
        row_max, weights, rescale = _softmax(
            args, piece, scoring, x, step, count + step, products, row_max, C
        )
        row_sum, p = row_sum * rescale + gl.sum(weights, 1), as_operand(weights, acc, C)

        await_free(x.v, count + step)
        tile_at(x.v, count + step, 0).store(p)
        x.scales.index(0).store(rescale)
        x.scales.index(1).store(row_max)
        x.scales.index(2).store(row_sum)
        fence_async_shared()
        mark_full(x.v, count + step)

        v = tile_at(x.k, count + step, 0).slice(0, acc.shape[1], 1)
        pending_acc = warpgroup_mma(p, v, acc * for_rows_of(acc, rescale)[:, None], is_async=True)
        acc, p = warpgroup_mma_wait(0, [pending_acc, p])
        mark_free(x.k, count + step)
    mark_free(x.q, q_count)
    return State(row_max, row_sum, acc)


@gluon.jit
def _following_loop(piece: Piece, x: Operands, count: gl.tensor, state: State) -> State:
    """MLA's second consumer. It multiplies the first one's weights by the second half of V."""
    row_max, row_sum, acc = state.row_max, state.row_sum, state.acc
    for step in range(piece.tiles):
        await_full(x.k, count + step)
        await_full(x.v, count + step)
        acc *= x.scales.index(0).load(gl.SliceLayout(1, acc.type.layout))[:, None]
        row_max = x.scales.index(1).load(row_max.type.layout)
        row_sum = x.scales.index(2).load(row_sum.type.layout)
        v = tile_at(x.k, count + step, 0).slice(acc.shape[1], acc.shape[1], 1)
        acc = warpgroup_mma_wait(
            0, [warpgroup_mma(tile_at(x.v, count + step, 0), v, acc, is_async=True)]
        )
        mark_free(x.k, count + step)
        mark_free(x.v, count + step)
    return State(row_max, row_sum, acc)


@gluon.jit
def _head_scale(scales: gl.tensor, stride: gl.tuple, piece: Piece, EXISTS: gl.constexpr) -> Any:
    return gl.load(scales + offset(piece.kv_head, stride[2])) if EXISTS else 1.0


@gluon.jit
def attend(args: Args, board: Ring, x: Operands, GROUP: gl.constexpr, C: gl.constexpr) -> None:
    ROW_GROUP: gl.constexpr = GROUP % C.row_groups
    WIDTH: gl.constexpr = C.v.block * C.row_groups // 2
    # With a converter there are more threads, and too few registers for the widest instruction.
    STEP: gl.constexpr = WIDTH if C.k.is_plain or WIDTH < 128 else 128
    by_row: gl.constexpr = gl.SliceLayout(1, accumulator_layout(C.block_n))
    outlet = open_outlet(args, x.out.index(GROUP), C) if C.out_width else None
    pieces, count, turn = 0, 0, 0
    piece = next_piece(board, pieces)
    while tl.condition(piece.tiles > 0, disable_licm=True):  # Hoisted values would spill.
        seq, q_count = piece.seq, pieces * C.row_groups + ROW_GROUP
        first_row = piece.q_tile * C.rows + ROW_GROUP * _ROWS
        has_two_groups = seq.q_len * C.group > piece.q_tile * C.rows + _ROWS
        if GROUP == ROW_GROUP:
            await_full(x.q, q_count)
        if ROW_GROUP == 0 or has_two_groups:
            k_scale = _head_scale(args.ptr.k_scales, args.stride.k_scales, piece, C.k.per_head)
            scoring = Scoring(view_of(args, piece, first_row, C), k_scale)

            zero = gl.zeros([_ROWS], gl.float32, by_row)
            acc = gl.zeros([_ROWS, WIDTH], gl.float32, accumulator_layout(STEP))
            state = State(zero - float("inf"), zero, acc)
            if C.v_in_k and GROUP == 0:
                state = _leading_loop(args, piece, scoring, x, q_count, count, state, C)
            elif C.v_in_k:
                state = _following_loop(piece, x, count, state)
            else:
                state = _overlapped_loop(
                    args, piece, scoring, x, q_count, count, turn, has_two_groups, state, GROUP, C
                )

            row_max = base_e_max(state.row_max, args.term.scale if C.defers_scale else 1.0)
            acc = state.acc * _head_scale(
                args.ptr.v_scales, args.stride.v_scales, piece, C.v.per_head
            )
            state = State(for_rows_of(acc, row_max), for_rows_of(acc, state.row_sum), acc)
            store_piece(args, piece, first_row, state, outlet, (GROUP - ROW_GROUP) * WIDTH, C)
        else:
            # With no rows, this group only keeps the rings turning.
            mark_free(x.q, q_count)
            for step in range(piece.tiles):
                await_full(x.k, count + step)
                mark_free(x.k, count + step)
                await_full(x.v, count + step)
                mark_free(x.v, count + step)
        pieces, count = pieces + 1, count + piece.tiles
        turn += (piece.tiles - 1) * has_two_groups
        piece = next_piece(board, pieces)
    if C.out_width:
        tma.store_wait(0)
