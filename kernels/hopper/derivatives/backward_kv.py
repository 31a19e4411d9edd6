"""dK and dV. A piece is a tile of keys, and loops over the queries of each of its query heads.

dispatch (1 warp) -- pieces -----> every other role
keys (1 warp)     -- K, V -------> consumers (2 warp groups) --> dK, dV
rows (1 warp)     -- Q, dO ------/
terms (1 warp)    -- LSE, delta -/

Score tiles are [keys, queries], so P.T and dS.T feed the next products from registers. The last
queries come first: under a causal mask, all of a head's pieces then read the same ones at once.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...attention.addressing import first_row_terms, outer_of
from ...attention.arguments import Args, DerivativeStrides, Sizes, Terms
from ...attention.scores import queries_that_see
from ...attention.softmax import weights_from_lse
from ...common.gluon import Shared, accumulator_layout, vector_layout
from ...common.memory import Place
from ..arguments import HopperGrid
from ..dispatch import dispatch
from ..fetch import copy_live_tile, copy_tile, describe_runs
from ..rings import (
    Ring,
    await_free,
    await_full,
    mark_free,
    mark_full,
    new_barriers,
    new_board,
    new_pair_ring,
    next_piece,
    slot_of,
    tile_at,
)
from ..schedule import Piece
from ..tiles import as_operand, columns_of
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
def _step_at(piece: Piece, step: gl.tensor, C: gl.constexpr) -> Any:
    """A step's first query, and its query head among those of the piece's KV head."""
    step = step.to(gl.uint32)
    return (piece.q_tile - (step // C.group).to(gl.int32)) * C.block_n, (step % C.group).to(
        gl.int32
    )


@gluon.jit
def _copy_keys(args: Args, board: Ring, ring: Ring, C: gl.constexpr) -> None:
    """A box may run past the live keys. Those keys' results are never stored."""
    S: gl.constexpr = C.k
    ptr, stride = args.ptr, args.stride
    shape = args.grid.k_outer, args.size.kv_heads, args.size.slots
    k = describe_runs(ptr.k, stride.k, shape, ROWS, S)
    v = describe_runs(ptr.v, stride.v, shape, ROWS, S)
    pieces = 0
    piece = next_piece(board, pieces)
    while piece.tiles > 0:
        seq = piece.seq
        outer, slot = seq.number * (args.grid.k_outer > 1), seq.row_start + seq.k_start
        for group in range(2):
            count, run = 2 * pieces + group, (outer, slot + piece.first_key + group * ROWS)
            barrier = ring.full.index(slot_of(ring, count))
            copy_tile((k, v), (run,), piece.kv_head, ring, count, barrier)
        pieces += 1
        piece = next_piece(board, pieces)


@gluon.jit
def _fetch_rows(args: Args, board: Ring, ring: Ring, is_wanted: Shared, C: gl.constexpr) -> None:
    S: gl.constexpr = C.k
    ptr, stride, size = args.ptr, args.stride, args.size
    shape = (
        size.batch if args.ptr.cu_seqlens_q is None else 1,
        size.kv_heads * C.group,
        size.queries,
    )
    q = describe_runs(ptr.q, stride.q, shape, C.block_n, S)
    d_out = describe_runs(ptr.d_out, stride.d_out, shape, C.block_n, S)
    pieces, count, spare_uses = 0, 0, 0
    piece = next_piece(board, pieces)
    while piece.tiles > 0:
        seq = piece.seq
        for step in range(piece.tiles):
            mbarrier.arrive(is_wanted.index(0), pred=step == piece.tiles - 1)
            first, member = _step_at(piece, step, C)
            run, head = (
                (outer_of(args, seq).to(gl.int32), seq.q_start + first),
                piece.kv_head * C.group + member,
            )
            spare_uses = copy_live_tile(
                (q, d_out), (run,), head, ring, count, first * 0, seq.q_len - first, spare_uses, C
            )
            count += 1
        pieces += 1
        piece = next_piece(board, pieces)


@gluon.jit
def _fetch_terms(args: Args, board: Ring, ring: Ring, C: gl.constexpr) -> None:
    """An infinite LSE gives the rows past the last query weights of 0."""
    within = gl.arange(0, C.block_n, vector_layout(1, 1))
    pieces, count = 0, 0
    piece = next_piece(board, pieces)
    while piece.tiles > 0:
        start = first_row_terms(args, piece.seq, piece.kv_head, C)
        for step in range(piece.tiles):
            first, member = _step_at(piece, step, C)
            pairs = start + 2 * ((first + within) * C.group + member).to(gl.int64)
            live = first + within < piece.seq.q_len
            lse, delta = gl.load(pairs, live, float("inf")), gl.load(pairs + 1, live, 0.0)
            await_free(ring, count)
            tile_at(ring, count, 0).store(lse)
            tile_at(ring, count, 1).store(delta)
            mark_full(ring, count)
            count += 1
        pieces += 1
        piece = next_piece(board, pieces)


@gluon.jit
def _consume(
    args: Args, board: Ring, kv: Ring, rows: Ring, terms: Ring, GROUP: gl.constexpr, C: gl.constexpr
) -> None:
    by_key: gl.constexpr = gl.SliceLayout(1, accumulator_layout(C.block_n))
    by_query: gl.constexpr = gl.SliceLayout(0, accumulator_layout(C.block_n))
    pieces, count = 0, 0
    piece = next_piece(board, pieces)
    while tl.condition(piece.tiles > 0, disable_licm=True):  # Hoisted values would spill.
        seq, own, first_key = piece.seq, 2 * pieces + GROUP, piece.first_key + GROUP * ROWS
        # Every key is seen by the queries from `inner_start` to `inner_end`.
        inner_start, inner_end = queries_that_see(args, seq, first_key + ROWS - 1, first_key)
        keys, d_k, d_v = first_key + gl.arange(0, ROWS, by_key), zeros(C.k.block), zeros(C.v.block)
        await_full(kv, own)
        for step in tl.range(piece.tiles, disable_licm=True):  # So would hoisted descriptors.
            await_full(rows, count)
            q, d_out = tile_at(rows, count, 0), tile_at(rows, count, 1)
            pending_products = start_product(tile_at(kv, own, 0), q)
            pending_d_weights = start_product(tile_at(kv, own, 1), d_out)

            await_full(terms, count)
            lse = tile_at(terms, count, 0).load(by_query)
            products = warpgroup_mma_wait(1, [pending_products])
            weights = weights_from_lse(products, args.term.scale, lse[None, :])
            first, _ = _step_at(piece, step, C)
            if first < inner_start or first + C.block_n > inner_end:
                own_first, column = columns_of(weights, first)
                start, end = queries_that_see(args, seq, keys, keys)
                is_seen = column >= start[:, None] - own_first
                if C.hides_early_keys:
                    is_seen &= column < end[:, None] - own_first
                weights = gl.where(is_seen, weights, 0.0)
            p = as_operand(weights, d_v, C)
            pending_d_v = warpgroup_mma(p, d_out, d_v, is_async=True)

            delta = tile_at(terms, count, 1).load(by_query)
            d_weights = warpgroup_mma_wait(1, [pending_d_weights])
            d_scores = as_operand(weights * (d_weights - delta[None, :]), d_k, C)
            pending_d_k = warpgroup_mma(d_scores, q, d_k, is_async=True)
            d_k, d_v, p, d_scores = warpgroup_mma_wait(0, [pending_d_k, pending_d_v, p, d_scores])
            mark_free(rows, count)
            count += 1
        mark_free(kv, own)

        place = Place(seq.number, seq.row_start + seq.k_start + keys, piece.kv_head)
        live, d_k = keys < piece.end_key, d_k * args.term.scale
        store_tile(args.ptr.d_k, args.stride.d_k, place, live, d_k, C)
        store_tile(args.ptr.d_v, args.stride.d_v, place, live, d_v, C)
        pieces += 1
        piece = next_piece(board, pieces)


@gluon.jit
def hopper_backward_kv(
    ptr: DerivativePointers,
    stride: DerivativeStrides,
    size: Sizes,
    term: Terms,
    grid: HopperGrid,
    C: gl.constexpr,
) -> None:
    args = Args(ptr, stride, size, term, grid)
    kv, rows = new_pair_ring(C.q_stages, ROWS, 1, C), new_pair_ring(C.stages, C.block_n, 2, C)
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    lse = gl.allocate_shared_memory(gl.float32, [C.stages, C.block_n], layout)
    delta = gl.allocate_shared_memory(gl.float32, [C.stages, C.block_n], layout)
    terms = Ring((lse, delta), new_barriers(C.stages, 1), rows.free)  # Freed with their rows.
    board, is_wanted = new_board(5), new_barriers(1, 1)
    gl.warp_specialize(
        [
            (_consume, (args, board, kv, rows, terms, 0, C)),
            (_consume, (args, board, kv, rows, terms, 1, C)),
            (dispatch, (args, board, is_wanted, C)),
            (_copy_keys, (args, board, kv, C)),
            (_fetch_rows, (args, board, rows, is_wanted, C)),
            (_fetch_terms, (args, board, terms, C)),
        ],
        WORKER_WARPS,
        WORKER_REGISTERS,
    )
