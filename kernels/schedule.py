"""Shares out the work evenly, from lengths that only the device knows.

An *item* is one tile of query rows with all its keys. Items lie end to end on a line, measured in
*units*: one for each tile of keys, and one for starting up. Each *lane* takes an equal stretch of
the line, and has one program for each KV head. So a long sequence is split among many lanes, short
ones share a lane, and the grid does not depend on any length.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from accel.kernels.addressing import Sequence, load_sequence
from accel.kernels.arguments import Call, Schedule
from accel.kernels.scores import visible_keys

SCAN = tl.constexpr(128)  # Sequences measured at a time.


class Line(NamedTuple):
    units: Any
    lanes: Any
    """The lanes that have work. The others exit."""


class Extent(NamedTuple):
    """A sequence on the line."""

    q_tiles: Any
    key_tiles: Any
    item_units: Any
    units: Any


@triton.jit
def measure(call: Call, schedule: Schedule, seq: Sequence, C: tl.constexpr) -> Extent:
    start, end = visible_keys(call, seq, 0, seq.q_len - 1)
    keys = tl.minimum(tl.maximum(end - start, 0), call.term.left + call.term.right + C.rows)
    key_tiles = tl.cdiv(keys, C.block_n)
    item_units = key_tiles + 1 if schedule.splits is None else schedule.splits
    q_tiles = tl.cdiv(seq.q_len * C.group, C.rows)
    if C.wide:
        q_tiles = q_tiles.to(tl.int64)
    return Extent(q_tiles, key_tiles, item_units, q_tiles * item_units)


@triton.jit
def _units(call: Call, schedule: Schedule, b: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return measure(call, schedule, load_sequence(call, b), C).units


@triton.jit
def _needs_scan(call: Call, C: tl.constexpr) -> Any:
    if call.ptr.cu_seqlens_q is not None:
        return True
    elif C.ragged:
        return call.size.batch > 1
    else:
        return False


@triton.jit
def survey(call: Call, schedule: Schedule, C: tl.constexpr) -> Line:
    if _needs_scan(call, C):
        # Packed queries that follow the last sequence count as one more, which has no keys.
        count = call.size.batch + (call.ptr.cu_seqlens_q is not None)
        sums = _units(call, schedule, tl.arange(0, SCAN), C)
        for first in range(SCAN, count, SCAN):
            sums += _units(call, schedule, first + tl.arange(0, SCAN), C)
        units = tl.sum(sums)
    else:
        units = call.size.batch * _units(call, schedule, tl.full([], 0, tl.int32), C)
    lanes = tl.minimum(tl.maximum(units // C.min_share, 1), schedule.lanes)
    return Line(units, lanes.to(tl.int32))


@triton.jit
def lane_start(line: Line, lane: tl.tensor) -> tl.tensor:
    return (lane.to(tl.uint64) * line.units.to(tl.uint64) // line.lanes.to(tl.uint64)).to(line.units.dtype)


@triton.jit
def lane_of(line: Line, unit: tl.tensor) -> tl.tensor:
    return (((unit.to(tl.int64) + 1) * line.lanes - 1) // line.units).to(tl.int32)


@triton.jit
def _add(a: tl.tensor, b: tl.tensor, other_a: tl.tensor, other_b: tl.tensor) -> Any:
    return a + other_a, b + other_b


@triton.jit
def locate(call: Call, schedule: Schedule, unit: tl.tensor, C: tl.constexpr) -> Any:
    """The sequence that holds `unit`, and that sequence's first unit."""
    b = tl.full([], 0, tl.int32)
    if _needs_scan(call, C):
        first_unit = tl.zeros_like(unit)
        passed = tl.full([], SCAN, tl.int32)
        while passed == SCAN:
            units = _units(call, schedule, b + tl.arange(0, SCAN), C)
            before = first_unit + tl.cumsum(units, 0) <= unit
            passed, skipped = tl.reduce((before.to(tl.int32), tl.where(before, units, 0)), 0, _add)
            b += passed
            first_unit += skipped
    else:
        each = _units(call, schedule, b, C)
        b = (unit // each).to(tl.int32)
        first_unit = b * each
    return b, first_unit


@triton.jit
def key_range(
    call: Call, schedule: Schedule, seq: Sequence, extent: Extent, q_tile: tl.tensor, start: tl.tensor, end: tl.tensor, C: tl.constexpr
) -> Any:
    """The keys that an item's units from `start` to `end` stand for."""
    first_query = q_tile * C.rows // C.group
    last_query = tl.minimum((q_tile * C.rows + C.rows - 1) // C.group, seq.q_len - 1)
    first_key, end_key = visible_keys(call, seq, first_query, last_query)
    step = C.block_n
    if schedule.splits is not None:
        step *= tl.cdiv(extent.key_tiles, schedule.splits)
    return first_key + start * step, tl.minimum(first_key + end * step, end_key)
