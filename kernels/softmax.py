"""The online softmax, as a state that tiles of keys and other states fold into."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


class State(NamedTuple):
    """Attention over the keys seen so far: the output is `acc / total`.

    `peak` and `total` stay apart, and in natural units, until the end. A bias of `finfo.min` would
    swallow log(total) in an LSE, and overflow in base 2.
    """

    peak: Any
    total: Any
    acc: Any


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)  # tl.exp spends three more instructions on subnormals.


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> State:
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    return State(peak, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32))


@triton.jit
def raise_peak(old: tl.tensor, candidate: tl.tensor) -> Any:
    """The new peak, the same made safe to subtract, and the factor that rescales the old sums."""
    peak = tl.maximum(old, candidate)
    origin = tl.where(peak == float("-inf"), 0.0, peak)
    return peak, origin, exp(old - origin)


@triton.jit
def begin_tiles(ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr) -> State:
    """Until `end_tiles`, `total` has a column for each key, so that warps need not share it."""
    state = empty_state(ROWS, WIDTH)
    return State(state.peak, tl.zeros([ROWS, KEYS], tl.float32), state.acc)


@triton.jit
def fold_tile(state: State, scores: tl.tensor, v: tl.tensor) -> State:
    peak, origin, decay = raise_peak(state.peak, tl.max(scores, 1))
    weights = exp(scores - origin[:, None])
    acc = tl.dot(weights.to(v.dtype), v, state.acc * decay[:, None], input_precision="ieee")
    return State(peak, state.total * decay[:, None] + weights, acc)


@triton.jit
def end_tiles(state: State) -> State:
    return State(state.peak, tl.sum(state.total, 1), state.acc)


@triton.jit
def fold_states(state: State, others: State) -> State:
    """Folds in states that are stacked along axis 1."""
    peak, origin, decay = raise_peak(state.peak, tl.max(others.peak, 1))
    weights = exp(others.peak - origin[:, None])
    total = state.total * decay + tl.sum(others.total * weights, 1)
    acc = state.acc * decay[:, None] + tl.sum(others.acc * weights[:, :, None], 1)
    return State(peak, total, acc)


@triton.jit
def fold_sink(state: State, logit: tl.tensor) -> State:
    """Folds in one more score for each row, whose value is zero."""
    peak, origin, decay = raise_peak(state.peak, logit)
    return State(peak, state.total * decay + exp(logit - origin), state.acc * decay[:, None])


@triton.jit
def normalise(state: State) -> Any:
    """The output and the LSE: 0 and -inf for a row that saw no key."""
    inverse = tl.where(state.total == 0.0, 0.0, 1.0 / state.total)
    return state.acc * inverse[:, None], state.peak + tl.log(state.total)
