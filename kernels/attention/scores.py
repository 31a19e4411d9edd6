"""Turns scaled Q @ K.T into scores: soft cap, ALiBi, bias and mask, in that order."""

from typing import Any

import triton
import triton.language as tl

from ..common.memory import offset
from .addressing import Rows, SeqInfo
from .arguments import Args
from .softmax import exp


@triton.jit
def visible_keys(args: Args, seq: SeqInfo, first_query: tl.tensor, last_query: tl.tensor) -> Any:
    """The keys [start, end) in the windows of a run of queries. The range may be empty."""
    if args.ptr.draft_depths is not None:  # Any draft token may be as shallow as the first.
        first_query *= 0
    start = tl.maximum(seq.diagonal + first_query - args.term.left, seq.shared)
    end = tl.minimum(seq.diagonal + last_query + args.term.right + 1, seq.k_len)
    return start, end


@triton.jit
def queries_that_see(args: Args, seq: SeqInfo, first_key: tl.tensor, last_key: tl.tensor) -> Any:
    """The queries [start, end) whose windows meet a run of keys."""
    start = tl.minimum(tl.maximum(first_key - seq.diagonal - args.term.right, 0), seq.q_len)
    end = tl.maximum(tl.minimum(last_key - seq.diagonal + args.term.left + 1, seq.q_len), 0)
    return start, end


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near 0 the exp form cancels, and a large soft cap amplifies the error: use the Taylor series.
    square = x * x
    series = 62 / 2835 * square - 17 / 315
    series = x + x * square * ((series * square + 2 / 15) * square - 1 / 3)
    return tl.where(square < 1 / 16, series, 1.0 - 2.0 / (exp(2.0 * x) + 1.0))


@triton.jit
def by_row(x: tl.tensor, KEYS_FIRST: tl.constexpr) -> tl.tensor:
    """Broadcasts per-row `x` over a tile of scores: [rows, keys], or the reverse if KEYS_FIRST."""
    return x[None, :] if KEYS_FIRST else x[:, None]


@triton.jit
def by_key(x: tl.tensor, KEYS_FIRST: tl.constexpr) -> tl.tensor:
    return x[:, None] if KEYS_FIRST else x[None, :]


@triton.jit
def cap_slope(args: Args, product: tl.tensor) -> tl.tensor:
    """The soft cap's derivative."""
    if args.term.softcap is not None:
        capped = _tanh(product * (1.0 / args.term.softcap))
        return 1.0 - capped * capped
    else:
        return 1.0


@triton.jit
def bias_offsets(
    args: Args,
    stride: tl.tuple,
    seq: SeqInfo,
    rows: Rows,
    keys: tl.tensor,
    KEYS_FIRST: tl.constexpr,
) -> tl.tensor:
    row = tl.minimum(rows.query, args.size.max_queries - 1)
    column = tl.minimum(seq.k_start + keys, args.size.max_keys - 1)
    start = offset(seq.number, stride[0]) + offset(rows.head, stride[1]) + offset(row, stride[2])
    return by_row(start, KEYS_FIRST) + by_key(offset(column, stride[3]), KEYS_FIRST)


@triton.jit
def _positions(args: Args, seq: SeqInfo, keys: tl.tensor) -> tl.tensor:
    """Where keys sit in the text: at their slots, or in a tree of draft tokens by their depths."""
    if args.ptr.draft_depths is not None:
        stride, draft = args.stride.draft_depths, keys - seq.diagonal
        is_draft = (draft >= 0) & (draft < args.size.max_queries) & (keys < seq.k_len)
        row = args.ptr.draft_depths + offset(tl.minimum(seq.number, args.size.batch - 1), stride[0])
        depth = tl.load(row + offset(draft, stride[1]), is_draft, other=0)
        keys = tl.where(is_draft, seq.diagonal + depth.to(tl.int32), keys)
    return keys


@triton.jit
def score_tile(
    args: Args,
    seq: SeqInfo,
    rows: Rows,
    keys: tl.tensor,
    end: tl.tensor,
    scores: tl.tensor,
    IS_EDGE: tl.constexpr = True,
    KEYS_FIRST: tl.constexpr = False,
    HAS_DRAFTS: tl.constexpr = True,
) -> tl.tensor:
    """Masks only an edge tile: one with keys that some row may not see, or any tile with a bias."""
    ptr, stride, term = args.ptr, args.stride, args.term
    first_key, end_key = visible_keys(args, seq, rows.query, rows.query)
    count = tl.maximum(tl.minimum(end_key, end) - first_key, 0)
    # One unsigned comparison tests both ends of the window.
    past_first = by_key(keys, KEYS_FIRST) - by_row(first_key, KEYS_FIRST)
    keep = past_first.to(tl.uint32) < by_row(count, KEYS_FIRST).to(tl.uint32)
    query_at = _positions(args, seq, seq.diagonal + rows.query)
    key_at = _positions(args, seq, keys) if HAS_DRAFTS else keys
    if args.ptr.draft_depths is not None:
        keep &= by_key(key_at, KEYS_FIRST) >= by_row(query_at - term.left, KEYS_FIRST)

    if args.term.softcap is not None:
        scores = term.softcap * _tanh(scores * (1.0 / term.softcap))
    if args.ptr.alibi_slopes is not None:
        b = tl.minimum(seq.number, args.size.batch - 1)  # Padding forms sequences past the batch.
        slopes = ptr.alibi_slopes + offset(b, stride.alibi_slopes[0])
        slope = tl.load(slopes + offset(rows.head, stride.alibi_slopes[1])).to(tl.float32)
        distance = by_row(query_at, KEYS_FIRST) - by_key(key_at, KEYS_FIRST)
        scores -= by_row(slope, KEYS_FIRST) * tl.abs(distance).to(tl.float32)
    if args.ptr.bias is not None:
        address = ptr.bias + bias_offsets(args, stride.bias, seq, rows, keys, KEYS_FIRST)
        bias = tl.load(address, by_row(rows.live, KEYS_FIRST) & keep, other=0)
        if bias.dtype.is_floating():
            scores += bias.to(tl.float32)
        else:
            keep &= bias != 0
    return tl.where(keep, scores, float("-inf")) if IS_EDGE else scores


@triton.jit
def apply_draft_mask(
    args: Args,
    seq: SeqInfo,
    rows: Rows,
    keys: tl.tensor,
    scores: tl.tensor,
    KEYS_FIRST: tl.constexpr = False,
) -> tl.tensor:
    stride, last = args.stride.draft_mask, args.size.max_queries - 1
    column = keys - (seq.k_len - seq.q_len)
    row = offset(seq.number, stride[0]) + offset(tl.minimum(rows.query, last), stride[1])
    address = args.ptr.draft_mask + by_row(row, KEYS_FIRST)
    address += by_key(offset(column, stride[2]), KEYS_FIRST)
    is_draft = by_row(rows.live, KEYS_FIRST) & by_key((column >= 0) & (column <= last), KEYS_FIRST)
    return tl.where(tl.load(address, is_draft, other=1) != 0, scores, float("-inf"))


@triton.jit
def masked_scores(
    args: Args,
    seq: SeqInfo,
    rows: Rows,
    keys: tl.tensor,
    end: tl.tensor,
    product: tl.tensor,
    IS_EDGE: tl.constexpr,
    KEYS_FIRST: tl.constexpr,
) -> tl.tensor:
    scores = score_tile(args, seq, rows, keys, end, product, IS_EDGE, KEYS_FIRST)
    if args.ptr.draft_mask is not None:
        scores = apply_draft_mask(args, seq, rows, keys, scores, KEYS_FIRST)
    return scores


@triton.jit
def tile_queries(seq: SeqInfo, q_tile: tl.tensor, C: tl.constexpr) -> Any:
    """The first and the last query that have a row in a tile."""
    last = (q_tile * C.rows + C.rows - 1) // C.group
    return q_tile * C.rows // C.group, tl.minimum(last, seq.q_len - 1)
