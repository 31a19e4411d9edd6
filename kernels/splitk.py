"""Split-K attention: one launch that shares out the keys, attends to them and merges."""

import triton
import triton.language as tl

from accel.kernels.addressing import (
    Rows,
    Sequence,
    cache_offsets,
    load_heads,
    load_sequence,
    query_offsets,
    store_result,
    tile_rows,
)
from accel.kernels.arguments import Call, Grid, Pointers, Sizes, Strides, Terms
from accel.kernels.hints import await_previous_kernel, loop_condition, prefetch_tile
from accel.kernels.partials import merge_shared_item
from accel.kernels.schedule import key_range, lane_of, lane_start, locate, measure, survey
from accel.kernels.scores import score_tile
from accel.kernels.softmax import State, begin_tiles, end_tiles, fold_tile


@triton.jit
def _product_in_pieces(
    call: Call, q_starts: tl.tensor, k_starts: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """For cards whose registers cannot hold a tile of whole heads."""
    product = tl.full([C.block_m, C.block_n], 0.0, tl.float32)
    for first in tl.range(0, C.head_dim, C.block_k, num_stages=1):
        q = load_heads(call.ptr.q, q_starts, call.stride.q[3], C.head_dim, C.block_k, first)
        k = load_heads(call.ptr.k, k_starts, call.stride.k[3], C.head_dim, C.block_k, first)
        product = tl.dot(q, k.T, product, input_precision="ieee")
    return product


@triton.jit
def _attend(
    call: Call,
    seq: Sequence,
    rows: Rows,
    kv_head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
) -> State:
    ptr, stride = call.ptr, call.stride
    q_starts = query_offsets(call, seq, rows, C)
    if C.block_k == C.block_d:
        q = load_heads(ptr.q, q_starts, stride.q[3], C.head_dim, C.block_d)
    state = begin_tiles(C.block_m, C.block_n, C.block_dv)
    for first in range(start, end, C.block_n):
        keys = first + tl.arange(0, C.block_n)
        # Past the end, the last key is read again and hidden. That is cheaper than a masked load.
        k_starts, v_starts = cache_offsets(call, seq, kv_head, tl.minimum(keys, end - 1), C)
        if C.block_k == C.block_d:
            k = load_heads(ptr.k, k_starts, stride.k[3], C.head_dim, C.block_d)
            product = tl.dot(q, k.T, input_precision="ieee")
        else:
            product = _product_in_pieces(call, q_starts, k_starts, C)
        v = load_heads(ptr.v, v_starts, stride.v[3], C.value_dim, C.block_dv)
        state = fold_tile(state, score_tile(call, seq, rows, keys, end, product, C), v)
    return end_tiles(state)


@triton.jit
def splitk_attention(
    ptr: Pointers, stride: Strides, size: Sizes, term: Terms, grid: Grid, C: tl.constexpr
) -> None:
    call = Call(ptr, stride, size, term, grid)
    # Neighbouring programs read neighbouring heads of the same tokens.
    lane, kv_head = tl.program_id(0) // size.kv_heads, tl.program_id(0) % size.kv_heads
    if C.overlap_launch:
        await_previous_kernel(call)

    line = survey(call, C)
    if lane >= line.lanes:
        return
    unit, stop = lane_start(call, line, lane, C), lane_start(call, line, lane + 1, C)
    b, seq_start = locate(call, line, unit, C)
    if C.prefetch:
        prefetch_tile(call, b, kv_head, unit - seq_start, C)

    # Hoisting every item's addresses out of this loop would cost some ninety registers.
    while loop_condition(unit < stop, disable_licm=True):
        seq = load_sequence(call, b)
        extent = measure(call, seq, C)
        seq_end = seq_start + extent.units
        if C.one_tile or unit < seq_end:
            # This lane's part of an item: its units from `start` to `end`.
            q_tile, start = 0, (unit - seq_start).to(tl.int32)
            if not C.one_tile:
                q_tile = ((unit - seq_start) // extent.item_units).to(tl.int32)
                start = ((unit - seq_start) % extent.item_units).to(tl.int32)
            item_start = unit - start
            end = tl.minimum(stop - item_start, extent.item_units).to(tl.int32)
            unit = item_start + end

            # Found now, while the first keys are on their way, rather than after the last.
            first_lane, members = lane, tl.full([], 1, tl.int32)
            if end - start < extent.item_units:
                first_lane = lane_of(line, item_start)
                members = lane_of(line, item_start + extent.item_units - 1) - first_lane + 1

            rows = tile_rows(seq, kv_head, q_tile, C.block_m, C)
            first_key, end_key = key_range(call, seq, extent, q_tile, start, end, C)
            state = _attend(call, seq, rows, kv_head, first_key, end_key, C)
            if C.prefetch and unit < stop:
                prefetch_tile(call, b + 1, kv_head, tl.zeros_like(b), C)

            if members == 1:
                store_result(call, seq, rows, state, C)
            else:
                # An item owns two slots for each boundary between its lanes.
                slots = 2 * (kv_head * line.lanes + first_lane)
                own_rows = tile_rows(seq, kv_head, q_tile, C.rows, C)
                merge_shared_item(call, seq, own_rows, state, slots, lane - first_lane, members, C)
        if unit == seq_end:
            b, seq_start = b + 1, seq_end
