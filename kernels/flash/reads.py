"""How the FlashAttention loops read their tiles: through pointers, or through descriptors.

A descriptor hands the addressing to a copy engine, which frees registers and issue slots. It ends
where the sequence does, so what lies beyond is read as zeros.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..attention.addressing import SeqInfo
from ..attention.arguments import Args
from ..common.memory import Place, load_tile, offset, token_offsets


class Pair(NamedTuple):
    """Descriptors, or else base pointers, of tensors with K's head size and with V's."""

    k: Any
    v: Any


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
) -> Pair:
    """K and V."""
    k, v = args.ptr.k, args.ptr.v
    if C.descriptors:
        first = Place(seq.number, seq.row_start + seq.k_start, kv_head)
        k = _describe(k, args.stride.k, first, end, 1, C.block_n, C.k.vector, C.k.dim, C.k.block)
        v = _describe(v, args.stride.v, first, end, 1, C.block_n, C.v.vector, C.v.dim, C.v.block)
    return Pair(k, v)


@triton.jit
def read_keys(args: Args, source: Pair, first: tl.tensor, place: Place, C: tl.constexpr) -> Any:
    if C.descriptors:
        return source.k.load([first, 0]), source.v.load([first, 0])
    else:
        k = load_tile(source.k, args.stride.k, place, C.k.vector, C.k.dim, C.k.block)
        return k, load_tile(source.v, args.stride.v, place, C.v.vector, C.v.dim, C.v.block)


@triton.jit
def open_rows(args: Args, seq: SeqInfo, kv_head: tl.tensor, C: tl.constexpr) -> Pair:
    """Q and the output's gradient."""
    q, d_out, stride = args.ptr.q, args.ptr.d_out, args.stride
    if C.descriptors:
        first = Place(seq.number, seq.q_start, kv_head * C.group)
        q = _describe(
            q, stride.q, first, seq.q_len, C.group, C.rows, C.q_vector, C.k.dim, C.k.block
        )
        d_out = _describe(
            d_out,
            stride.d_out,
            first,
            seq.q_len,
            C.group,
            C.rows,
            C.d_out_vector,
            C.v.dim,
            C.v.block,
        )
    return Pair(q, d_out)


@triton.jit
def read_rows(args: Args, source: Pair, first: tl.tensor, place: Place, C: tl.constexpr) -> Any:
    if not C.descriptors:
        q = load_tile(source.k, args.stride.q, place, C.q_vector, C.k.dim, C.k.block)
        return q, load_tile(source.v, args.stride.d_out, place, C.d_out_vector, C.v.dim, C.v.block)
    elif C.group == 1:
        return source.k.load([first, 0]), source.v.load([first, 0])
    else:
        q, d_out = source.k.load([first // C.group, 0, 0]), source.v.load([first // C.group, 0, 0])
        return tl.reshape(q, [C.rows, C.k.block]), tl.reshape(d_out, [C.rows, C.v.block])
