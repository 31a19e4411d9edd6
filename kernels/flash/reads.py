"""How the FlashAttention loops read their tiles: through pointers, or through descriptors.

A tensor descriptor hands the addressing to a copy engine (TMA), which frees registers and issue
slots. Each descriptor ends with its sequence, so tokens past the end read as zeros.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..attention.addressing import SeqInfo
from ..attention.arguments import Args
from ..common.memory import Place, load_tile, offset, token_offsets


class Source(NamedTuple):
    """Descriptors or base pointers of the two tensors that a loop reads: K and V, or Q and dO."""

    qk: Any
    vo: Any


@triton.jit
def _describe(
    base: tl.tensor,
    stride: tl.tuple,
    first: Place,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Any:
    start, tokens = base + token_offsets(stride, first) * VECTOR, tl.maximum(tokens, 1)
    token_step, head_step = offset(VECTOR, stride[1]), offset(VECTOR, stride[2])
    if HEADS == 1:
        return tl.make_tensor_descriptor(start, [tokens, WIDTH], [token_step, 1], [ROWS, BLOCK])
    else:
        return tl.make_tensor_descriptor(
            start, [tokens, HEADS, WIDTH], [token_step, head_step, 1], [ROWS // HEADS, HEADS, BLOCK]
        )


@triton.jit
def open_keys(
    args: Args, seq: SeqInfo, kv_head: tl.tensor, end: tl.tensor, C: tl.constexpr
) -> Source:
    k, v = args.ptr.k, args.ptr.v
    if C.descriptors:
        first = Place(seq.number, seq.row_start + seq.k_start, kv_head)
        k = _describe(k, args.stride.k, first, end, 1, C.block_n, C.k.vector, C.k.dim, C.k.block)
        v = _describe(v, args.stride.v, first, end, 1, C.block_n, C.v.vector, C.v.dim, C.v.block)
    return Source(k, v)


@triton.jit
def read_keys(args: Args, source: Source, first: tl.tensor, place: Place, C: tl.constexpr) -> Any:
    if C.descriptors:
        return source.qk.load([first, 0]), source.vo.load([first, 0])
    else:
        k = load_tile(source.qk, args.stride.k, place, C.k.vector, C.k.dim, C.k.block)
        return k, load_tile(source.vo, args.stride.v, place, C.v.vector, C.v.dim, C.v.block)


@triton.jit
def open_rows(args: Args, seq: SeqInfo, kv_head: tl.tensor, C: tl.constexpr) -> Source:
    q, d_out, stride = args.ptr.q, args.ptr.d_out, args.stride
    if C.descriptors:
        first, q_len = Place(seq.number, seq.q_start, kv_head * C.group), seq.q_len
        q = _describe(q, stride.q, first, q_len, C.group, C.rows, C.q_vector, C.k.dim, C.k.block)
        d_out = _describe(
            d_out, stride.d_out, first, q_len, C.group, C.rows, C.d_out_vector, C.v.dim, C.v.block
        )
    return Source(q, d_out)


@triton.jit
def read_rows(args: Args, source: Source, first: tl.tensor, place: Place, C: tl.constexpr) -> Any:
    if not C.descriptors:
        q = load_tile(source.qk, args.stride.q, place, C.q_vector, C.k.dim, C.k.block)
        return q, load_tile(source.vo, args.stride.d_out, place, C.d_out_vector, C.v.dim, C.v.block)
    elif C.group == 1:
        return source.qk.load([first, 0]), source.vo.load([first, 0])
    else:
        query = first // C.group
        q, d_out = source.qk.load([query, 0, 0]), source.vo.load([query, 0, 0])
        return tl.reshape(q, [C.rows, C.k.block]), tl.reshape(d_out, [C.rows, C.v.block])
