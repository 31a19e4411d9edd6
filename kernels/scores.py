"""From a scaled product of queries and keys to scores: soft cap, ALiBi, bias and mask, in order."""

from typing import Any

import triton
import triton.language as tl

from accel.kernels.addressing import Rows, Sequence, offset
from accel.kernels.arguments import Call
from accel.kernels.softmax import exp


@triton.jit
def visible_keys(call: Call, seq: Sequence, first_query: tl.tensor, last_query: tl.tensor) -> Any:
    """The half-open range of keys in the windows of some consecutive queries. It may be empty."""
    start = tl.maximum(seq.diagonal + first_query - call.term.left, 0)
    end = tl.minimum(seq.diagonal + last_query + call.term.right + 1, seq.k_len)
    return start, end


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero, 1 - exp cancels, and a large cap would multiply that error. The series does not.
    square = x * x
    series = 62 / 2835 * square - 17 / 315
    series = x + x * square * ((series * square + 2 / 15) * square - 1 / 3)
    return tl.where(square < 1 / 16, series, 1.0 - 2.0 / (exp(2.0 * x) + 1.0))


@triton.jit
def score_tile(
    call: Call,
    seq: Sequence,
    rows: Rows,
    keys: tl.tensor,
    end: tl.tensor,
    scores: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    ptr, stride, term = call.ptr, call.stride, call.term
    first_key, end_key = visible_keys(call, seq, rows.query, rows.query)
    count = tl.maximum(tl.minimum(end_key, end) - first_key, 0)
    # Unsigned, one comparison tests both ends.
    keep = (keys[None, :] - first_key[:, None]).to(tl.uint32) < count[:, None].to(tl.uint32)

    if C.softcap:
        scores = term.softcap * _tanh(scores * (1.0 / term.softcap))
    if call.ptr.alibi_slopes is not None:
        slopes = ptr.alibi_slopes + offset(seq.number, stride.alibi_slopes[0])
        slope = tl.load(slopes + offset(rows.head, stride.alibi_slopes[1])).to(tl.float32)
        distance = (seq.diagonal + rows.query)[:, None] - keys[None, :]
        scores -= slope[:, None] * tl.abs(distance).to(tl.float32)
    if call.ptr.bias is not None:
        row = tl.minimum(rows.query, call.size.bias_rows - 1)
        column = tl.minimum(seq.k_start + keys, call.size.bias_columns - 1)
        start = offset(seq.number, stride.bias[0]) + offset(rows.head, stride.bias[1])
        start += offset(row, stride.bias[2])
        address = ptr.bias + start[:, None] + offset(column, stride.bias[3])[None, :]
        bias = tl.load(address, rows.live[:, None] & keep, other=0)
        if bias.dtype.is_floating():
            scores += bias.to(tl.float32)
        else:
            keep &= bias != 0
    return tl.where(keep, scores, float("-inf"))


@triton.jit
def hide_other_branches(
    call: Call, seq: Sequence, rows: Rows, keys: tl.tensor, scores: tl.tensor
) -> tl.tensor:
    stride, last = call.stride.draft_mask, call.size.draft_rows - 1
    column = keys - (seq.k_len - seq.q_len)
    row = offset(seq.number, stride[0]) + offset(tl.minimum(rows.query, last), stride[1])
    address = call.ptr.draft_mask + row[:, None] + offset(column, stride[2])[None, :]
    is_draft = rows.live[:, None] & ((column >= 0) & (column <= last))[None, :]
    return tl.where(tl.load(address, is_draft, other=1) != 0, scores, float("-inf"))
