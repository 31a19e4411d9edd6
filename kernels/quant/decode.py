"""Decodes quantised codes to exact fp16 operands, with bit operations instead of conversions.

A cache is loaded as 16-bit words, which reach the matrix units in the same layout as fp16 elements.
*Plane* p is the p-th code of every word, so elements p, p + planes, ... of a head. Each plane gets
its own dot product, so the loop shuffles nothing.
"""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def _decode(words: tl.tensor, D: tl.constexpr) -> tl.tensor:
    if D.ptx is not None:
        x = tl.inline_asm_elementwise(D.ptx, "=r,r", [words], tl.float16, is_pure=True, pack=2)
    else:
        bits = tl.full(words.shape, D.flip, tl.uint16)
        for move in tl.static_range(len(D.moves)):
            bits ^= _moved(words, D.moves[move][0], D.moves[move][1])
        x = bits.to(tl.float16, bitcast=True)

    if D.nan == 0x8000:
        x = tl.where(x.to(tl.uint16, bitcast=True) == 0x8000, float("nan"), x)
    elif D.nan:
        x += (x * 36864.0) * 0.0  # Only NaN codes, which decode to +-1.875, overflow: inf * 0.
    if D.zero != 0:
        x -= D.zero
    return x if D.multiplier == 1 else x * D.multiplier


@triton.jit
def _moved(words: tl.tensor, DISTANCE: tl.constexpr, MASK: tl.constexpr) -> tl.tensor:
    return (words << DISTANCE if DISTANCE > 0 else words >> -DISTANCE) & MASK


@triton.jit
def operand(words: tl.tensor, PLANE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Decodes one plane to value / `Decoder.unit`. An unquantised cache's words pass through."""
    if S.is_plain:
        return words
    else:
        D: tl.constexpr = S.decoders[PLANE]
        plane = _decode(words.to(tl.uint16), D)
        return plane.to(tl.float32) if S.is_fp32 else plane


@triton.jit
def split_planes(x: tl.tensor, PLANES: tl.constexpr) -> Any:
    if PLANES == 1:
        return (x,)
    else:
        even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
        if PLANES == 2:
            return even, odd
        else:
            first, third = tl.split(tl.reshape(even, [x.shape[0], x.shape[1] // 4, 2]))
            second, fourth = tl.split(tl.reshape(odd, [x.shape[0], x.shape[1] // 4, 2]))
            return first, second, third, fourth


@triton.jit
def join_planes(planes: tl.tuple) -> tl.tensor:
    if len(planes) == 1:
        return planes[0]
    elif len(planes) == 2:
        return tl.interleave(planes[0], planes[1])
    else:
        even, odd = tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3])
        return tl.interleave(even, odd)


@triton.jit
def from_e8m0(byte: tl.tensor) -> tl.tensor:
    power = as_fp32(tl.maximum(byte << 23, 1 << 22))
    return power * 0.0 + power  # Byte 255 means NaN but decodes to inf, and inf * 0 is NaN.


@triton.jit
def as_fp32(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)
