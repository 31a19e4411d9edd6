"""The online softmax over quantised V."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.memory import Place
from ..quant.decode import as_fp32, join_planes, operand
from .addressing import load_words
from .arguments import Args
from .scales import head_scale, is_own_group, sum_copies, token_scales
from .softmax import State, exp, update_max

_HEADROOM = tl.constexpr(14)
_MIN_P_MAX = tl.constexpr(2.0**-110)  # Keeps `_gain` finite.
_MIN_P_PER_SHIFT = tl.constexpr(2.0**-60)  # Keeps a shift finite where the scale is 0.


class Sums(NamedTuple):
    """A softmax `State` with `acc = planes * Decoder.unit / _gain(p_max)`.

    A softmax weight times V's scale may be far outside fp16's range. `p_max` is the running max of
    such products, and `_gain` brings them into range before the dot product.
    """

    row_max: Any
    row_sum: Any
    planes: Any
    p_max: Any


@triton.jit
def _exponent_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) & 0x7F800000


@triton.jit
def _gain(p_max: tl.tensor) -> tl.tensor:
    """The factor that takes `p_max` to [2^14, 2^15). A power of two, so no tile adds a rounding."""
    return as_fp32((_exponent_bits(p_max) ^ 0x7F800000) + ((_HEADROOM - 1) << 23))


@triton.jit
def _over_gain(p_max: tl.tensor) -> tl.tensor:
    return as_fp32(_exponent_bits(p_max) - (_HEADROOM << 23))


@triton.jit
def load_values(args: Args, place: Place, in_range: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A tile of V's words: `[keys, words]`, or the reverse if `C.transposed`."""
    S: tl.constexpr = C.v
    # Slots past the end re-read the last value with weight 0. e5m2 can hold infinity, and 0 * inf
    # is NaN, so mask them.
    mask = in_range[:, None] if S.has_infinity else None
    return load_words(args.ptr.v, args.stride.v, place, 0, S.block, S, mask, C.transposed)


@triton.jit
def begin_codes(C: tl.constexpr) -> Sums:
    S: tl.constexpr = C.v
    planes = ()
    for _ in tl.static_range(len(S.decoders)):
        planes += (tl.full([C.block_m, S.block // S.planes], 0.0, tl.float32),)
    zero = tl.full([C.block_m], 0.0, tl.float32)
    return Sums(zero - float("inf"), zero, planes, zero + (_MIN_P_MAX if S.per_token else 1.0))


@triton.jit
def fold_codes(
    args: Args, sums: Sums, scores: tl.tensor, words: tl.tensor, place: Place, C: tl.constexpr
) -> Sums:
    S: tl.constexpr = C.v
    row_max, safe_max, rescale = update_max(sums.row_max, tl.max(scores, 1))
    weights = exp(scores - safe_max[:, None])
    row_sum, p_max = sums.row_sum * rescale + tl.sum(weights, 1), sums.p_max
    if S.per_token:
        scale, key_shift = token_scales(args.ptr.v_scales, args.stride.v_scales, place, S, C)
        p_max = tl.maximum(p_max * rescale, _MIN_P_MAX)
        if S.has_shift:
            shift = tl.sum(weights * key_shift, 1)
            p_max = tl.maximum(p_max, tl.abs(shift) * _MIN_P_PER_SHIFT)
        weights *= scale
        p_max = tl.maximum(p_max, tl.max(tl.abs(weights), 1))
        rescale = rescale * _over_gain(sums.p_max) * _gain(p_max)
        weights *= _gain(p_max)[:, None]
    else:
        weights *= 2.0**_HEADROOM

    planes = ()
    for plane in tl.static_range(len(sums.planes)):
        v, acc = operand(words, plane, S), sums.planes[plane] * rescale[:, None]
        if S.has_shift:
            # Matrix units truncate, so a long sum of unsigned codes drifts low. Adding each tile's
            # shift at once keeps the sum as small as the result, and its drift too.
            acc += (shift * _gain(p_max) * (1 / S.decoders[plane].unit))[:, None]
        if C.transposed:
            acc = tl.dot(v, weights.to(v.dtype).T, acc.T).T
        else:
            acc = tl.dot(weights.to(v.dtype), v, acc, input_precision="ieee")
        planes += (acc,)
    return Sums(row_max, row_sum, planes, p_max)


@triton.jit
def end_codes(args: Args, sums: Sums, kv_head: tl.tensor, C: tl.constexpr) -> State:
    S: tl.constexpr = C.v
    scale = _over_gain(sums.p_max) * head_scale(args.ptr.v_scales, args.stride.v_scales, kv_head, S)
    planes = ()
    for plane in tl.static_range(len(sums.planes)):
        planes += (sums.planes[plane] * S.decoders[plane].unit * scale[:, None],)
    return State(sums.row_max, sums.row_sum, join_planes(planes))


@triton.jit
def join_copies(state: State, C: tl.constexpr) -> State:
    """Takes each group of the output from its own row copy. Copies share a row max and row sum."""
    S: tl.constexpr = C.v
    acc = sum_copies(tl.where(is_own_group(S.block, 0, S, C), state.acc, 0.0), C)
    row_max = tl.max(tl.reshape(state.row_max, [C.copies, C.block_m // C.copies]), 0)
    row_sum = tl.max(tl.reshape(state.row_sum, [C.copies, C.block_m // C.copies]), 0)
    return State(row_max, row_sum, acc)
