"""Scratch memory for merging within a launch.

A launch needs room for partial results, and arrival counters that it finds and leaves at zero.
Clearing counters would take a second launch, so they are reused: one set per stream, whose launches
run in order, and one per launch captured in a graph, which may be replayed on any stream.
"""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_FLOATS_KEPT = 8 << 20
_RESERVE_COUNTERS = 1 << 20


class Workspace(NamedTuple):
    partials: Tensor
    arrivals: Tensor
    floats: int
    counters: int


_by_stream: dict[tuple[torch.device, int], Workspace] = {}
_reserves: dict[torch.device, Tensor] = {}  # Zeroed counters that no graph has taken yet.
_taken_by_graphs: list[Tensor] = []  # Never freed: torch does not report when a graph dies.
_lock = threading.Lock()
_may_keep = ContextVar("may_keep", default=True)


@contextlib.contextmanager
def keeping_nothing() -> Iterator[None]:
    """Caches no new workspace: compiled code may use a graph's pool even when not capturing."""
    token = _may_keep.set(False)
    try:
        yield
    finally:
        _may_keep.reset(token)


def forget() -> None:
    _by_stream.clear()


def find(
    device: torch.device, stream: int, is_capturing: bool, floats: int, counters: int
) -> Workspace:
    if is_capturing:
        return _for_capture(device, floats, counters)
    kept = _by_stream.get((device, stream))
    if kept is not None:
        if kept.floats >= floats and kept.counters >= counters:
            return kept
        floats, counters = max(floats, kept.floats), max(counters, kept.counters)
    workspace = _with_partials(_zeros(device, counters), floats)
    if _may_keep.get() and floats <= _MOST_FLOATS_KEPT:
        with _lock:
            _by_stream[device, stream] = workspace
            if device.type != "cpu" and _is_low(_reserves.get(device)):
                _reserves[device] = _zeros(device, _RESERVE_COUNTERS)
    return workspace


def _for_capture(device: torch.device, floats: int, counters: int) -> Workspace:
    with _lock:
        reserve = _reserves.get(device)
        if reserve is None or len(reserve) < counters:
            return _with_partials(_zeros(device, counters), floats)  # Zeroed on every replay.
        arrivals, _reserves[device] = reserve[:counters], reserve[counters:]
        if counters and len(reserve) == _RESERVE_COUNTERS:
            _taken_by_graphs.append(reserve)
        if _is_low(_reserves[device]):
            forget()  # The next eager call then misses the cache, and refills the reserve.
    return _with_partials(arrivals, floats)


def _is_low(reserve: Tensor | None) -> bool:
    return reserve is None or len(reserve) < _RESERVE_COUNTERS // 4


def _zeros(device: torch.device, counters: int) -> Tensor:
    return torch.zeros(counters, dtype=torch.int32, device=device)


def _with_partials(arrivals: Tensor, floats: int) -> Workspace:
    partials = torch.empty(floats, dtype=torch.float32, device=arrivals.device)
    return Workspace(partials, arrivals, floats, len(arrivals))
