"""Merges the lanes that share an item, within the same launch and without waiting.

Each lane saves its state and counts itself in. The last to arrive in a group merges the group, and
goes on to the next level of the tree; the others are done. The order of the sums is fixed, so the
result does not depend on who arrives last.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from accel.kernels.addressing import Rows, Sequence, offset, store_result
from accel.kernels.arguments import Call
from accel.kernels.softmax import State, empty_state, fold_states


class Team(NamedTuple):
    """The programs of consecutive lanes that share an item and a KV head."""

    first_lane: Any
    members: Any
    kv_head: Any


@triton.jit
def _program(call: Call, team: Team, member: tl.tensor) -> tl.tensor:
    return (team.first_lane + member) * call.size.kv_heads + team.kv_head


@triton.jit
def _partial(call: Call, team: Team, member: tl.tensor, C: tl.constexpr) -> tl.tensor:
    # A program shares at most two items: one that it joins midway, and one that it begins.
    index = 2 * _program(call, team, member) + (member == 0).to(tl.int32)
    return call.ptr.partials + offset(index, C.partial_size)


@triton.jit
def _save(partial: tl.tensor, state: State, C: tl.constexpr) -> None:
    row = tl.arange(0, state.acc.shape[0])
    live = row < C.rows
    element = row[:, None] * C.block_dv + tl.arange(0, C.block_dv)[None, :]
    tl.store(partial + element, state.acc, live[:, None])
    tl.store(partial + C.rows * C.block_dv + row, state.peak, live)
    tl.store(partial + C.rows * (C.block_dv + 1) + row, state.total, live)


@triton.jit
def _gather(
    call: Call, team: Team, leader: tl.tensor, gap: tl.tensor, count: tl.tensor, C: tl.constexpr
) -> State:
    """The merged state of `count` members, `gap` apart."""
    row = tl.arange(0, C.rows)[:, None]
    element = row[:, :, None] * C.block_dv + tl.arange(0, C.block_dv)[None, None, :]
    state = empty_state(C.rows, C.block_dv)
    for first in tl.range(0, count, C.merge_width, num_stages=1):
        peer = first + tl.arange(0, C.merge_width)[None, :]
        live = peer < count
        partial = _partial(call, team, leader + peer * gap, C)
        acc = tl.load(partial[:, :, None] + element, live[:, :, None], other=0.0)
        peak = tl.load(partial + C.rows * C.block_dv + row, live, other=float("-inf"))
        total = tl.load(partial + C.rows * (C.block_dv + 1) + row, live, other=0.0)
        state = fold_states(state, State(peak, total, acc))
    return state


@triton.jit
def _arrives_last(arrivals: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Publishes this program's stores. The last of `count` callers sees everyone's."""
    tl.debug_barrier()
    is_last = count == 1
    if count > 1:
        is_last = tl.atomic_add(arrivals, 1, sem="acq_rel", scope="gpu") == count - 1
        tl.store(arrivals, 0, is_last)  # Ready for the next launch.
    return is_last


@triton.jit
def merge_with_team(
    call: Call,
    seq: Sequence,
    rows: Rows,
    team: Team,
    member: tl.tensor,
    state: State,
    fan_in: tl.tensor,
    C: tl.constexpr,
) -> None:
    _save(_partial(call, team, member, C), state, C)
    gap = tl.full([], 1, tl.int32)
    while gap < team.members:
        leader = member - member % (gap * fan_in)
        count = tl.minimum(tl.cdiv(team.members - leader, gap), fan_in)
        # A program is second in at most one group of one tree, so groups use its counter.
        if _arrives_last(call.ptr.arrivals + _program(call, team, leader + gap), count):
            merged = _gather(call, team, leader, gap, count, C)
            gap *= fan_in
            if gap >= team.members:
                store_result(call, seq, rows, merged, C)
            else:
                tl.debug_barrier()  # Every thread has read the leader's state.
                _save(_partial(call, team, leader, C), merged, C)
        else:
            gap = team.members
