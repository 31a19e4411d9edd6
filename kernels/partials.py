"""Merges the lanes that share an item, within the same launch and without waiting.

Each lane saves its state and counts itself in. The last to arrive in a group merges the group, and
goes on to the next level of the tree; the others are done. The order of the sums is fixed, so the
result does not depend on who arrives last.
"""

import triton
import triton.language as tl

from accel.kernels.addressing import Rows, Sequence, offset, store_result
from accel.kernels.arguments import Call
from accel.kernels.softmax import State, empty_state, fold_states


@triton.jit
def _save(call: Call, slot: tl.tensor, state: State, C: tl.constexpr) -> None:
    partial = call.ptr.partials + offset(slot, C.partial_size)
    row = tl.arange(0, state.acc.shape[0])
    live = row < C.rows
    element = row[:, None] * C.v.block + tl.arange(0, C.v.block)[None, :]
    tl.store(partial + element, state.acc, live[:, None])
    tl.store(partial + C.rows * C.v.block + row, state.peak, live)
    tl.store(partial + C.rows * (C.v.block + 1) + row, state.total, live)


@triton.jit
def _gather(call: Call, slot: tl.tensor, count: tl.tensor, C: tl.constexpr) -> State:
    """The merged state of `count` consecutive slots."""
    row, peer = tl.arange(0, C.rows)[:, None], tl.arange(0, C.merge_width)[None, :]
    element = row[:, :, None] * C.v.block + tl.arange(0, C.v.block)[None, None, :]
    state = empty_state(C.rows, C.v.block)
    for first in tl.range(0, count, C.merge_width, num_stages=1):
        live = peer < count - first
        partial = call.ptr.partials + offset(slot + first, C.partial_size) + peer * C.partial_size
        acc = tl.load(partial[:, :, None] + element, live[:, :, None], other=0.0)
        peak = tl.load(partial + C.rows * C.v.block + row, live, other=float("-inf"))
        total = tl.load(partial + C.rows * (C.v.block + 1) + row, live, other=0.0)
        state = fold_states(state, State(peak, total, acc))
    return state


@triton.jit
def arrives_last(arrivals: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Publishes this program's stores. The last of `count` callers sees everyone's."""
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals, 1, sem="acq_rel", scope="gpu") == count - 1
    tl.store(arrivals, 0, is_last)  # Ready for the next launch.
    return is_last


@triton.jit
def merge_shared_item(
    call: Call,
    seq: Sequence,
    rows: Rows,
    state: State,
    level: tl.tensor,
    member: tl.tensor,
    members: tl.tensor,
    C: tl.constexpr,
) -> None:
    """`level` is the first of `2 * (members - 1)` slots, which hold the tree level by level."""
    _save(call, level + member, state, C)
    while members > 1:
        # Another level costs about as much as three more loads.
        is_top = members <= 3 * C.fan_in
        group = tl.where(is_top, 0, member // C.fan_in)
        count = tl.where(is_top, members, tl.minimum(members - group * C.fan_in, C.fan_in))
        first = level + group * C.fan_in
        if arrives_last(call.ptr.arrivals + first, count):
            merged = _gather(call, first, count, C)
            if is_top:
                store_result(call, seq, rows, merged, C)
            else:
                _save(call, level + members + group, merged, C)
            level, member = level + members, group
            members = tl.where(is_top, 1, tl.cdiv(members, C.fan_in))
        else:
            members = 1
