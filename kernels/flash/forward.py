"""FlashAttention-2's forward pass: one program per tile of query rows, looping over its keys."""

from typing import Any

import triton
import triton.language as tl

from ..attention.addressing import (
    Rows,
    SeqInfo,
    find_pages,
    keys_in_pages,
    query_offsets,
    store_result,
    tile_keys,
    tile_rows,
)
from ..attention.arguments import Args, DerivativeStrides, Sizes, Terms
from ..attention.keys import Queries, load_keys, load_queries, multiply
from ..attention.scores import masked_scores
from ..attention.softmax import State, base2_step, base_e_max, empty_state, exp, update_max
from ..attention.values import begin_codes, end_codes, fold_codes, join_copies, load_values
from .arguments import FlashGrid, FlashPointers
from .dropout import dropped
from .reads import Source, open_keys, read_keys
from .tiles import Span, find_queries, has_edges, key_span, loop_range, tile_at


@triton.jit
def softmax_step(args: Args, old_max: tl.tensor, scores: tl.tensor, C: tl.constexpr) -> Any:
    """The new row max, the tile's softmax weights, and the factor that rescales the old sums."""
    if C.defers_scale:
        return base2_step(old_max, scores, args.term.scale)
    else:
        row_max, safe_max, rescale = update_max(old_max, tl.max(scores, 1))
        return row_max, exp(scores - safe_max[:, None]), rescale


@triton.jit
def _fold_keys(
    args: Args,
    seq: SeqInfo,
    rows: Rows,
    kv_head: tl.tensor,
    q: Queries,
    sums: State,
    source: Source,
    span: Span,
    IS_EDGE: tl.constexpr,
    C: tl.constexpr,
) -> State:
    start, end = loop_range(span, IS_EDGE)
    # Loaded a step ahead, page numbers take no stages from Triton's pipeline for K and V.
    pages = find_pages(args, seq, tile_at(span, start, IS_EDGE), span.end, C)
    for step in range(start, end, C.block_n):
        first = tile_at(span, step, IS_EDGE)
        keys = tile_keys(first, C, C.interleaves)
        place = keys_in_pages(args, seq, kv_head, pages, first, span.end, C, IS_EDGE, C.interleaves)
        pages = find_pages(args, seq, tile_at(span, step + C.block_n, IS_EDGE), span.end, C)
        if C.descriptors:
            block, v = read_keys(args, source, first, place, C)
            k = (block,)
        else:
            k, v = load_keys(args, place, C), load_values(args, place, keys < span.end, C)
        if C.defers_scale:
            product = tl.dot(q.planes[0], k[0].T, input_precision="ieee")
        else:
            product = multiply(args, q, k, place, C)
        scores = masked_scores(args, seq, rows, keys, span.end, product, IS_EDGE, False)
        if C.v.is_plain:
            row_max, weights, rescale = softmax_step(args, sums.row_max, scores, C)
            kept = dropped(args, seq, rows, keys, weights, False).to(v.dtype)
            acc = tl.dot(kept, v, sums.acc * rescale[:, None], input_precision="ieee")
            sums = State(row_max, sums.row_sum * rescale + tl.sum(weights, 1), acc)
        else:
            sums = fold_codes(args, sums, scores, v, place, C)
    return sums


@triton.jit
def flash_forward(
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
    rows = tile_rows(seq, kv_head, q_tile, C.block_m, C, C.copies)
    span = key_span(args, seq, q_tile, C)

    source = open_keys(args, seq, kv_head, span.end, C)
    q = load_queries(args, query_offsets(args, seq, rows, C), kv_head, C)
    sums = empty_state(C.block_m, C.v.block) if C.v.is_plain else begin_codes(C)
    if C.has_inner and span.inner_start < span.inner_end:
        sums = _fold_keys(args, seq, rows, kv_head, q, sums, source, span, False, C)
    if has_edges(span):
        sums = _fold_keys(args, seq, rows, kv_head, q, sums, source, span, True, C)

    state = sums if C.v.is_plain else end_codes(args, sums, kv_head, C)
    if C.defers_scale:
        state = State(base_e_max(state.row_max, term.scale), state.row_sum, state.acc)
    if C.copies > 1 or not C.v.is_plain:
        state = join_copies(state, C)
    store_result(args, seq, tile_rows(seq, kv_head, q_tile, C.block_m // C.copies, C), state, C)
