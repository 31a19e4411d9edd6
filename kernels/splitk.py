"""Split-K attention: one launch that shares out the keys, attends to them and merges."""

import triton
import triton.language as tl

from accel.kernels.addressing import (
    Rows,
    Sequence,
    load_cache,
    load_queries,
    load_sequence,
    offset,
    store_result,
    tile_rows,
)
from accel.kernels.arguments import Call, Pointers, Schedule, Sizes, Strides, Terms
from accel.kernels.partials import Team, merge_with_team
from accel.kernels.schedule import key_range, lane_of, lane_start, locate, measure, survey
from accel.kernels.scores import score_tile
from accel.kernels.softmax import State, empty_state, fold_tile


@triton.jit
def _overlap_launch() -> None:
    """Waits for the previous kernel, during which this one was placed, and lets the next be placed.

    Triton 3.4's own wrappers for these two instructions do not compile.
    """
    ptx: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
    tl.inline_asm_elementwise(ptx, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _attend(
    call: Call, seq: Sequence, rows: Rows, kv_head: tl.tensor, start: tl.tensor, end: tl.tensor, C: tl.constexpr
) -> State:
    q = load_queries(call, seq, rows, C)
    state = empty_state(C.block_m, C.block_dv)
    for first in range(start, end, C.block_n):
        keys = first + tl.arange(0, C.block_n)
        live = keys < end
        k, v = load_cache(call, seq, kv_head, first, live, C)
        if C.x & 1:
            q = load_queries(call, seq, Rows(rows.query, rows.head, rows.live & (first < end)), C)
        product = tl.dot(q, tl.trans(k), input_precision="ieee")
        state = fold_tile(state, score_tile(call, seq, rows, keys, live, product, C), v)
    return state


@triton.jit
def splitk_attention(
    ptr: Pointers, stride: Strides, size: Sizes, term: Terms, schedule: Schedule, C: tl.constexpr
) -> None:
    call = Call(ptr, stride, size, term)
    # Neighbouring programs read neighbouring heads of the same tokens.
    lane, kv_head = tl.program_id(0) // size.kv_heads, tl.program_id(0) % size.kv_heads
    if C.overlap_launch:
        _overlap_launch()

    line = survey(call, schedule, C)
    if lane >= line.lanes:
        return
    unit, stop = lane_start(line, lane), lane_start(line, lane + 1)
    b, seq_start = locate(call, schedule, unit, C)

    while unit < stop:
        seq = load_sequence(call, b)
        extent = measure(call, schedule, seq, C)
        while unit < tl.minimum(seq_start + extent.units, stop):
            q_tile = 0 if C.one_tile else ((unit - seq_start) // extent.item_units).to(tl.int32)
            item_start = seq_start + offset(q_tile, extent.item_units).to(unit.dtype)
            start = (unit - item_start).to(tl.int32)
            end = tl.minimum(stop - item_start, extent.item_units).to(tl.int32)

            rows = tile_rows(seq, kv_head, q_tile, C.block_m, C)
            first_key, end_key = key_range(call, schedule, seq, extent, q_tile, start, end, C)
            state = _attend(call, seq, rows, kv_head, first_key, end_key, C)

            if end - start == extent.item_units:
                store_result(call, seq, rows, state, C)
            else:
                first_lane = lane_of(line, item_start)
                members = lane_of(line, item_start + extent.item_units - 1) - first_lane + 1
                merge_with_team(
                    call, seq, tile_rows(seq, kv_head, q_tile, C.rows, C),
                    Team(first_lane, members, kv_head), lane - first_lane, state,
                    schedule.fan_in, C,
                )  # fmt: skip
            unit = item_start + end
        seq_start += extent.units
        b += 1
