"""The online softmax: a running state, updated with tiles of keys or merged with other states."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_HUGE = tl.constexpr(2.0**24)
_LOWEST = tl.constexpr(-3.4028234663852886e38)


class State(NamedTuple):
    """Attention over the keys seen so far: the output is `acc / row_sum`.

    `row_max` and `row_sum` stay separate, and in base e, until the end. With a bias of `finfo.min`,
    an LSE would lose log(row_sum) to rounding, and a row max in base 2 would overflow.
    """

    row_max: Any
    row_sum: Any
    acc: Any


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)  # tl.exp spends three more instructions on subnormals.


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> State:
    row_max = tl.full([ROWS], float("-inf"), tl.float32)
    return State(row_max, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32))


@triton.jit
def update_max(old: tl.tensor, candidate: tl.tensor) -> Any:
    """The new row max, the row max with 0 for -inf, and the factor that rescales the old sums."""
    row_max = tl.maximum(old, candidate)
    safe_max = tl.where(row_max == float("-inf"), 0.0, row_max)
    return row_max, safe_max, exp(old - safe_max)


@triton.jit
def _power_of_2_above(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def base2_step(old_max: tl.tensor, products: tl.tensor, scale: tl.tensor) -> Any:
    """A softmax step on `products * scale`, with one FMA and one exp2 for each weight.

    Returns the new row max, the weights, and the factor that rescales the old sums. The row max is
    in base 2, until `base_e_max`. `scale` must be positive.

    The FMA does not round `product * gain`, but the row max is rounded, so the largest weight is
    2^(rounding error). Beyond `_HUGE` that could overflow, so such rows round `gain` up to a power
    of two, which makes the row max exact. Their scores are 2 or more apart in any case.
    """
    gain = tl.cast(scale, tl.float32) * LOG2_E
    exact_gain, top = _power_of_2_above(gain), tl.max(products, 1)
    row_gain = tl.where(tl.abs(tl.maximum(old_max, top * gain)) < _HUGE, gain, exact_gain)
    row_max = tl.maximum(old_max, top * row_gain)
    safe_max = tl.maximum(row_max, _LOWEST)
    weights = tl.exp2(products * row_gain[:, None] - safe_max[:, None])
    return row_max, weights, tl.exp2(old_max - safe_max)


@triton.jit
def base_e_max(row_max: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Converts `base2_step`'s row max for a `State`."""
    scale = tl.cast(scale, tl.float32)
    return row_max * tl.where(
        tl.abs(row_max) < _HUGE, 1 / LOG2_E, scale / _power_of_2_above(scale * LOG2_E)
    )


@triton.jit
def lse_for_weights(lse: tl.tensor, IN_BASE_2: tl.constexpr) -> tl.tensor:
    """An LSE from which to rebuild the weights. A row with no keys gets infinity, and weights of 0.

    In base 2, for `weights_from_lse`, a huge LSE is lowered by more than its rounding error, so
    that the row's largest weight reaches the limit of 1 there.
    """
    lse = tl.where(lse == float("-inf"), float("inf"), lse)
    if IN_BASE_2:
        lse *= LOG2_E
        lse *= tl.where(tl.abs(lse) < _HUGE / 4, 1.0, tl.where(lse > 0, 1 - 2**-21, 1 + 2**-21))
    return lse


@triton.jit
def weights_from_lse(products: tl.tensor, scale: tl.tensor, lse: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.minimum(products * (scale * LOG2_E) - lse, 0.0))


@triton.jit
def begin_tiles(ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr) -> State:
    """`row_sum` keeps a column per key until `end_tiles`, so the loop has no cross-warp sum."""
    state = empty_state(ROWS, WIDTH)
    return State(state.row_max, tl.zeros([ROWS, KEYS], tl.float32), state.acc)


@triton.jit
def fold_tile(state: State, scores: tl.tensor, v: tl.tensor) -> State:
    row_max, safe_max, rescale = update_max(state.row_max, tl.max(scores, 1))
    weights = exp(scores - safe_max[:, None])
    acc = tl.dot(weights.to(v.dtype), v, state.acc * rescale[:, None], input_precision="ieee")
    return State(row_max, state.row_sum * rescale[:, None] + weights, acc)


@triton.jit
def end_tiles(state: State) -> State:
    return State(state.row_max, tl.sum(state.row_sum, 1), state.acc)


@triton.jit
def fold_states(state: State, others: State) -> State:
    """Merges `others`, which are stacked along axis 1, into `state`."""
    row_max, safe_max, rescale = update_max(state.row_max, tl.max(others.row_max, 1))
    weights = exp(others.row_max - safe_max[:, None])
    row_sum = state.row_sum * rescale + tl.sum(others.row_sum * weights, 1)
    acc = state.acc * rescale[:, None] + tl.sum(others.acc * weights[:, :, None], 1)
    return State(row_max, row_sum, acc)


@triton.jit
def fold_result(state: State, out: tl.tensor, lse: tl.tensor) -> State:
    """Merges the output and LSE of attention over other keys into `state`."""
    row_max, safe_max, rescale = update_max(state.row_max, lse)
    weight = exp(lse - safe_max)
    acc = state.acc * rescale[:, None] + out * weight[:, None]
    return State(row_max, state.row_sum * rescale + weight, acc)


@triton.jit
def fold_sink(state: State, logit: tl.tensor) -> State:
    """Adds an attention sink: one more score per row, with a zero value vector."""
    row_max, safe_max, rescale = update_max(state.row_max, logit)
    row_sum = state.row_sum * rescale + exp(logit - safe_max)
    return State(row_max, row_sum, state.acc * rescale[:, None])


@triton.jit
def normalise(state: State) -> Any:
    """The output and the LSE: 0 and -inf for a row that saw no key."""
    inverse = tl.where(state.row_sum == 0.0, 0.0, 1.0 / state.row_sum)
    return state.acc * inverse[:, None], state.row_max + tl.log(state.row_sum)
