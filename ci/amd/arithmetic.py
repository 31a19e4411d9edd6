"""What each vector instruction computes in one lane, as a function of NumPy arrays.

A result may be wider than its instruction's type: writing it to a register rounds or wraps it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .wave import Array

Function = Callable[..., Any]


def flushed(x: Array, dtype: Any = np.float32) -> Any:
    """`x` with zeros in place of the values that are subnormal in `dtype`."""
    return np.where(np.abs(x) < np.finfo(dtype).tiny, x * 0, x)


def bf16_values(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def fma(a: Array, b: Array, c: Array) -> Any:
    return a.astype(np.float64) * b + c  # The product of two fp32 is exact in fp64.


def saturated(x: Array, dtype: np.dtype[Any]) -> Any:
    """A number as an integer: truncated and clamped, with 0 for a NaN."""
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(np.trunc(x.astype(np.float64))), limits.min, limits.max)


def bitop3(truth_table: int) -> Function:
    def apply(a: Array, b: Array, c: Array) -> Any:
        terms = [
            (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            for row in range(8)
            if truth_table >> row & 1
        ]
        return functools.reduce(operator.or_, terms)

    return apply


def _bf16_bits(x: Array) -> Any:
    bits = x.view(np.uint32)
    return np.where(np.isnan(x), np.uint32(0x7FC0), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _f16_bits(x: Array) -> Array:
    return x.astype(np.float16).view(np.uint16).astype(np.uint32)


def _f16_bits_towards_zero(x: Array) -> Any:
    return _f16_bits(x) - (np.abs(x.astype(np.float16).astype(np.float32)) > np.abs(x))


def _pack(to_bits: Function) -> Function:
    return lambda low, high: to_bits(low) | to_bits(high) << 16


def _count(x: Array) -> Any:
    """A shift count, which wraps at the type's width."""
    return x & (8 * x.itemsize - 1)


def _u24(x: Array) -> Any:
    return (x & 0xFFFFFF).astype(np.int64)


def _i24(x: Array) -> Any:
    return (x.view(np.int32) << 8 >> 8).astype(np.int64)


def _joined(high: Array, low: Array) -> Any:
    return high.astype(np.uint64) << 32 | low


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Any:
    """Selectors 0 to 7 pick a byte, 8 to 11 spread a half's sign, 12 gives 0 and the rest 255."""
    source = _joined(high, low)
    result: Array = np.zeros(1, np.uint64)
    for shift in range(0, 32, 8):
        selector = (selectors >> shift & 255).astype(np.uint64)
        picked = source >> (selector & 7) * 8 & 255
        sign = source >> ((selector & 3) * 16 + 15) & 1
        fill = np.where(selector < 12, sign, selector > 12) * 255
        result = result | np.where(selector < 8, picked, fill) << shift
    return result


def _bit_field(x: Array, offset: Array, width: Array) -> Any:
    offset, width = (offset & 31).astype(np.int64), (width & 31).astype(np.int64)
    field = x.astype(np.int64) >> offset & ((1 << width) - 1)
    if x.dtype.kind == "u":
        return field
    return field - ((field >> np.maximum(width - 1, 0) & 1) << width)


def _leading_zeros(x: Array) -> Any:
    return np.where(x == 0, -1, 32 - np.frexp(x.astype(np.float64))[1])


def _median(a: Array, b: Array, c: Array) -> Any:
    low, high = np.fmin(a, b), np.fmax(a, b)
    has_nan = np.isnan(a) | np.isnan(b) | np.isnan(c)
    return np.where(has_nan, np.fmin(low, c), np.fmax(low, np.fmin(high, c)))


def _reciprocal(x: Array) -> Any:
    return flushed(1 / flushed(x))


def _dot2_f16(a: Array, b: Array, c: Array) -> Any:
    def half(x: Array, shift: int) -> Any:
        return (x >> shift).astype(np.uint16).view(np.float16).astype(np.float64)

    return half(a, 0) * half(b, 0) + half(a, 16) * half(b, 16) + c


def _is_in_class(x: Array, classes: Array) -> Any:
    """The bits of `classes` run from the two NaNs, through -inf and the zeros, to +inf."""
    size = np.abs(x)
    rank = np.select([size == 0, size < np.finfo(x.dtype).tiny, size < np.inf], [0, 1, 2], 3)
    bit = np.where(np.isnan(x), 1, np.where(np.signbit(x), 5 - rank, 6 + rank))
    return (classes >> bit & 1) != 0


def _chained(first: Function, second: Function) -> Function:
    return lambda a, b, c: second(first(a, b), c)


def _negated(test: Function) -> Function:
    return lambda a, b: np.logical_not(test(a, b))


UNIFORM: dict[str, Function] = {
    **dict.fromkeys(("mov", "accvgpr_read", "accvgpr_write", "accvgpr_mov"), lambda a: a),
    "not": operator.inv,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "xnor": lambda a, b: ~(a ^ b),
    "or3": lambda a, b, c: a | b | c,
    "xor3": lambda a, b, c: a ^ b ^ c,
    "and_or": lambda a, b, c: a & b | c,
    "bfi": lambda mask, a, b: mask & a | ~mask & b,
    "bfe": _bit_field,
    "perm": _permute_bytes,
    "bfrev": lambda a: np.array([int(f"{x:032b}"[::-1], 2) for x in a]),
    "bcnt_u32": lambda a, b: np.bitwise_count(a) + b,
    "ffbh": _leading_zeros,
    "clz_i32": _leading_zeros,
    "alignbit": lambda high, low, count: _joined(high, low) >> _count(count),
    "lshlrev": lambda count, a: a << _count(count),
    "lshrrev": lambda count, a: a >> _count(count),
    "ashrrev": lambda count, a: a >> _count(count),
    "lshl_or": lambda a, count, b: a << _count(count) | b,
    "lshl_add": lambda a, count, b: (a << _count(count)) + b,
    "add_lshl": lambda a, b, count: (a + b) << _count(count),
    "add": operator.add,
    "add3": lambda a, b, c: a + b + c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "sub": operator.sub,
    "subrev": lambda a, b: b - a,
    "mul": operator.mul,
    "mul_lo": operator.mul,
    "mul_hi": lambda a, b: a.astype(np.int64) * b >> 32,
    **dict.fromkeys(("mad", "mad_legacy", "mac", "madak", "madmk"), lambda a, b, c: a * b + c),
    **dict.fromkeys(("fma", "fmac", "fmaak", "fmamk"), fma),
    # `max` and `min` ignore a NaN, and `maximum` and `minimum` return it.
    "max": np.fmax,
    "min": np.fmin,
    "max3": _chained(np.fmax, np.fmax),
    "min3": _chained(np.fmin, np.fmin),
    "maxmin": _chained(np.fmax, np.fmin),
    "minmax": _chained(np.fmin, np.fmax),
    "med3": _median,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "maximum3": _chained(np.maximum, np.maximum),
    "minimum3": _chained(np.minimum, np.minimum),
    "maximumminimum": _chained(np.maximum, np.minimum),
    "minimummaximum": _chained(np.minimum, np.maximum),
    "trunc": np.trunc,
    "floor": np.floor,
    "ceil": np.ceil,
    "rndne": np.rint,
    "frexp_mant": lambda a: np.frexp(a)[0],
    # These are correctly rounded, where the hardware may be off by one unit in the last place.
    "exp": lambda a: flushed(np.exp2(a.astype(np.float64))),
    "log": lambda a: np.log2(flushed(a).astype(np.float64)),
    "sqrt": np.sqrt,
    "rcp": _reciprocal,
    "rcp_iflag": _reciprocal,
    # The steps of a division end in the IEEE quotient, so the last step just divides.
    "div_fmas": fma,
    "div_fixup": lambda estimate, denominator, numerator: numerator / denominator,
}
"""By mnemonic without its type, which is that of the result and of every operand."""

MIXED: dict[str, tuple[str, Function]] = {
    "lshlrev_b64": ("b64 b32 b64", lambda count, a: a << (count & 63)),
    "lshrrev_b64": ("b64 b32 b64", lambda count, a: a >> (count & 63)),
    "ashrrev_i64": ("i64 b32 i64", lambda count, a: a >> (count & 63)),
    "lshl_add_u64": ("b64 b64 b32 b64", lambda a, count, b: (a << (count & 7)) + b),
    "mul_u32_u24": ("b32 b32 b32", lambda a, b: _u24(a) * _u24(b)),
    "mul_i32_i24": ("b32 b32 b32", lambda a, b: _i24(a) * _i24(b)),
    "mul_hi_u32_u24": ("b32 b32 b32", lambda a, b: _u24(a) * _u24(b) >> 32),
    "mul_hi_i32_i24": ("b32 b32 b32", lambda a, b: _i24(a) * _i24(b) >> 32),
    "mad_u32_u24": ("b32 b32 b32 b32", lambda a, b, c: _u24(a) * _u24(b) + c),
    "mad_i32_i24": ("b32 b32 b32 b32", lambda a, b, c: _i24(a) * _i24(b) + c),
    "mad_u32_u16": ("u32 u16 u16 u32", lambda a, b, c: a.astype(np.uint32) * b + c),
    "mad_i32_i16": ("i32 i16 i16 i32", lambda a, b, c: a.astype(np.int32) * b + c),
    **dict.fromkeys(("dot2_f32_f16", "dot2acc_f32_f16"), ("f32 b32 b32 f32", _dot2_f16)),
    "ldexp_f32": ("f32 f32 i32", np.ldexp),
    "frexp_exp_i32_f32": ("i32 f32", lambda a: np.frexp(a)[1]),
    "pack_b32_f16": ("b32 f16 f16", _pack(_f16_bits)),
    "cvt_pk_f16_f32": ("b32 f32 f32", _pack(_f16_bits)),
    "cvt_pk_bf16_f32": ("b32 f32 f32", _pack(_bf16_bits)),
    "cvt_pkrtz_f16_f32": ("b32 f32 f32", _pack(_f16_bits_towards_zero)),
    "cvt_pk_rtz_f16_f32": ("b32 f32 f32", _pack(_f16_bits_towards_zero)),
    "cvt_f32_bf16": ("f32 b16", bf16_values),
    "cvt_f32_ubyte0": ("f32 b32", lambda a: a & 255),
    "cvt_f32_ubyte1": ("f32 b32", lambda a: a >> 8 & 255),
    "cvt_f32_ubyte2": ("f32 b32", lambda a: a >> 16 & 255),
    "cvt_f32_ubyte3": ("f32 b32", lambda a: a >> 24),
}
"""By whole mnemonic, with the types of the result and of each operand."""

_ORDERED: dict[str, Function] = {
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "lg": lambda a, b: (a < b) | (a > b),
}
COMPARISONS: dict[str, Function] = {
    **_ORDERED,
    **{f"n{name}": _negated(test) for name, test in _ORDERED.items()},
    "eq": operator.eq,
    "ne": operator.ne,
    "neq": operator.ne,
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
    "class": _is_in_class,
}
