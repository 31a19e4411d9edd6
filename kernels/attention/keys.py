"""The product of a tile's queries and its keys, for every kind of cache."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.memory import Place, head_starts, load_heads
from ..quant.decode import as_fp32, operand, split_planes
from .addressing import load_words
from .arguments import Args
from .scales import for_each_copy, head_scale, is_own_group, sum_copies, token_scales


class Queries(NamedTuple):
    planes: Any
    """The first operand of each product: the planes of the head's block, then of its tail."""
    shrink: Any
    """The power of two that brought each row into fp16's range."""
    q_sum: Any
    """The sum of each row, which a key's shift multiplies."""
    factor: Any
    """Undoes `shrink`, and applies the head's scale."""


@triton.jit
def _masked(q: tl.tensor, shrink: tl.tensor, first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    S: tl.constexpr = C.k
    q = q.to(tl.float32) * shrink
    return tl.where(is_own_group(q.shape[1], first, S, C), q, 0.0) if C.copies > 1 else q


@triton.jit
def _planes(q: tl.tensor, shrink: tl.tensor, first: tl.tensor, C: tl.constexpr) -> Any:
    """Elements of the queries, from `first`, as operands for the planes of the keys."""
    S: tl.constexpr = C.k
    if S.is_plain and C.copies == 1:
        return (q,)
    else:
        dtype: tl.constexpr = q.dtype if S.is_plain or S.is_fp32 else tl.float16
        split, planes = split_planes(_masked(q, shrink, first, C), S.planes), ()
        for plane in tl.static_range(len(split)):
            planes += ((split[plane] * (S.decoders[plane].unit / S.decoders[0].unit)).to(dtype),)
        return planes


@triton.jit
def load_queries(args: Args, starts: tl.tensor, kv_head: tl.tensor, C: tl.constexpr) -> Queries:
    S: tl.constexpr = C.k
    ptr, stride = args.ptr, args.stride
    block = load_heads(ptr.q, starts, stride.q[3], S.dim, S.block)
    if S.tail:
        tail = load_heads(ptr.q, starts, stride.q[3], S.dim, S.tail, S.block)

    shrink, q_sum, factor = 1.0, 0.0, 1.0
    if not S.is_plain:
        largest = tl.max(tl.abs(block.to(tl.float32)), 1)
        if S.tail:
            largest = tl.maximum(largest, tl.max(tl.abs(tail.to(tl.float32)), 1))
        # A power of two scales a row exactly, to just under 2 ** 15.
        exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15)[:, None] - 14
        shrink = as_fp32((254 - exponent) << 23)
        factor = as_fp32(exponent << 23) * head_scale(ptr.k_scales, stride.k_scales, kv_head, S)
        q_sum = tl.sum(_masked(block, shrink, 0, C), 1)[:, None]
        if S.tail:
            q_sum += tl.sum(_masked(tail, shrink, S.block, C), 1)[:, None]

    planes = _planes(block, shrink, 0, C)
    if S.tail:
        planes += _planes(tail, shrink, S.block, C)
    return Queries(planes, shrink, q_sum / S.decoders[0].unit, factor)


@triton.jit
def load_keys(args: Args, place: Place, C: tl.constexpr) -> Any:
    """The words of each head's block, and of its tail if it has one."""
    S: tl.constexpr = C.k
    words = (load_words(args.ptr.k, args.stride.k, place, 0, S.block, S),)
    if S.tail:
        words += (load_words(args.ptr.k, args.stride.k, place, S.block, S.tail, S),)
    return words


@triton.jit
def _add_products(
    product: tl.tensor, planes: tl.tuple, words: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    for piece in tl.static_range(len(planes)):
        k = operand(words[piece // S.planes], piece % S.planes, S)
        product = tl.dot(planes[piece], k.T, product, input_precision="ieee")
    return product


@triton.jit
def _scaled(args: Args, q: Queries, product: tl.tensor, place: Place, C: tl.constexpr) -> tl.tensor:
    """From the product with the codes to that with the keys, times the call's scale."""
    S: tl.constexpr = C.k
    if S.per_token:
        scale, shift = token_scales(args.ptr.k_scales, args.stride.k_scales, place, S, C)
        product = product * scale + q.q_sum * shift if S.has_shift else product * scale
    product *= q.factor
    if C.copies > 1:
        product = for_each_copy(sum_copies(product, C)[None, :, :], C)
    return product * (args.term.scale * S.decoders[0].unit)


@triton.jit
def multiply(args: Args, q: Queries, words: tl.tuple, place: Place, C: tl.constexpr) -> tl.tensor:
    S: tl.constexpr = C.k
    product = tl.full([C.block_m, C.block_n], 0.0, tl.float32)
    return _scaled(args, q, _add_products(product, q.planes, words, S), place, C)


@triton.jit
def multiply_in_pieces(
    args: Args, q: Queries, q_starts: tl.tensor, place: Place, C: tl.constexpr
) -> tl.tensor:
    """`multiply` for cards whose registers cannot hold a tile of whole heads."""
    S: tl.constexpr = C.k
    WORDS: tl.constexpr = C.block_k // S.planes
    ptr, stride = args.ptr, args.stride
    k_starts = head_starts(stride.k, place, S.vector)
    product = tl.full([C.block_m, C.block_n], 0.0, tl.float32)
    for word in tl.range(0, S.dim // S.planes, WORDS, num_stages=1):
        piece = load_heads(ptr.q, q_starts, stride.q[3], S.dim, C.block_k, word * S.planes)
        words = load_heads(ptr.k, k_starts, stride.k[3], S.dim // S.planes, WORDS, word)
        product = _add_products(product, _planes(piece, q.shrink, word * S.planes, C), (words,), S)
    return _scaled(args, q, product, place, C)
