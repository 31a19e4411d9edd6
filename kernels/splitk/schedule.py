"""Stream-K scheduling: equal shares of work, from lengths that only the device knows.

An *item* is one tile of query rows with all its keys. Its cost is counted in *units*: one for each
tile of keys, and one for starting up. The batch's units are numbered in order, and each *worker*
takes an equal range, with one program for each KV head. So a long sequence is split among many
workers, short ones share a worker, and the grid does not depend on any length.

With `SplitKGrid.splits`, a unit is instead one split of an item, and has a worker to itself. How an
item is split and merged then depends on its own length, and not on the rest of the batch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..attention.addressing import SeqInfo, load_sequence
from ..attention.arguments import Args
from ..attention.scores import tile_queries, visible_keys

SCAN = tl.constexpr(128)  # Sequences per step of a scan over the batch's lengths.


class BatchWork(NamedTuple):
    units: Any
    workers: Any
    """The number of workers that get work. Later workers exit at once."""
    longest: Any
    """The maximum units of any one sequence."""
    is_even: Any


class SequenceWork(NamedTuple):
    key_tiles: Any
    item_units: Any
    units: Any


@triton.jit
def sequence_work(args: Args, seq: SeqInfo, C: tl.constexpr) -> SequenceWork:
    start, end = visible_keys(args, seq, 0, seq.q_len - 1)
    keys = tl.maximum(end - start, 0)
    if args.ptr.draft_depths is None:  # With depths, every tile starts at the first query's window.
        keys = tl.minimum(keys, args.term.left + args.term.right + C.rows)
    key_tiles = _tiles(keys, C.block_n)
    q_tiles, item_units = _tiles(seq.q_len * C.group, C.rows), key_tiles + 1
    if args.grid.splits is not None:
        splits = args.grid.splits
        if C.shares_splits:
            splits //= tl.maximum(q_tiles, 1)
        item_units = tl.maximum(tl.minimum(_tiles(key_tiles, C.min_split), splits), 1)
    if C.wide:
        q_tiles = q_tiles.to(tl.int64)
    return SequenceWork(key_tiles, item_units, q_tiles * item_units)


@triton.jit
def _tiles(count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return ((count + (SIZE - 1)).to(tl.uint32) // SIZE).to(tl.int32)  # Unsigned // is one shift.


@triton.jit
def _units(args: Args, b: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return sequence_work(args, load_sequence(args, b, C), C).units


@triton.jit
def _sum_and_max(sum_a: tl.tensor, max_a: tl.tensor, sum_b: tl.tensor, max_b: tl.tensor) -> Any:
    return sum_a + sum_b, tl.maximum(max_a, max_b)


@triton.jit
def _two_sums(x_a: tl.tensor, y_a: tl.tensor, x_b: tl.tensor, y_b: tl.tensor) -> Any:
    return x_a + x_b, y_a + y_b


@triton.jit
def batch_work(args: Args, C: tl.constexpr) -> BatchWork:
    # Packed queries that lie in no sequence count as two more sequences, with no keys.
    count = args.size.batch + 2 * (args.ptr.cu_seqlens_q is not None)
    # Scan the lengths only if they can differ.
    if C.ragged and count > 1:
        sums = _units(args, tl.arange(0, SCAN), C)
        most = sums
        for first in tl.range(SCAN, count, SCAN, num_stages=1):
            more = _units(args, first + tl.arange(0, SCAN), C)
            sums, most = sums + more, tl.maximum(most, more)
        units, longest = tl.reduce((sums, most), 0, _sum_and_max)
    else:
        longest = _units(args, tl.full([], 0, tl.int32), C)
        units = count * longest
    workers = tl.maximum(units // C.min_share, tl.minimum(units, 1))
    workers = tl.minimum(workers, args.grid.workers).to(tl.int32)
    return BatchWork(units, workers, longest, units == count * longest)


@triton.jit
def worker_start(args: Args, work: BatchWork, worker: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A worker's first unit: worker * units // workers. With `splits`, that can need 64 bits."""
    if C.wide or args.grid.splits is not None:
        return (worker.to(tl.int64) * work.units // work.workers).to(work.units.dtype)
    else:
        units, workers = work.units.to(tl.uint32), work.workers.to(tl.uint32)
        return (worker * (units // workers) + worker * (units % workers) // workers).to(tl.int32)


@triton.jit
def worker_of(work: BatchWork, unit: tl.tensor) -> tl.tensor:
    return (((unit.to(tl.int64) + 1) * work.workers - 1) // work.units).to(tl.int32)


@triton.jit
def locate(args: Args, work: BatchWork, unit: tl.tensor, C: tl.constexpr) -> Any:
    """The sequence that holds `unit`, and that sequence's first unit."""
    b, first_unit = tl.full([], 0, tl.int32), tl.zeros_like(unit)
    if not C.ragged or work.is_even:
        b = (unit // work.longest).to(tl.int32)
        first_unit = b * work.longest
    else:
        passed = tl.full([], SCAN, tl.int32)
        while passed == SCAN:
            units = _units(args, b + tl.arange(0, SCAN), C)
            before = first_unit + tl.cumsum(units, 0) <= unit
            passed, skipped = tl.reduce((before.to(tl.int32), units * before), 0, _two_sums)
            b, first_unit = b + passed, first_unit + skipped
    return b, first_unit


@triton.jit
def key_range(
    args: Args,
    seq: SeqInfo,
    seq_work: SequenceWork,
    q_tile: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
) -> Any:
    """The range of keys that an item's units [start, end) cover."""
    first_query, last_query = tile_queries(seq, q_tile, C)
    first_key, end_key = visible_keys(args, seq, first_query, last_query)
    step = C.block_n
    if args.grid.splits is not None:
        step *= tl.cdiv(seq_work.key_tiles, seq_work.item_units)
    return first_key + start * step, tl.minimum(first_key + end * step, end_key)
