"""Times calls as a decode step runs them: with a cold cache, and on a GPU without host time."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from accel._calls.attention import AttentionCall
from .workload import Workload

Thunk = Callable[[], object]

_ROTATED_BYTES = 400 << 20  # Several times any last-level cache.
_MOST_COPIES = 96
_FEWEST_CALLS = 8


def copies_for_cold_cache(nbytes: int) -> int:
    """How many copies of an input to rotate, so that each is evicted before its next use."""
    return min(_MOST_COPIES, -(-_ROTATED_BYTES // max(nbytes, 1)))


def distinct_calls(workload: Workload, device: torch.device) -> list[AttentionCall]:
    return [workload.call(device) for _ in range(copies_for_cold_cache(workload.cache_bytes))]


def device_microseconds(thunks: Sequence[Thunk], device: torch.device, repeats: int = 15) -> float:
    """The median time per call. On CUDA and ROCm, all `thunks` are replayed as one graph."""
    thunks = list(thunks) * -(-_FEWEST_CALLS // len(thunks))

    def run_all() -> None:
        for thunk in thunks:
            thunk()

    if device.type != "cuda":
        return host_microseconds(run_all, device, calls=1, repeats=repeats) / len(thunks)

    graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        run_all()
        # torch.cuda.graph would also collect garbage, which takes longer than the measurement.
        graph.capture_begin()
        try:
            run_all()
        finally:
            graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        graph.replay()
        for mark in marks:
            graph.replay()
            mark.record()
        stream.synchronize()
    milliseconds = statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))
    return 1e3 * float(milliseconds) / len(thunks)


def host_microseconds(
    thunk: Thunk, device: torch.device, calls: int = 400, repeats: int = 9
) -> float:
    """The median wall time of a call in a plain loop."""
    synchronize = torch.get_device_module(device.type).synchronize
    times = []
    for _ in range(repeats + 1):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            thunk()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[1:]) / calls


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
