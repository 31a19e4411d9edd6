"""Attention and its forward-mode derivative (JVP) in one pass.

With weights P, the scores' tangent dS and A = P * dS, the output's tangent is
P dV + A V - sum(A) O, and the LSE's is sum(A). Each term is accumulated online, as the output is.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..attention.addressing import (
    Rows,
    SeqInfo,
    find_keys,
    lse_offsets,
    query_place,
    store_result,
    tile_rows,
    with_sinks,
)
from ..attention.arguments import Args, DerivativeStrides, Sizes, Terms
from ..attention.scores import cap_slope, masked_scores
from ..attention.softmax import State, base_e_max, empty_state, normalise
from ..common.memory import load_tile, store_tile
from .arguments import FlashGrid, FlashPointers
from .dropout import dropped
from .forward import softmax_step
from .tiles import Span, find_queries, has_edges, key_span, loop_range, tile_at


class DualState(NamedTuple):
    row_max: Any
    row_sum: Any
    acc: Any
    d_row_sum: Any
    d_acc: Any


@triton.jit
def _rescaled(acc: tl.tensor, rescale: tl.tensor) -> tl.tensor:
    """In fp32, a plain product before the dots makes Triton 3.9's vectoriser abort the process."""
    return tl.fma(acc, rescale[:, None], 0.0)


@triton.jit
def _fold_keys(
    args: Args,
    seq: SeqInfo,
    rows: Rows,
    kv_head: tl.tensor,
    q: tl.tensor,
    d_q: tl.tensor,
    sums: DualState,
    span: Span,
    IS_EDGE: tl.constexpr,
    C: tl.constexpr,
) -> DualState:
    ptr, stride = args.ptr, args.stride
    start, end = loop_range(span, IS_EDGE)
    for step in range(start, end, C.block_n):
        first = tile_at(span, step, IS_EDGE)
        keys = first + tl.arange(0, C.block_n)
        place = find_keys(args, seq, kv_head, first, span.end, C, IS_EDGE)
        k = load_tile(ptr.k, stride.k, place, C.k.vector, C.k.dim, C.k.block)
        v = load_tile(ptr.v, stride.v, place, C.v.vector, C.v.dim, C.v.block)
        product = tl.dot(q, k.T, input_precision="ieee")
        if not C.defers_scale:
            product *= args.term.scale
        scores = masked_scores(args, seq, rows, keys, span.end, product, IS_EDGE, False)

        d_product = tl.full([C.block_m, C.block_n], 0.0, tl.float32)
        if args.ptr.d_q is not None:
            d_product = tl.dot(d_q, k.T, d_product, input_precision="ieee")
        if args.ptr.d_k is not None:
            d_k = load_tile(ptr.d_k, stride.d_k, place, C.d_k_vector, C.k.dim, C.k.block)
            d_product = tl.dot(q, d_k.T, d_product, input_precision="ieee")

        row_max, weights, rescale = softmax_step(args, sums.row_max, scores, C)
        kept = dropped(args, seq, rows, keys, weights, False).to(v.dtype)
        acc = tl.dot(kept, v, _rescaled(sums.acc, rescale), input_precision="ieee")
        d_row_sum, d_acc = sums.d_row_sum * rescale, _rescaled(sums.d_acc, rescale)
        if args.ptr.d_v is not None:
            d_v = load_tile(ptr.d_v, stride.d_v, place, C.d_v_vector, C.v.dim, C.v.block)
            d_acc = tl.dot(kept, d_v, d_acc, input_precision="ieee")
        if args.ptr.d_q is not None or args.ptr.d_k is not None:
            d_weights = weights * (d_product * (args.term.scale * cap_slope(args, product)))
            # Round A as the dot below does, so that A V and sum(A) O cancel where they should.
            d_row_sum += tl.sum(d_weights.to(v.dtype).to(tl.float32), 1)
            d_kept = dropped(args, seq, rows, keys, d_weights, False).to(v.dtype)
            d_acc = tl.dot(d_kept, v, d_acc, input_precision="ieee")
        row_sum = sums.row_sum * rescale + tl.sum(weights, 1)
        sums = DualState(row_max, row_sum, acc, d_row_sum, d_acc)
    return sums


@triton.jit
def flash_jvp(
    ptr: FlashPointers,
    stride: DerivativeStrides,
    size: Sizes,
    term: Terms,
    grid: FlashGrid,
    C: tl.constexpr,
) -> None:
    args = Args(ptr, stride, size, term, grid)
    seq, kv_head, q_tile, is_idle = find_queries(args, C)
    if is_idle:
        return
    rows, span = tile_rows(seq, kv_head, q_tile, C.block_m, C), key_span(args, seq, q_tile, C)

    place = query_place(seq, rows)
    q = load_tile(ptr.q, stride.q, place, C.q_vector, C.k.dim, C.k.block)
    d_q = q
    if ptr.d_q is not None:
        d_q = load_tile(ptr.d_q, stride.d_q, place, C.d_q_vector, C.k.dim, C.k.block)
    empty = empty_state(C.block_m, C.v.block)
    sums = DualState(empty.row_max, empty.row_sum, empty.acc, empty.row_sum, empty.acc)
    if C.has_inner:
        sums = _fold_keys(args, seq, rows, kv_head, q, d_q, sums, span, False, C)
    if has_edges(span):
        sums = _fold_keys(args, seq, rows, kv_head, q, d_q, sums, span, True, C)
    row_max = base_e_max(sums.row_max, term.scale) if C.defers_scale else sums.row_max
    store_result(args, seq, rows, State(row_max, sums.row_sum, sums.acc), C)

    ones = tl.full([C.block_m, 1], 1.0, tl.float32)
    inverse, _ = normalise(with_sinks(args, rows, State(row_max, sums.row_sum, ones)))
    d_lse = sums.d_row_sum[:, None] * inverse
    d_out = (sums.d_acc - d_lse * sums.acc) * inverse
    store_tile(ptr.d_out, stride.d_out, place, d_out, rows.live, C.d_out_vector, C.v.dim)
    tl.store(ptr.d_lse + lse_offsets(args, seq, rows, C)[:, None], d_lse, rows.live[:, None])
