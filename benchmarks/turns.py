"""Lets contenders take turns, so that a drift in the card's or the host's speed hits all alike."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from accel._samples.timing import Thunk, device_microseconds


def medians_in_turns(
    time: Callable[[str], float], names: Iterable[str], turns: int
) -> dict[str, float]:
    """The median of `time(name)` for each name. The order reverses in every other turn."""
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(turns):
        for name in list(times)[:: -1 if turn % 2 else 1]:
            times[name].append(time(name))
    return {name: statistics.median(each) for name, each in times.items()}


def graphs_in_turns(
    contenders: Mapping[str, Sequence[Thunk]], device: torch.device
) -> dict[str, float]:
    """Microseconds per call, in six turns of a CUDA graph of each contender's calls."""
    return medians_in_turns(lambda x: device_microseconds(contenders[x], device, 3), contenders, 6)
