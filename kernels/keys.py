"""The product of a tile's queries and its keys, for every kind of cache."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from accel.kernels.addressing import Place, head_starts, load_heads, load_words
from accel.kernels.arguments import Call
from accel.kernels.codes import operand, split_planes
from accel.kernels.scales import for_each_copy, head_scale, is_own_group, sum_copies, token_scales


class Queries(NamedTuple):
    planes: Any
    """The first operand of each product: the planes of the head's block, then of its tail."""
    total: Any
    """The sum of each row, which a key's shift multiplies."""
    factor: Any
    """Undoes the scaling that brought each row into fp16's range."""


@triton.jit
def load_queries(call: Call, starts: tl.tensor, kv_head: tl.tensor, C: tl.constexpr) -> Queries:
    S: tl.constexpr = C.k
    ptr, stride = call.ptr, call.stride
    parts = (load_heads(ptr.q, starts, stride.q[3], S.dim, S.block),)
    if S.tail:
        parts += (load_heads(ptr.q, starts, stride.q[3], S.dim, S.tail, S.block),)
    if S.is_plain and C.copies == 1:
        return Queries(parts, 0.0, 1.0)
    else:
        return _for_codes(parts, head_scale(ptr.k_scales, stride.k_scales, kv_head, S), S, C)


@triton.jit
def _for_codes(parts: tl.tuple, scale: tl.tensor, S: tl.constexpr, C: tl.constexpr) -> Queries:
    largest = tl.max(tl.abs(parts[0].to(tl.float32)), 1)
    if S.tail:
        largest = tl.maximum(largest, tl.max(tl.abs(parts[1].to(tl.float32)), 1))
    # Powers of two, so that a row is scaled exactly, to just under 2 ** 15.
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15)[:, None] - 14
    factor = (exponent << 23).to(tl.float32, bitcast=True)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)

    planes, total = (), 0.0
    for part in tl.static_range(len(parts)):
        q = parts[part].to(tl.float32) * inverse
        if C.copies > 1:
            q = tl.where(is_own_group(q.shape[1], part * S.block, S, C), q, 0.0)
        total += tl.sum(q, 1)[:, None]
        dtype: tl.constexpr = parts[0].dtype if S.is_plain or S.is_fp32 else tl.float16
        split = split_planes(q, S.planes)
        for plane in tl.static_range(len(split)):
            planes += ((split[plane] * (S.decoders[plane].unit / S.decoders[0].unit)).to(dtype),)
    return Queries(planes, total / S.decoders[0].unit, factor * scale)


@triton.jit
def load_keys(call: Call, place: Place, C: tl.constexpr) -> Any:
    """The words of each head's block, and of its tail if it has one."""
    S: tl.constexpr = C.k
    words = (load_words(call.ptr.k, call.stride.k, place, 0, S.block, S),)
    if S.tail:
        words += (load_words(call.ptr.k, call.stride.k, place, S.block, S.tail, S),)
    return words


@triton.jit
def multiply(call: Call, q: Queries, words: tl.tuple, place: Place, C: tl.constexpr) -> tl.tensor:
    """`[block_m, block_n]`, times the call's scale."""
    S: tl.constexpr = C.k
    product = tl.full([C.block_m, C.block_n], 0.0, tl.float32)
    for piece in tl.static_range(len(q.planes)):
        k = operand(words[piece // S.planes], piece % S.planes, S)
        product = tl.dot(q.planes[piece], k.T, product, input_precision="ieee")
    if S.per_token:
        scale, shift = token_scales(call.ptr.k_scales, call.stride.k_scales, place, S, C)
        product = product * scale + q.total * shift if S.has_shift else product * scale
    product *= q.factor
    if C.copies > 1:
        product = for_each_copy(sum_copies(product, C)[None, :, :], C)
    return product * (call.term.scale * S.decoders[0].unit)


@triton.jit
def multiply_in_pieces(call: Call, q_starts: tl.tensor, place: Place, C: tl.constexpr) -> tl.tensor:
    """`multiply` for plain caches, on cards whose registers cannot hold a tile of whole heads."""
    ptr, stride = call.ptr, call.stride
    k_starts = head_starts(stride.k, place, C.k.vector)
    product = tl.full([C.block_m, C.block_n], 0.0, tl.float32)
    for first in tl.range(0, C.k.dim, C.block_k, num_stages=1):
        q = load_heads(ptr.q, q_starts, stride.q[3], C.k.dim, C.block_k, first)
        k = load_heads(ptr.k, k_starts, stride.k[3], C.k.dim, C.block_k, first)
        product = tl.dot(q, k.T, product, input_precision="ieee")
    return product * call.term.scale
