"""Split-K attention: one launch divides the keys among workers, attends, and merges the results."""

import triton
import triton.language as tl

from ..attention.addressing import (
    Rows,
    SeqInfo,
    find_keys,
    load_sequence,
    lse_offsets,
    out_offsets,
    query_offsets,
    store_result,
    tile_rows,
)
from ..attention.arguments import Args, Sizes, Strides, Terms
from ..attention.keys import Queries, load_keys, load_queries, multiply, multiply_in_pieces
from ..attention.scores import apply_draft_mask, score_tile
from ..attention.softmax import State, begin_tiles, end_tiles, fold_result, fold_tile
from ..attention.values import begin_codes, end_codes, fold_codes, join_copies, load_values
from ..common.memory import load_heads
from .arguments import SplitKGrid, SplitKPointers
from .partials import merge_splits
from .prefetch import await_previous_kernel, loop_condition, prefetch_tile
from .schedule import batch_work, key_range, locate, sequence_work, worker_of, worker_start


@triton.jit
def _fold_keys(
    args: Args,
    seq: SeqInfo,
    rows: Rows,
    kv_head: tl.tensor,
    q: Queries,
    sums: State,
    start: tl.tensor,
    end: tl.tensor,
    HAS_DRAFTS: tl.constexpr,
    C: tl.constexpr,
    STAGES: tl.constexpr = None,
) -> State:
    for first in tl.range(start, end, C.block_n, num_stages=STAGES):
        keys = first + tl.arange(0, C.block_n)
        place = find_keys(args, seq, kv_head, first, end, C)
        if C.block_k:
            product = multiply_in_pieces(args, q, query_offsets(args, seq, rows, C), place, C)
        else:
            k = load_keys(args, place, C)
            product = multiply(args, q, k, place, C)
        v = k[0] if C.v_in_k else load_values(args, place, keys < end, C)
        scores = score_tile(args, seq, rows, keys, end, product, HAS_DRAFTS=HAS_DRAFTS)
        if HAS_DRAFTS:
            scores = apply_draft_mask(args, seq, rows, keys, scores)
        if C.v.is_plain:
            sums = fold_tile(sums, scores, v)
        else:
            sums = fold_codes(args, sums, scores, v, place, C)
    return sums


@triton.jit
def _attend(
    args: Args,
    seq: SeqInfo,
    rows: Rows,
    kv_head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
) -> State:
    q = load_queries(args, query_offsets(args, seq, rows, C), kv_head, C)
    sums = begin_tiles(C.block_m, C.block_n, C.v.block) if C.v.is_plain else begin_codes(C)
    if args.ptr.draft_mask is not None:
        # Only the last tiles hold draft tokens. Earlier tiles get a faster loop with no draft mask.
        prompt = tl.maximum(seq.k_len - seq.q_len - start, 0) // C.block_n * C.block_n
        drafts = tl.minimum(start + prompt, end)
        sums = _fold_keys(args, seq, rows, kv_head, q, sums, start, drafts, False, C)
        sums = _fold_keys(args, seq, rows, kv_head, q, sums, drafts, end, True, C)
    elif C.paired_stages > 0 and args.grid.is_paired != 0:
        # One binary holds both loops, so that a new batch size or length needs no compile.
        sums = _fold_keys(args, seq, rows, kv_head, q, sums, start, end, False, C, C.paired_stages)
    else:
        sums = _fold_keys(args, seq, rows, kv_head, q, sums, start, end, False, C)
    state = end_tiles(sums) if C.v.is_plain else end_codes(args, sums, kv_head, C)
    # Quantised V needs `join_copies` even with one copy: without the reduction, RDNA's compiler
    # repeats the whole accumulator in every warp.
    return join_copies(state, C) if C.copies > 1 or not C.v.is_plain else state


@triton.jit
def _with_prefix(
    args: Args, seq: SeqInfo, kv_head: tl.tensor, q_tile: tl.tensor, state: State, C: tl.constexpr
) -> State:
    """Merges in what the launch over shared prefixes found for a tile's rows."""
    rows = tile_rows(seq, kv_head, q_tile, C.block_m // C.copies, C)
    starts = out_offsets(args, seq, rows, C)[:, None]
    out = load_heads(args.ptr.prefix_out, starts, 1, C.v.dim, C.v.block)
    return fold_result(state, out, tl.load(args.ptr.prefix_lse + lse_offsets(args, seq, rows, C)))


@triton.jit
def splitk_attention(
    ptr: SplitKPointers,
    stride: Strides,
    size: Sizes,
    term: Terms,
    grid: SplitKGrid,
    C: tl.constexpr,
) -> None:
    args = Args(ptr, stride, size, term, grid)
    # Neighbouring programs read neighbouring heads of the same tokens.
    worker, kv_head = tl.program_id(0) // size.kv_heads, tl.program_id(0) % size.kv_heads
    if C.overlap_launch:
        await_previous_kernel(args)

    work = batch_work(args, C)
    if worker >= work.workers:
        return
    unit, stop = worker_start(args, work, worker, C), worker_start(args, work, worker + 1, C)
    b, seq_start = locate(args, work, unit, C)
    if C.prefetch:
        prefetch_tile(args, b, kv_head, unit - seq_start, C)

    # Hoisting every item's addresses out of this loop would cost some ninety registers.
    while loop_condition(unit < stop, disable_licm=True):
        seq = load_sequence(args, b, C)
        seq_work = sequence_work(args, seq, C)
        seq_end = seq_start + seq_work.units
        if C.one_tile or unit < seq_end:
            # This worker's part of an item: its units from `start` to `end`.
            q_tile, start = 0, (unit - seq_start).to(tl.int32)
            if not C.one_tile:
                q_tile = ((unit - seq_start) // seq_work.item_units).to(tl.int32)
                start = ((unit - seq_start) % seq_work.item_units).to(tl.int32)
            item_start = unit - start
            end = tl.minimum(stop - item_start, seq_work.item_units).to(tl.int32)
            unit = item_start + end

            # Find the item's workers before the loop, where the first keys' latency hides the cost.
            first_worker, splits = worker, tl.full([], 1, tl.int32)
            if end - start < seq_work.item_units:
                first_worker = worker_of(work, item_start)
                splits = worker_of(work, item_start + seq_work.item_units - 1) - first_worker + 1

            rows = tile_rows(seq, kv_head, q_tile, C.block_m, C, C.copies)
            first_key, end_key = key_range(args, seq, seq_work, q_tile, start, end, C)
            state = _attend(args, seq, rows, kv_head, first_key, end_key, C)
            if args.term.suffix_queries is not None:  # noqa: SIM102  Intel's Triton needs it alone.
                if start == 0 and seq.shared > 0:
                    state = _with_prefix(args, seq, kv_head, q_tile, state, C)
            if C.prefetch and unit < stop:
                prefetch_tile(args, b + 1, kv_head, tl.zeros_like(b), C)

            if splits == 1:
                out_rows = tile_rows(seq, kv_head, q_tile, C.block_m // C.copies, C)
                store_result(args, seq, out_rows, state, C)
            else:
                # An item owns two scratch slots for each boundary between its workers.
                slots = 2 * (kv_head * work.workers + first_worker)
                if C.shares_splits:
                    slots = 2 * ((kv_head * size.batch + b) * grid.splits + q_tile * splits)
                own_rows = tile_rows(seq, kv_head, q_tile, C.rows, C)
                merge_splits(args, seq, own_rows, state, slots, worker - first_worker, splits, C)
        if unit == seq_end:
            b, seq_start = b + 1, seq_end
