"""Merges the workers that share an item, within the same launch and without waiting.

Each worker saves its state and counts itself in. The last to arrive in a group merges the group,
and goes on to the next level of the tree; the others are done. The order of the sums is fixed, so
the result does not depend on who arrives last.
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
def merge_shared_item(
    args: Args,
    seq: SeqInfo,
    rows: Rows,
    state: State,
    level: tl.tensor,
    member: tl.tensor,
    members: tl.tensor,
    C: tl.constexpr,
) -> None:
    """`level` is the first of `2 * (members - 1)` slots, which hold the tree level by level."""
    _save(args, level + member, state, C)
    while members > 1:
        # Another level costs about as much as three more loads.
        is_top = members <= 3 * C.fan_in
        group = tl.where(is_top, 0, member // C.fan_in)
        count = tl.where(is_top, members, tl.minimum(members - group * C.fan_in, C.fan_in))
        first = level + group * C.fan_in
        if arrives_last(args.ptr.arrivals + first, count):
            merged = _gather(args, first, count, C)
            if is_top:
                store_result(args, seq, rows, merged, C)
            else:
                _save(args, level + members + group, merged, C)
            level, member = level + members, group
            members = tl.where(is_top, 1, tl.cdiv(members, C.fan_in))
        else:
            members = 1
