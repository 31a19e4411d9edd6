"""A quantised cache's scales, applied to scores and softmax weights, never to a tile of K or V.

Scaling a score needs a single scale per key. If a head has several quantisation groups, each query
row gets a *copy* per group, which sees only that group's elements. The copies fill tile rows that
would be padding in a decode step.
"""

from typing import Any

import triton
import triton.language as tl

from accel._quant.formats import BF16_PAIRS, E8M0, FP16_PAIRS
from ..common.memory import Place, offset, token_offsets
from ..quant.decode import as_fp32, from_e8m0

_BF16_PAIRS, _FP16_PAIRS, _E8M0 = map(tl.constexpr, (BF16_PAIRS, FP16_PAIRS, E8M0))


@triton.jit
def is_own_group(WIDTH: tl.constexpr, first: tl.tensor, S: tl.constexpr, C: tl.constexpr) -> Any:
    """`[block_m, WIDTH]`: whether head element `first + column` is in the row copy's group."""
    copy = tl.arange(0, C.block_m) // (C.block_m // C.copies)
    return copy[:, None] == (first + tl.arange(0, WIDTH))[None, :] // (S.dim // S.groups)


@triton.jit
def sum_copies(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(x, [C.copies, C.block_m // C.copies, x.shape[1]]), 0)


@triton.jit
def for_each_copy(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Broadcasts `[copies or 1, rows or 1, n]` to `[block_m, n]`."""
    whole = tl.broadcast_to(x, [C.copies, C.block_m // C.copies, x.shape[2]])
    return tl.reshape(whole, [C.block_m, x.shape[2]])


@triton.jit
def head_scale(scales: tl.tensor, stride: tl.tuple, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.per_head:
        return tl.load(scales + offset(head, stride[2]))
    else:
        return tl.full([], 1.0, tl.float32)


@triton.jit
def token_scales(
    scales: tl.tensor, stride: tl.tuple, place: Place, S: tl.constexpr, C: tl.constexpr
) -> Any:
    """The scale and the shift of each key. Both broadcast to `[block_m, block_n]`."""
    address = (scales + token_offsets(stride, place))[None, :]
    group = 0
    if S.groups > 1:
        group = tl.minimum(tl.arange(0, C.copies), S.groups - 1)[:, None]
        if S.groups > S.scales_per_word:
            address += offset(group // S.scales_per_word, stride[3])
    word = tl.load(address)
    if S.scales == _E8M0:
        word = word.to(tl.uint32) >> (group % S.scales_per_word * 8)
    if S.groups > 1:
        word = for_each_copy(word[:, None, :], C)

    if S.scales == _BF16_PAIRS:
        return as_fp32(word << 16), as_fp32(word & 0xFFFF0000)
    elif S.scales == _FP16_PAIRS:
        return _fp16_in(word), _fp16_in(word >> 16)
    elif S.scales == _E8M0:
        return from_e8m0(word & 0xFF), 0.0
    else:
        return word, 0.0


@triton.jit
def _fp16_in(word: tl.tensor) -> tl.tensor:
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
