"""FlashAttention-2's backward pass, as one kernel for the queries and one for the keys and values.

dQ, dK and dV each have one writer, so their sums have a fixed order, at the price of computing the
weights P twice. With delta = sum(dO * O) - dLSE per row, dS = P * (dO @ V.T - delta).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from accel._calls.attention import COARSE_LSE
from ..attention.addressing import (
    Rows,
    SeqInfo,
    find_keys,
    first_row_terms,
    load_sequence,
    lse_offsets,
    out_offsets,
    query_place,
    rows_from,
    tile_rows,
    with_sinks,
)
from ..attention.arguments import Args, DerivativeStrides, Sizes, Terms
from ..attention.scores import bias_offsets, by_row, cap_slope, masked_scores, visible_keys
from ..attention.softmax import State, exp, lse_for_weights, weights_from_lse
from ..common.memory import load_heads, load_tile, store_tile
from .arguments import FlashGrid, FlashPointers
from .dropout import dropped
from .reads import Source, open_keys, open_rows, read_keys, read_rows
from .tiles import Span, find_queries, find_tile, has_edges, key_span, loop_range, row_span, tile_at

_COARSE_LSE = tl.constexpr(COARSE_LSE)


class RowTerms(NamedTuple):
    lse: Any
    """In base 2 with `defers_scale`."""
    lse_rest: Any
    """What rounding took from the LSE. It is used only with a float bias: see `_lse_rest`."""
    delta: Any


@triton.jit
def _row_terms(
    args: Args, seq: SeqInfo, kv_head: tl.tensor, first: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Addresses of a tile's (LSE, delta) pairs, which are in row order so one copy loads them."""
    within = 2 * tl.arange(0, C.block_m)[:, None] + tl.arange(0, 2)[None, :]
    return first_row_terms(args, seq, kv_head, C) + 2 * tl.cast(first, tl.int64) + within


@triton.jit
def _differentiate(
    args: Args,
    seq: SeqInfo,
    rows: Rows,
    keys: tl.tensor,
    end: tl.tensor,
    product: tl.tensor,
    d_weights: tl.tensor,
    terms: RowTerms,
    IS_EDGE: tl.constexpr,
    KEYS_FIRST: tl.constexpr,
    C: tl.constexpr,
) -> Any:
    """Returns P after dropout, dS, and dS times the soft cap's derivative, for one tile."""
    if not C.defers_scale:
        product *= args.term.scale
    scores = masked_scores(args, seq, rows, keys, end, product, IS_EDGE, KEYS_FIRST)
    if C.defers_scale:
        weights = weights_from_lse(scores, args.term.scale, by_row(terms.lse, KEYS_FIRST))
    elif args.ptr.lse_rest is not None:
        weights = exp(scores - by_row(terms.lse, KEYS_FIRST) - by_row(terms.lse_rest, KEYS_FIRST))
    else:
        weights = exp(scores - by_row(terms.lse, KEYS_FIRST))
    d_weights = dropped(args, seq, rows, keys, d_weights, KEYS_FIRST)
    d_scores = weights * (d_weights - by_row(terms.delta, KEYS_FIRST))
    kept = dropped(args, seq, rows, keys, weights, KEYS_FIRST)
    return kept, d_scores, d_scores * cap_slope(args, product)


@triton.jit
def _lse_rest(
    args: Args,
    seq: SeqInfo,
    rows: Rows,
    kv_head: tl.tensor,
    q: tl.tensor,
    lse: tl.tensor,
    span: Span,
    C: tl.constexpr,
) -> tl.tensor:
    """The log of the sum of the weights that are rebuilt from `lse`, which should be 0.

    If every key of a row has a bias such as -1e9, the LSE is too large to hold log(row_sum). Only a
    tile with such a row pays for this pass over its keys.
    """
    rest = tl.zeros_like(lse)
    if tl.max(tl.where(lse < float("inf"), tl.abs(lse), 0.0)) >= _COARSE_LSE:
        row_sum = tl.zeros_like(lse)
        for first in tl.range(span.start, span.end, C.block_n, num_stages=1):
            keys = first + tl.arange(0, C.block_n)
            place = find_keys(args, seq, kv_head, first, span.end, C)
            k = load_tile(args.ptr.k, args.stride.k, place, C.k.vector, C.k.dim, C.k.block)
            product = tl.dot(q, k.T, input_precision="ieee") * args.term.scale
            scores = masked_scores(args, seq, rows, keys, span.end, product, True, False)
            row_sum += tl.sum(exp(scores - lse[:, None]), 1)
        row_sum = with_sinks(args, rows, State(lse, row_sum, rest[:, None])).row_sum
        rest = tl.log(tl.where(row_sum > 0, row_sum, 1.0))
    return rest


@triton.jit
def _sum_d_q(
    args: Args,
    seq: SeqInfo,
    rows: Rows,
    kv_head: tl.tensor,
    q: tl.tensor,
    d_out: tl.tensor,
    terms: RowTerms,
    d_q: tl.tensor,
    source: Source,
    span: Span,
    IS_EDGE: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    ptr, stride = args.ptr, args.stride
    start, end = loop_range(span, IS_EDGE)
    for step in range(start, end, C.block_n):
        first = tile_at(span, step, IS_EDGE)
        keys = first + tl.arange(0, C.block_n)
        place = find_keys(args, seq, kv_head, first, span.end, C, IS_EDGE)
        k, v = read_keys(args, source, first, place, C)
        product = tl.dot(q, k.T, input_precision="ieee")
        d_weights = tl.dot(d_out, v.T, input_precision="ieee")
        _, d_scores, d_product = _differentiate(
            args, seq, rows, keys, span.end, product, d_weights, terms, IS_EDGE, False, C
        )
        d_q = tl.dot(d_product.to(k.dtype), k, d_q, input_precision="ieee")
        if args.ptr.d_bias is not None:
            address = ptr.d_bias + bias_offsets(args, stride.d_bias, seq, rows, keys, False)
            is_real = rows.live[:, None] & (keys < span.end)[None, :]
            tl.atomic_add(address, d_scores, is_real, sem="relaxed")
    return d_q


@triton.jit
def flash_backward_q(
    ptr: FlashPointers,
    stride: DerivativeStrides,
    size: Sizes,
    term: Terms,
    grid: FlashGrid,
    C: tl.constexpr,
) -> None:
    """Computes dQ, adds to the bias's gradient, and saves each row's LSE and delta for dK, dV."""
    args = Args(ptr, stride, size, term, grid)
    seq, kv_head, q_tile, is_idle = find_queries(args, C)
    if is_idle:
        return
    rows, span = tile_rows(seq, kv_head, q_tile, C.block_m, C), key_span(args, seq, q_tile, C)

    source = open_keys(args, seq, kv_head, span.end, C)
    place, row = query_place(seq, rows), lse_offsets(args, seq, rows, C)
    q = load_tile(ptr.q, stride.q, place, C.q_vector, C.k.dim, C.k.block)
    d_out = load_tile(ptr.d_out, stride.d_out, place, C.d_out_vector, C.v.dim, C.v.block)
    out = load_heads(ptr.out, out_offsets(args, seq, rows, C)[:, None], 1, C.v.dim, C.v.block)
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    if ptr.d_lse is not None:
        delta -= tl.load(ptr.d_lse + row)
    lse = lse_for_weights(tl.load(ptr.lse + row), C.defers_scale)
    pairs = tl.join(lse, delta)
    tl.store(_row_terms(args, seq, kv_head, q_tile * C.rows, C), pairs, rows.live[:, None])
    lse_rest = lse
    if ptr.lse_rest is not None:
        lse_rest = _lse_rest(args, seq, rows, kv_head, q, lse, span, C)
        tl.store(ptr.lse_rest + row, lse_rest, rows.live)
    terms = RowTerms(lse, lse_rest, delta)

    d_q = tl.full(q.shape, 0.0, tl.float32)
    if C.has_inner:
        d_q = _sum_d_q(args, seq, rows, kv_head, q, d_out, terms, d_q, source, span, False, C)
    if has_edges(span):
        d_q = _sum_d_q(args, seq, rows, kv_head, q, d_out, terms, d_q, source, span, True, C)
    store_tile(ptr.d_q, stride.d_q, place, d_q * term.scale, rows.live, C.d_q_vector, C.k.dim)


@triton.jit
def _sum_d_kv(
    args: Args,
    seq: SeqInfo,
    kv_head: tl.tensor,
    keys: tl.tensor,
    end_key: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    source: Source,
    span: Span,
    IS_EDGE: tl.constexpr,
    C: tl.constexpr,
) -> Any:
    """Score tiles are [keys, rows] here, so P.T and dS.T feed the next dots with no transpose."""
    start, end = loop_range(span, IS_EDGE)
    for step in range(start, end, C.rows):
        first = tile_at(span, step, IS_EDGE)
        rows = rows_from(seq, kv_head, first, tl.arange(0, C.block_m), IS_EDGE, C)
        q, d_out = read_rows(args, source, first, query_place(seq, rows), C)
        address = _row_terms(args, seq, kv_head, first, C)
        pairs = tl.load(address, rows.live[:, None], other=0.0) if IS_EDGE else tl.load(address)
        lse, delta = tl.split(pairs)
        if IS_EDGE:
            lse = tl.where(rows.live, lse, float("inf"))
        lse_rest = lse
        if args.ptr.lse_rest is not None:
            lse_rest = tl.load(args.ptr.lse_rest + lse_offsets(args, seq, rows, C))
        terms = RowTerms(lse, lse_rest, delta)
        product = tl.dot(k, q.T, input_precision="ieee")
        d_weights = tl.dot(v, d_out.T, input_precision="ieee")
        kept, _, d_product = _differentiate(
            args, seq, rows, keys, end_key, product, d_weights, terms, IS_EDGE, True, C
        )
        d_v = tl.dot(kept.to(q.dtype), d_out, d_v, input_precision="ieee")
        d_k = tl.dot(d_product.to(q.dtype), q, d_k, input_precision="ieee")
    return d_k, d_v


@triton.jit
def flash_backward_kv(
    ptr: FlashPointers,
    stride: DerivativeStrides,
    size: Sizes,
    term: Terms,
    grid: FlashGrid,
    C: tl.constexpr,
) -> None:
    """Computes dK and dV. Keys outside every query's window are left unwritten."""
    args = Args(ptr, stride, size, term, grid)
    b, kv_head, tile = find_tile(args, ptr.cu_seqlens_k, stride.cu_seqlens_k, 1, C.block_n, False)
    seq = load_sequence(args, b, C)
    first, end = visible_keys(args, seq, 0, seq.q_len - 1)
    first += tile * C.block_n
    if first >= end:
        return
    keys, place = first + tl.arange(0, C.block_n), find_keys(args, seq, kv_head, first, end, C)
    span = row_span(args, seq, first, tl.minimum(first + C.block_n, end) - 1, C)

    source = open_rows(args, seq, kv_head, C)
    k = load_tile(ptr.k, stride.k, place, C.k.vector, C.k.dim, C.k.block)
    v = load_tile(ptr.v, stride.v, place, C.v.vector, C.v.dim, C.v.block)
    d_k, d_v = tl.full(k.shape, 0.0, tl.float32), tl.full(v.shape, 0.0, tl.float32)
    if C.has_inner:
        d_k, d_v = _sum_d_kv(args, seq, kv_head, keys, end, k, v, d_k, d_v, source, span, False, C)
    if has_edges(span):
        d_k, d_v = _sum_d_kv(args, seq, kv_head, keys, end, k, v, d_k, d_v, source, span, True, C)
    store_tile(ptr.d_k, stride.d_k, place, d_k * term.scale, keys < end, C.d_k_vector, C.k.dim)
    store_tile(ptr.d_v, stride.d_v, place, d_v, keys < end, C.d_v_vector, C.v.dim)
