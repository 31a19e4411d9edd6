"""Q @ K.T for one tile, for plain and quantised caches."""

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
    """Q's operand in each dot product: the planes of the head's block, then those of its tail."""
    q_scale: Any
    """The power of two that scales each row into fp16's range."""
    q_sum: Any
    """sum(q) of each row, since q . (code * scale + shift) = scale * (q . code) + shift * q_sum."""
    descale: Any
    """K's per-head scale / `q_scale`."""


@triton.jit
def _prescaled(q: tl.tensor, q_scale: tl.tensor, first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    S: tl.constexpr = C.k
    q = q.to(tl.float32) * q_scale
    return tl.where(is_own_group(q.shape[1], first, S, C), q, 0.0) if C.copies > 1 else q


@triton.jit
def _planes(q: tl.tensor, q_scale: tl.tensor, first: tl.tensor, C: tl.constexpr) -> Any:
    """Splits `q`, which starts at head element `first`, into an operand for each plane of K."""
    S: tl.constexpr = C.k
    if S.is_plain and C.copies == 1:
        return (q,)
    else:
        dtype: tl.constexpr = q.dtype if S.is_plain or S.is_fp32 else tl.float16
        split, planes = split_planes(_prescaled(q, q_scale, first, C), S.planes), ()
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

    q_scale, q_sum, descale = 1.0, 0.0, 1.0
    if not S.is_plain:
        largest = tl.max(tl.abs(block.to(tl.float32)), 1)
        if S.tail:
            largest = tl.maximum(largest, tl.max(tl.abs(tail.to(tl.float32)), 1))
        # Scale each row's max to just under 2 ** 15. A power of two adds no rounding error.
        exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15)[:, None] - 14
        q_scale = as_fp32((254 - exponent) << 23)
        descale = as_fp32(exponent << 23) * head_scale(ptr.k_scales, stride.k_scales, kv_head, S)
        q_sum = tl.sum(_prescaled(block, q_scale, 0, C), 1)[:, None]
        if S.tail:
            q_sum += tl.sum(_prescaled(tail, q_scale, S.block, C), 1)[:, None]

    planes = _planes(block, q_scale, 0, C)
    if S.tail:
        planes += _planes(tail, q_scale, S.block, C)
    return Queries(planes, q_scale, q_sum / S.decoders[0].unit, descale)


@triton.jit
def load_keys(args: Args, place: Place, C: tl.constexpr) -> Any:
    """Loads a tile of K as a tuple of words: each head's block, then its tail if it has one."""
    S: tl.constexpr = C.k
    words = (load_words(args.ptr.k, args.stride.k, place, 0, S.block, S),)
    if S.tail:
        words += (load_words(args.ptr.k, args.stride.k, place, S.block, S.tail, S),)
    return words


@triton.jit
def _add_products(acc: tl.tensor, planes: tl.tuple, words: tl.tuple, C: tl.constexpr) -> tl.tensor:
    S: tl.constexpr = C.k
    for piece in tl.static_range(len(planes)):
        k = operand(words[piece // S.planes], piece % S.planes, S)
        if C.transposed:
            acc = tl.dot(k, planes[piece].T, acc.T).T
        else:
            acc = tl.dot(planes[piece], k.T, acc, input_precision="ieee")
    return acc


@triton.jit
def _descaled(args: Args, q: Queries, dot: tl.tensor, place: Place, C: tl.constexpr) -> tl.tensor:
    """Turns Q @ codes.T into Q @ K.T * softmax scale."""
    S: tl.constexpr = C.k
    if S.per_token:
        scale, shift = token_scales(args.ptr.k_scales, args.stride.k_scales, place, S, C)
        dot = dot * scale + q.q_sum * shift if S.has_shift else dot * scale
    dot *= q.descale
    if C.copies > 1:
        dot = for_each_copy(sum_copies(dot, C)[None, :, :], C)
    return dot * (args.term.scale * S.decoders[0].unit)


@triton.jit
def multiply(args: Args, q: Queries, words: tl.tuple, place: Place, C: tl.constexpr) -> tl.tensor:
    product = tl.full([C.block_m, C.block_n], 0.0, tl.float32)
    return _descaled(args, q, _add_products(product, q.planes, words, C), place, C)


@triton.jit
def multiply_in_pieces(
    args: Args, q: Queries, q_starts: tl.tensor, place: Place, C: tl.constexpr
) -> tl.tensor:
    """`multiply`, `block_k` elements at a time, where a tile of whole heads overflows registers."""
    S: tl.constexpr = C.k
    WORDS: tl.constexpr = C.block_k // S.planes
    ptr, stride = args.ptr, args.stride
    k_starts = head_starts(stride.k, place, S.vector)
    product = tl.full([C.block_m, C.block_n], 0.0, tl.float32)
    for word in tl.range(0, S.dim // S.planes, WORDS, num_stages=1):
        piece = load_heads(ptr.q, q_starts, stride.q[3], S.dim, C.block_k, word * S.planes)
        words = load_heads(ptr.k, k_starts, stride.k[3], S.dim // S.planes, WORDS, word)
        planes = _planes(piece, q.q_scale, word * S.planes, C)
        product = _add_products(product, planes, (words,), C)
    return _descaled(args, q, product, place, C)
