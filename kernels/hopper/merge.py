"""Merges the splits of each sequence that the schedule split, in a fixed order. Plain Triton."""

import triton
import triton.language as tl

from ..attention.addressing import load_sequence, rows_from, store_result
from ..attention.arguments import Args, Sizes, Strides, Terms
from ..attention.softmax import State, empty_state, fold_states
from ..common.memory import offset
from ..common.sync import await_grid, release_grid
from .arguments import HopperGrid, HopperPointers
from .schedule import MERGES, SCAN, SPLITS, column, find_sequence, partial_row, total_of


@triton.jit
def hopper_merge(
    ptr: HopperPointers,
    stride: Strides,
    size: Sizes,
    term: Terms,
    grid: HopperGrid,
    C: tl.constexpr,
) -> None:
    args = Args(ptr, stride, size, term, grid)
    if C.overlap_launch:
        release_grid()
        await_grid()
    within, element = tl.arange(0, C.merge_rows), tl.arange(0, C.v.block)[None, None, :]
    for tile in tl.range(
        tl.program_id(0), total_of(args, MERGES), tl.num_programs(0), num_stages=1
    ):
        b, number = find_sequence(args, MERGES, tile, tl.full([], 0, tl.int32), tl.arange(0, SCAN))
        seq, splits = load_sequence(args, b, C), tl.load(column(args, SPLITS) + b)
        tiles = tl.cdiv(seq.q_len * C.group, C.merge_rows)
        kv_head, first = number // tiles, number % tiles * C.merge_rows
        rows = rows_from(seq, kv_head, first, within, True, C)

        state = empty_state(C.merge_rows, C.v.block)
        for first_split in tl.range(0, splits, C.merge_splits, num_stages=1):
            split = first_split + tl.arange(0, C.merge_splits)[None, :]
            row = partial_row(args, seq, kv_head, split, C) + (first + within)[:, None]
            partial = ptr.partials + offset(row, C.partial_size)
            live = rows.live[:, None] & (split < splits)
            acc = tl.load(partial[:, :, None] + element, live[:, :, None], other=0.0)
            row_max = tl.load(partial + C.v.block, live, other=float("-inf"))
            row_sum = tl.load(partial + C.v.block + 1, live, other=0.0)
            state = fold_states(state, State(row_max, row_sum, acc))
        store_result(args, seq, rows, state, C)
