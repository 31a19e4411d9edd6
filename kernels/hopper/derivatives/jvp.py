"""Attention and its tangent in one pass. `kernels/flash/jvp.py` gives the formula.

dispatch (1 warp) -- pieces ---------> every other role
rows (1 warp)     -- Q, dQ ----------> consumers (2 warp groups) --> results and their tangents
fetch (2 warps)   -- K, dK; V, dV ---/
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...attention.addressing import lse_offsets, query_place, rows_from, with_sinks
from ...attention.arguments import Args, DerivativeStrides, Sizes, Terms
from ...attention.softmax import State, base2_step, base_e_max, normalise
from ...common.gluon import Shared, quad_layout
from ..arguments import HopperGrid
from ..dispatch import dispatch
from ..fetch import describe_cache, stream_keys, tile_start
from ..queries import copy_rows
from ..results import store_piece
from ..rings import (
    Ring,
    await_full,
    mark_free,
    new_barriers,
    new_board,
    new_pair_ring,
    next_piece,
    tile_at,
)
from ..schedule import Piece
from ..tiles import as_operand, for_rows_of, masked, thread_sums, view_of
from .parts import (
    ROWS,
    WORKER_REGISTERS,
    WORKER_WARPS,
    DerivativePointers,
    start_product,
    store_tile,
    zeros,
)


@gluon.jit
def _store_tangents(
    args: Args,
    piece: Piece,
    first_row: gl.tensor,
    state: State,
    d_row_sum: gl.tensor,
    d_acc: gl.tensor,
    C: gl.constexpr,
) -> None:
    within = gl.arange(0, ROWS, state.row_max.type.layout)
    rows = rows_from(piece.seq, piece.kv_head, first_row, within, True, C)
    ones = gl.full([ROWS, 1], 1.0, gl.float32, d_acc.type.layout)
    inverse, _ = normalise(with_sinks(args, rows, State(state.row_max, state.row_sum, ones)))
    has_keys = (state.row_sum != 0.0)[:, None]  # A row without any may be padding that holds NaN.
    d_lse = gl.where(has_keys, d_row_sum[:, None] * inverse, 0.0)
    d_out = gl.where(has_keys, (d_acc - d_lse * state.acc) * inverse, 0.0)
    store_tile(args.ptr.d_out, args.stride.d_out, query_place(piece.seq, rows), rows.live, d_out, C)
    address = args.ptr.d_lse + lse_offsets(args, piece.seq, rows, C)
    gl.store(address[:, None], d_lse, rows.live[:, None])


@gluon.jit
def _consume(
    args: Args, board: Ring, q: Ring, k: Ring, v: Ring, GROUP: gl.constexpr, C: gl.constexpr
) -> None:
    pieces, count = 0, 0
    piece = next_piece(board, pieces)
    while tl.condition(piece.tiles > 0, disable_licm=True):  # Hoisted values would spill.
        own, first_row = 2 * pieces + GROUP, piece.q_tile * C.rows + GROUP * ROWS
        view, acc, d_acc = view_of(args, piece, first_row, C), zeros(C.v.block), zeros(C.v.block)
        row_max = gl.full([ROWS], float("-inf"), gl.float32, view.rows.query.type.layout)
        sums = gl.zeros([ROWS, 4], gl.float32, quad_layout())
        d_sums = sums
        await_full(q, own)
        for step in tl.range(piece.tiles, disable_licm=True):  # So would hoisted descriptors.
            await_full(k, count)
            queries, keys = tile_at(q, own, 0), tile_at(k, count, 0)
            pending_products = start_product(queries, keys)
            pending_d_products = warpgroup_mma(
                queries,
                tile_at(k, count, 1).permute((1, 0)),
                start_product(tile_at(q, own, 1), keys),
                is_async=True,
            )

            products = warpgroup_mma_wait(2, [pending_products])
            first = tile_start(piece, step, C)
            products = masked(args, piece, view, first, products, float("-inf"), C)
            row_max, weights, rescale = base2_step(row_max, products, args.term.scale)
            sums = sums * for_rows_of(sums, rescale)[:, None] + thread_sums(weights)
            acc *= for_rows_of(acc, rescale)[:, None]
            d_acc *= for_rows_of(acc, rescale)[:, None]
            p = as_operand(weights, acc, C)
            await_full(v, count)
            pending_acc = warpgroup_mma(p, tile_at(v, count, 0), acc, is_async=True)
            pending_d_acc = warpgroup_mma(p, tile_at(v, count, 1), d_acc, is_async=True)

            d_products = warpgroup_mma_wait(2, [pending_d_products])
            mark_free(k, count)
            if step == piece.tiles - 1:
                mark_free(q, own)
            a = as_operand(weights * (d_products * args.term.scale), acc, C)
            pending_d_acc = warpgroup_mma(a, tile_at(v, count, 0), pending_d_acc, is_async=True)
            # Sum A as it was rounded, so that A V and sum(A) O cancel where they should.
            rounded = gl.convert_layout(a, weights.type.layout, assert_trivial=True).to(gl.float32)
            d_sums = d_sums * for_rows_of(sums, rescale)[:, None] + thread_sums(rounded)
            acc, d_acc, p, a = warpgroup_mma_wait(0, [pending_acc, pending_d_acc, p, a])
            mark_free(v, count)
            count += 1

        row_max = for_rows_of(acc, base_e_max(row_max, args.term.scale))
        state = State(row_max, for_rows_of(acc, gl.sum(sums, 1)), acc)
        _store_tangents(
            args, piece, first_row, state, for_rows_of(acc, gl.sum(d_sums, 1)), d_acc, C
        )
        store_piece(args, piece, first_row, state, None, 0, C)
        pieces += 1
        piece = next_piece(board, pieces)


@gluon.jit
def _copy_rows(args: Args, board: Ring, ring: Ring, C: gl.constexpr) -> None:
    copy_rows(args, board, ((args.ptr.q, args.stride.q), (args.ptr.d_q, args.stride.d_q)), ring, C)


@gluon.jit
def _fetch(
    args: Args, board: Ring, ring: Ring, is_wanted: Shared, IS_K: gl.constexpr, C: gl.constexpr
) -> None:
    S: gl.constexpr = C.k
    ptr, stride = args.ptr, args.stride
    if IS_K:
        primal = describe_cache(args, ptr.k, stride.k, S, C)
        tangent = describe_cache(args, ptr.d_k, stride.d_k, S, C)
    else:
        primal = describe_cache(args, ptr.v, stride.v, S, C)
        tangent = describe_cache(args, ptr.d_v, stride.d_v, S, C)
    stream_keys(args, board, (primal, tangent), ring, is_wanted, IS_K, True, C)


@gluon.jit
def hopper_jvp(
    ptr: DerivativePointers,
    stride: DerivativeStrides,
    size: Sizes,
    term: Terms,
    grid: HopperGrid,
    C: gl.constexpr,
) -> None:
    args = Args(ptr, stride, size, term, grid)
    q = new_pair_ring(C.q_stages, ROWS, 1, C)
    k, v = new_pair_ring(C.k_stages, C.block_n, 2, C), new_pair_ring(C.stages, C.block_n, 2, C)
    board, is_wanted = new_board(5), new_barriers(1, 1)
    gl.warp_specialize(
        [
            (_consume, (args, board, q, k, v, 0, C)),
            (_consume, (args, board, q, k, v, 1, C)),
            (dispatch, (args, board, is_wanted, C)),
            (_copy_rows, (args, board, q, C)),
            (_fetch, (args, board, k, is_wanted, True, C)),
            (_fetch, (args, board, v, is_wanted, False, C)),
        ],
        WORKER_WARPS,
        WORKER_REGISTERS,
    )
