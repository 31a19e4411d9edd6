"""The base of the tuners, which find the fastest correct setting for one tuning key."""

import abc
import statistics
import time
from collections.abc import Iterable, Sequence

import torch

from accel._platform.device import Device, capabilities
from accel._platform.vendor import Options
from accel._platform.vendors import find_vendor
from accel._tuning.config import Config
from accel._tuning.kernels import honoured

FINALISTS = 4
_TURNS, _REPEATS_IN_A_TURN = 4, 3


def likely_options(op: str, device: Device) -> list[Options]:
    """The sets of the vendor's options to try on the kernel `op`, the likeliest first."""
    vendor = find_vendor(device.vendor)
    return [honoured(op, vendor, options) for options in capabilities(device).likely_options]


class Tuner(abc.ABC):
    def __init__(self, device: Device, torch_device: torch.device) -> None:
        self._device, self._torch_device = device, torch_device
        self.wrong: list[Config] = []

    @abc.abstractmethod
    def microseconds(self, config: Config, repeats: int) -> float | None:
        """`config`'s geometric mean time over the workloads, or None if it must not be used."""

    @abc.abstractmethod
    def in_use(self, configs: Sequence[Config]) -> Config:
        """The one of a row's `configs` that calls get, once it is fitted to the card."""

    def launches(self, compiled: Config) -> list[Config]:
        """The settings to time that share `compiled`'s binary."""
        return [compiled]

    def best(self, configs: Iterable[Config], deadline: float) -> Config | None:
        # The leaders are often within the noise of a short timing, so time them again.
        final = self.in_turns(list(self.ranked(configs, deadline))[:FINALISTS])
        return min(final, key=final.__getitem__, default=None)

    def ranked(self, configs: Iterable[Config], deadline: float) -> dict[Config, Config]:
        """Each usable launch with the setting that it was compiled from, the fastest first.

        Raises TimeoutError at the deadline, as a partial search could choose a poor setting.
        """
        times = {}
        for compiled in configs:
            if time.monotonic() > deadline:
                raise TimeoutError
            # Each timing's CUDA graph leaves a memory pool that only empty_cache frees.
            if self._torch_device.type != "cpu":
                torch.get_device_module(self._torch_device.type).empty_cache()
            for config in self.launches(compiled):
                if (microseconds := self.microseconds(config, repeats=2)) is None:
                    break
                times[config, compiled] = microseconds
        return dict(sorted(times, key=times.__getitem__))

    def in_turns(self, configs: Sequence[Config]) -> dict[Config, float]:
        """Median times of the usable `configs`. A card at its power limit favours the first."""
        turns = [
            {x: self.microseconds(x, _REPEATS_IN_A_TURN) for x in configs[:: (-1) ** turn]}
            for turn in range(_TURNS)
        ]
        times = {x: [us for turn in turns if (us := turn[x])] for x in configs}
        return {x: statistics.median(each) for x, each in times.items() if len(each) == _TURNS}
