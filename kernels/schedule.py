"""Shares out the work evenly, from lengths that only the device knows.

An *item* is one tile of query rows with all its keys. Items lie end to end on a line, measured in
*units*: one for each tile of keys, and one for starting up. Each *lane* takes an equal stretch of
the line, and has one program for each KV head. So a long sequence is split among many lanes, short
ones share a lane, and the grid does not depend on any length.

With `Grid.splits`, a unit is instead one split of an item, and has a lane to itself. How an item is
split and merged then depends on its own length, and not on the rest of the batch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from accel.kernels.addressing import Sequence, load_sequence
from accel.kernels.arguments import Call
from accel.kernels.scores import visible_keys

SCAN = tl.constexpr(128)  # Sequences measured at a time.


class Line(NamedTuple):
    units: Any
    lanes: Any
    """The lanes that have work. The others exit."""
    longest: Any
    """The most units that a sequence has."""
    is_even: Any


class Extent(NamedTuple):
    """A sequence on the line."""

    key_tiles: Any
    item_units: Any
    units: Any


@triton.jit
def measure(call: Call, seq: Sequence, C: tl.constexpr) -> Extent:
    start, end = visible_keys(call, seq, 0, seq.q_len - 1)
    keys = tl.minimum(tl.maximum(end - start, 0), call.term.left + call.term.right + C.rows)
    key_tiles = _tiles(keys, C.block_n)
    q_tiles, item_units = _tiles(seq.q_len * C.group, C.rows), key_tiles + 1
    if call.grid.splits is not None:
        splits = call.grid.splits
        if C.shares_splits:
            splits //= tl.maximum(q_tiles, 1)
        item_units = tl.maximum(tl.minimum(_tiles(key_tiles, C.min_split), splits), 1)
    if C.wide:
        q_tiles = q_tiles.to(tl.int64)
    return Extent(key_tiles, item_units, q_tiles * item_units)


@triton.jit
def _tiles(count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return ((count + (SIZE - 1)).to(tl.uint32) // SIZE).to(tl.int32)  # Unsigned, it is a shift.


@triton.jit
def _units(call: Call, b: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return measure(call, load_sequence(call, b), C).units


@triton.jit
def _sum_and_max(sum_a: tl.tensor, max_a: tl.tensor, sum_b: tl.tensor, max_b: tl.tensor) -> Any:
    return sum_a + sum_b, tl.maximum(max_a, max_b)


@triton.jit
def _two_sums(x_a: tl.tensor, y_a: tl.tensor, x_b: tl.tensor, y_b: tl.tensor) -> Any:
    return x_a + x_b, y_a + y_b


@triton.jit
def survey(call: Call, C: tl.constexpr) -> Line:
    # Packed queries that follow the last sequence count as one more, which has no keys.
    count = call.size.batch + (call.ptr.cu_seqlens_q is not None)
    # In an even batch, charging for start-up would only pull the lanes' ends off the tiles'.
    if C.ragged and count > 1:
        sums = _units(call, tl.arange(0, SCAN), C)
        most = sums
        for first in tl.range(SCAN, count, SCAN, num_stages=1):
            more = _units(call, first + tl.arange(0, SCAN), C)
            sums, most = sums + more, tl.maximum(most, more)
        units, longest = tl.reduce((sums, most), 0, _sum_and_max)
    else:
        longest = _units(call, tl.full([], 0, tl.int32), C)
        units = count * longest
    lanes = tl.minimum(tl.maximum(units // C.min_share, 1), call.grid.lanes).to(tl.int32)
    return Line(units, lanes, longest, units == count * longest)


@triton.jit
def lane_start(call: Call, line: Line, lane: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`lane * units // lanes`. Forced splits can have too many lanes to do that in 32 bits."""
    if C.wide or call.grid.splits is not None:
        return (lane.to(tl.int64) * line.units // line.lanes).to(line.units.dtype)
    else:
        units, lanes = line.units.to(tl.uint32), line.lanes.to(tl.uint32)
        return (lane * (units // lanes) + lane * (units % lanes) // lanes).to(tl.int32)


@triton.jit
def lane_of(line: Line, unit: tl.tensor) -> tl.tensor:
    return (((unit.to(tl.int64) + 1) * line.lanes - 1) // line.units).to(tl.int32)


@triton.jit
def locate(call: Call, line: Line, unit: tl.tensor, C: tl.constexpr) -> Any:
    """The sequence that holds `unit`, and that sequence's first unit."""
    b, first_unit = tl.full([], 0, tl.int32), tl.zeros_like(unit)
    if not C.ragged or line.is_even:
        b = (unit // line.longest).to(tl.int32)
        first_unit = b * line.longest
    else:
        passed = tl.full([], SCAN, tl.int32)
        while passed == SCAN:
            units = _units(call, b + tl.arange(0, SCAN), C)
            before = first_unit + tl.cumsum(units, 0) <= unit
            passed, skipped = tl.reduce((before.to(tl.int32), units * before), 0, _two_sums)
            b, first_unit = b + passed, first_unit + skipped
    return b, first_unit


@triton.jit
def key_range(
    call: Call,
    seq: Sequence,
    extent: Extent,
    q_tile: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
) -> Any:
    """The keys that an item's units from `start` to `end` stand for."""
    first_query = q_tile * C.rows // C.group
    last_query = tl.minimum((q_tile * C.rows + C.rows - 1) // C.group, seq.q_len - 1)
    first_key, end_key = visible_keys(call, seq, first_query, last_query)
    step = C.block_n
    if call.grid.splits is not None:
        step *= tl.cdiv(extent.key_tiles, extent.item_units)
    return first_key + start * step, tl.minimum(first_key + end * step, end_key)
