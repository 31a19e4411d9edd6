"""FlashAttention-2's forward pass: a program for each tile of query rows, which walks its keys."""

from typing import Any

import triton
import triton.language as tl

from accel.kernels.addressing import (
    Rows,
    Sequence,
    find_keys,
    query_offsets,
    store_result,
    tile_rows,
)
from accel.kernels.arguments import Call, FlashGrid, FlashPointers, FlashStrides, Sizes, Terms
from accel.kernels.dropout import dropped
from accel.kernels.flash_reads import Pair, open_keys, read_keys
from accel.kernels.flash_tiles import Span, find_queries, has_edges, keys_of_rows, tile_at, walk
from accel.kernels.keys import Queries, load_keys, load_queries, multiply
from accel.kernels.scores import masked_scores
from accel.kernels.softmax import LOG2_E, State, empty_state, exp, raise_peak
from accel.kernels.values import begin_codes, end_codes, fold_codes, join_copies, load_values


@triton.jit
def weigh(call: Call, old_peak: tl.tensor, scores: tl.tensor, C: tl.constexpr) -> Any:
    """The new peak, the tile's weights, and the factor that rescales the old sums."""
    if C.defers_scale:  # Each weight is then one multiply-add and one power of two.
        peak, origin, decay = raise_peak(old_peak, tl.max(scores, 1) * call.term.scale)
        gain = call.term.scale * LOG2_E
        return peak, tl.exp2(scores * gain - (origin * LOG2_E)[:, None]), decay
    else:
        peak, origin, decay = raise_peak(old_peak, tl.max(scores, 1))
        return peak, exp(scores - origin[:, None]), decay


@triton.jit
def _fold_keys(
    call: Call,
    seq: Sequence,
    rows: Rows,
    kv_head: tl.tensor,
    q: Queries,
    sums: State,
    source: Pair,
    span: Span,
    IS_EDGE: tl.constexpr,
    C: tl.constexpr,
) -> State:
    start, end = walk(span, IS_EDGE)
    for step in range(start, end, C.block_n):
        first = tile_at(span, step, IS_EDGE)
        keys = first + tl.arange(0, C.block_n)
        place = find_keys(call, seq, kv_head, first, span.end, C, IS_EDGE)
        if C.descriptors:
            block, v = read_keys(call, source, first, place, C)
            k = (block,)
        else:
            k, v = load_keys(call, place, C), load_values(call, place, keys < span.end, C)
        if C.defers_scale:
            product = tl.dot(q.planes[0], k[0].T, input_precision="ieee")
        else:
            product = multiply(call, q, k, place, C)
        scores = masked_scores(call, seq, rows, keys, span.end, product, IS_EDGE, False, C)
        if C.v.is_plain:
            peak, weights, decay = weigh(call, sums.peak, scores, C)
            kept = dropped(call, seq, rows, keys, weights, False).to(v.dtype)
            acc = tl.dot(kept, v, sums.acc * decay[:, None], input_precision="ieee")
            sums = State(peak, sums.total * decay + tl.sum(weights, 1), acc)
        else:
            sums = fold_codes(call, sums, scores, v, place, C)
    return sums


@triton.jit
def flash_forward(
    ptr: FlashPointers,
    stride: FlashStrides,
    size: Sizes,
    term: Terms,
    grid: FlashGrid,
    C: tl.constexpr,
) -> None:
    call = Call(ptr, stride, size, term, grid)
    seq, kv_head, q_tile, is_idle = find_queries(call, C)
    if is_idle:
        return
    rows = tile_rows(seq, kv_head, q_tile, C.block_m, C, C.copies)
    span = keys_of_rows(call, seq, q_tile, C)

    source = open_keys(call, seq, kv_head, span.end, C)
    q = load_queries(call, query_offsets(call, seq, rows, C), kv_head, C)
    sums = empty_state(C.block_m, C.v.block) if C.v.is_plain else begin_codes(C)
    if C.has_inner:
        sums = _fold_keys(call, seq, rows, kv_head, q, sums, source, span, False, C)
    if has_edges(span):
        sums = _fold_keys(call, seq, rows, kv_head, q, sums, source, span, True, C)

    state = sums if C.v.is_plain else end_codes(call, sums, kv_head, C)
    if C.copies > 1 or not C.v.is_plain:
        state = join_copies(state, C)
    store_result(call, seq, tile_rows(seq, kv_head, q_tile, C.block_m // C.copies, C), state, C)
