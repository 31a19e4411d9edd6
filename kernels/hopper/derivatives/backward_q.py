"""dQ. A piece is a tile of rows, as in the forward pass, and loops over its keys.

dispatch (1 warp) -- pieces --> every other role
rows (1 warp)     -- Q, dO ---> consumers (2 warp groups) --> dQ, and each row's LSE and delta
fetch (2 warps)   -- K, V ----/
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...attention.addressing import (
    first_row_terms,
    lse_offsets,
    out_offsets,
    query_place,
    rows_from,
)
from ...attention.arguments import Args, DerivativeStrides, Sizes, Terms
from ...attention.softmax import lse_for_weights, weights_from_lse
from ...common.gluon import Shared, load_layout
from ...common.memory import head_starts
from ..arguments import HopperGrid
from ..dispatch import dispatch
from ..fetch import describe_cache, fetch, stream_keys, tile_start
from ..queries import copy_rows
from ..rings import (
    Ring,
    await_full,
    mark_free,
    new_barriers,
    new_board,
    new_pair_ring,
    new_ring,
    next_piece,
    tile_at,
)
from ..schedule import Piece
from ..tiles import as_operand, for_rows_of, masked, view_of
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
def _row_terms(args: Args, piece: Piece, first_row: gl.tensor, C: gl.constexpr) -> Any:
    """Each row's LSE, and delta = sum(dO * O) - dLSE. Both are saved for dK and dV."""
    ptr, seq = args.ptr, piece.seq
    layout: gl.constexpr = load_layout(C.v.block)
    within = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    element = gl.arange(0, C.v.block, gl.SliceLayout(0, layout))[None, :]
    rows, in_head = rows_from(seq, piece.kv_head, first_row, within, True, C), element < C.v.dim
    out = gl.load(ptr.out + out_offsets(args, seq, rows, C)[:, None] + element, in_head, 0.0)
    starts = head_starts(args.stride.d_out, query_place(seq, rows), C.q_vector)
    d_out = gl.load(ptr.d_out + starts + element, in_head, 0.0)
    lse = lse_for_weights(gl.load(ptr.lse + lse_offsets(args, seq, rows, C)), True)
    delta = gl.sum(out.to(gl.float32) * d_out.to(gl.float32), 1)
    if args.ptr.d_lse is not None:
        delta -= gl.load(ptr.d_lse + lse_offsets(args, seq, rows, C))
    pairs = first_row_terms(args, seq, piece.kv_head, C) + 2 * (first_row + within).to(gl.int64)
    gl.store(pairs, lse, rows.live)
    gl.store(pairs + 1, delta, rows.live)
    return lse, delta


@gluon.jit
def _consume(
    args: Args, board: Ring, q: Ring, k: Ring, v: Ring, GROUP: gl.constexpr, C: gl.constexpr
) -> None:
    pieces, count = 0, 0
    piece = next_piece(board, pieces)
    while tl.condition(piece.tiles > 0, disable_licm=True):  # Hoisted values would spill.
        own, first_row = 2 * pieces + GROUP, piece.q_tile * C.rows + GROUP * ROWS
        lse, delta = _row_terms(args, piece, first_row, C)
        view, d_q = view_of(args, piece, first_row, C), zeros(C.k.block)
        await_full(q, own)
        for step in range(piece.tiles):
            await_full(k, count)
            pending_products = start_product(tile_at(q, own, 0), tile_at(k, count, 0))
            await_full(v, count)
            pending_d_weights = start_product(tile_at(q, own, 1), tile_at(v, count, 0))

            products = warpgroup_mma_wait(1, [pending_products])
            row_lse = for_rows_of(products, lse)[:, None]
            weights = weights_from_lse(products, args.term.scale, row_lse)
            await_full(
                v, count
            )  # Already true. The branch keeps ptxas from hoisting the next wait.
            d_weights = warpgroup_mma_wait(0, [pending_d_weights])
            mark_free(v, count)
            if step == piece.tiles - 1:
                mark_free(q, own)

            d_scores = weights * (d_weights - for_rows_of(weights, delta)[:, None])
            d_scores = masked(args, piece, view, tile_start(piece, step, C), d_scores, 0.0, C)
            operand = as_operand(d_scores, d_q, C)
            pending_d_q = warpgroup_mma(operand, tile_at(k, count, 0), d_q, is_async=True)
            d_q, operand = warpgroup_mma_wait(0, [pending_d_q, operand])
            mark_free(k, count)
            count += 1
        place, d_q = query_place(piece.seq, view.rows), d_q * args.term.scale
        store_tile(args.ptr.d_q, args.stride.d_q, place, view.rows.live, d_q, C)
        pieces += 1
        piece = next_piece(board, pieces)


@gluon.jit
def _copy_rows(args: Args, board: Ring, ring: Ring, C: gl.constexpr) -> None:
    tensors = (args.ptr.q, args.stride.q), (args.ptr.d_out, args.stride.d_out)
    copy_rows(args, board, tensors, ring, C)


@gluon.jit
def _fetch_keys(args: Args, board: Ring, ring: Ring, is_wanted: Shared, C: gl.constexpr) -> None:
    """K is multiplied by dS here, so a NaN in a dead slot would survive the mask."""
    S: gl.constexpr = C.k
    source = describe_cache(args, args.ptr.k, args.stride.k, S, C)
    stream_keys(args, board, (source,), ring, is_wanted, True, True, C)


@gluon.jit
def hopper_backward_q(
    ptr: DerivativePointers,
    stride: DerivativeStrides,
    size: Sizes,
    term: Terms,
    grid: HopperGrid,
    C: gl.constexpr,
) -> None:
    args = Args(ptr, stride, size, term, grid)
    S: gl.constexpr = C.k
    q = new_pair_ring(C.q_stages, ROWS, 1, C)
    k = new_ring(C.k_stages, C.block_n, S, C.dtype, 2)
    v = new_ring(C.stages, C.block_n, S, C.dtype, 2)
    board, is_wanted = new_board(5), new_barriers(1, 1)
    gl.warp_specialize(
        [
            (_consume, (args, board, q, k, v, 0, C)),
            (_consume, (args, board, q, k, v, 1, C)),
            (dispatch, (args, board, is_wanted, C)),
            (_copy_rows, (args, board, q, C)),
            (_fetch_keys, (args, board, k, is_wanted, C)),
            (fetch, (args, board, v, is_wanted, False, C)),
        ],
        WORKER_WARPS,
        WORKER_REGISTERS,
    )
