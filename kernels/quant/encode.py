"""Quantises fp32 to codes and scales, bit for bit as `accel._quant.codec` does, on every GPU.

Rounding uses bit operations, since GPUs differ in which formats they can convert to, and how.
"""

from typing import Any

import triton
import triton.language as tl

from .decode import as_fp32

_ROUNDER = tl.constexpr(1.5 * 2**23)  # x + _ROUNDER holds round(x) in its low mantissa bits.


@triton.jit
def saturate(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Clamps `x`, and lets NaN through."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    return _bits(x + _ROUNDER) - 0x4B400000


@triton.jit
def to_codes(x: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Encodes each element as one byte. Rounds to nearest, with ties to even, and saturates."""
    is_nan = x != x
    x = tl.where(is_nan, 0.0, saturate(x, E.least, E.largest))
    if E.mantissa == 0:
        return _nearest(x).to(tl.uint8)
    else:
        # Round |x| to whole ULPs of its binade. Rounding up may carry into the exponent.
        exponent = tl.maximum((_bits(tl.abs(x)) >> 23) - 127, 1 - E.bias)
        steps = _nearest(tl.abs(x) * as_fp32((127 + E.mantissa - exponent) << 23))
        code = ((exponent + E.bias - 1) << E.mantissa) + steps
        is_negative = _bits(x) < 0
        if E.nan == 0x80:  # This format's NaN takes the place of negative zero.
            is_negative &= code != 0
        return tl.where(is_nan, E.nan, code + is_negative * (1 << E.bits - 1)).to(tl.uint8)


@triton.jit
def _to_16_bits(x: tl.tensor, E: tl.constexpr) -> Any:
    """Rounds `x` to fp16 or bf16. Returns the 16 bits to store, and their value in fp32."""
    if E.scales == "fp16 pairs":
        half = x.to(tl.float16)
        return half.to(tl.uint16, bitcast=True).to(tl.uint32), half.to(tl.float32)
    else:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return bits, as_fp32(bits << 16)


@triton.jit
def fit_scales(x: tl.tensor, live: tl.tensor, E: tl.constexpr) -> Any:
    """Returns (x - shift) / scale and each group's scale word. `x` is [rows, groups, elements]."""
    has_nan = tl.max((x != x).to(tl.int32), 2) != 0
    if E.least == 0:
        lowest = tl.min(tl.where(live, x, float("inf")), 2) + 0.0  # Never -0.
        if E.scales == "bf16 pairs":  # Round down, or a narrow range could lie below its shift.
            lowest = as_fp32((_bits(lowest) + tl.where(lowest < 0, 0xFFFF, 0)) >> 16 << 16)
        shift_bits, shift = _to_16_bits(lowest, E)
        span = tl.max(tl.where(live, x, float("-inf")), 2) - shift
    else:
        span = tl.max(tl.abs(x), 2)
        shift_bits, shift = 0, tl.zeros_like(span)

    if E.scales == "e8m0":
        exponent = tl.maximum((_bits(span) >> 23) - E.top_exponent, 0)
        word = tl.where(has_nan, 255, exponent)
        inverse = tl.where(has_nan, float("nan"), as_fp32((254 - exponent) << 23))
        return x * inverse[:, :, None], word
    else:
        scale = tl.maximum(span * (1 / E.largest), E.least_scale)
        scale = tl.where(has_nan, float("nan"), scale)
        word = scale
        if E.has_shift:
            scale_bits, scale = _to_16_bits(scale, E)
            word = scale_bits | (shift_bits << 16)
        return tl.div_rn(x - shift[:, :, None], scale[:, :, None]), word
