"""Merges the partial results of workers that share an item, in the same launch and with no waiting.

Each worker saves its softmax state and increments its group's counter. The last to arrive merges
the group and moves up a level of the tree, and the other workers move on. The order of the sums is
fixed, so the result does not depend on which worker arrives last.
"""

import triton
import triton.language as tl

from ..attention.addressing import Rows, SeqInfo, store_result
from ..attention.arguments import Args
from ..attention.softmax import State, empty_state, fold_states
from ..common.memory import offset
from ..common.sync import arrives_last


@triton.jit
def _save(args: Args, slot: tl.tensor, state: State, C: tl.constexpr) -> None:
    partial = args.ptr.partials + offset(slot, C.partial_size)
    row = tl.arange(0, state.acc.shape[0])
    live = row < C.rows
    element = row[:, None] * C.v.block + tl.arange(0, C.v.block)[None, :]
    tl.store(partial + element, state.acc, live[:, None])
    tl.store(partial + C.rows * C.v.block + row, state.row_max, live)
    tl.store(partial + C.rows * (C.v.block + 1) + row, state.row_sum, live)


@triton.jit
def _gather(args: Args, slot: tl.tensor, count: tl.tensor, C: tl.constexpr) -> State:
    """The merged state of `count` consecutive slots."""
    row, peer = tl.arange(0, C.rows)[:, None], tl.arange(0, C.merge_width)[None, :]
    element = row[:, :, None] * C.v.block + tl.arange(0, C.v.block)[None, None, :]
    state = empty_state(C.rows, C.v.block)
    for first in tl.range(0, count, C.merge_width, num_stages=1):
        live = peer < count - first
        partial = args.ptr.partials + offset(slot + first, C.partial_size) + peer * C.partial_size
        acc = tl.load(partial[:, :, None] + element, live[:, :, None], other=0.0)
        row_max = tl.load(partial + C.rows * C.v.block + row, live, other=float("-inf"))
        row_sum = tl.load(partial + C.rows * (C.v.block + 1) + row, live, other=0.0)
        state = fold_states(state, State(row_max, row_sum, acc))
    return state


@triton.jit
def merge_splits(
    args: Args,
    seq: SeqInfo,
    rows: Rows,
    state: State,
    level: tl.tensor,
    index: tl.tensor,
    splits: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Saves split `index` of `splits`, and merges if it is the last of its group to arrive.

    The tree lies level by level in `2 * (splits - 1)` scratch slots, starting at slot `level`.
    """
    _save(args, level + index, state, C)
    while splits > 1:
        # Merge up to three groups at once: another level costs about as much as three more loads.
        is_root = splits <= 3 * C.fan_in
        group = tl.where(is_root, 0, index // C.fan_in)
        count = tl.where(is_root, splits, tl.minimum(splits - group * C.fan_in, C.fan_in))
        first = level + group * C.fan_in
        if arrives_last(args.ptr.arrivals + first, count, C):
            merged = _gather(args, first, count, C)
            if is_root:
                store_result(args, seq, rows, merged, C)
            else:
                _save(args, level + splits + group, merged, C)
            level, index = level + splits, group
            splits = tl.where(is_root, 1, tl.cdiv(splits, C.fan_in))
        else:
            splits = 1
