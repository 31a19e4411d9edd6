"""Finds the fastest setting that is also right, for one class of call."""

from __future__ import annotations

import abc
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

import accel
from accel._device import Device
from accel._problem import Problem, Result
from accel._timing import device_microseconds, distinct_problems
from accel._tuning.candidates import programs_per_unit
from accel._tuning.config import Config
from accel._validate import validate
from accel._workload import Workload
from accel.op_builder import splitk_checks

_FINALISTS = 4


class Race(abc.ABC):
    def __init__(self, facts: Device, device: torch.device) -> None:
        self._facts, self._device = facts, device
        self.wrong: list[Config] = []

    @abc.abstractmethod
    def microseconds(self, config: Config, repeats: int) -> float | None:
        """The geometric mean over the workloads, or None for a setting that must not be used."""

    def launches(self, compiled: Config) -> list[Config]:
        """The settings that share this one's binary."""
        return [compiled]

    def best(self, configs: Iterable[Config], deadline: float) -> Config | None:
        """Raises TimeoutError at the deadline, as a partial search could choose a poor setting."""
        times = {}
        for compiled in configs:
            if time.monotonic() > deadline:
                raise TimeoutError
            # Each timing's graph leaves a pool of memory, which nothing else would give back.
            accel.get_accelerator(self._device).empty_cache()
            for config in self.launches(compiled):
                if (microseconds := self.microseconds(config, repeats=2)) is None:
                    break
                times[config] = microseconds
        # The leaders are often within the noise of a short timing, so they race again.
        finalists = sorted(times, key=times.__getitem__)[:_FINALISTS]
        final = {config: us for config in finalists if (us := self.microseconds(config, 9))}
        return min(final, key=final.__getitem__, default=None)


class Search(Race):
    """For split-K."""

    def __init__(self, workloads: Sequence[Workload], facts: Device, device: torch.device) -> None:
        super().__init__(facts, device)
        self._problems = [distinct_problems(workload, device) for workload in workloads]
        self._expected = [splitk_checks.reference_output(copies[0]) for copies in self._problems]
        self._tolerance = splitk_checks.TOLERANCE[workloads[0].dtype]

    def launches(self, compiled: Config) -> list[Config]:
        return [replace(compiled, programs_per_unit=n) for n in programs_per_unit(compiled)]

    def _bind(self, problem: Problem, config: Config) -> Callable[[Problem], Result] | None:
        from accel.kernels.splitk_launch import SplitK

        launch = SplitK(problem, validate(problem), self._facts, config)
        fits = launch.kernel.fits(self._facts, self._device)
        return launch.bind() if fits and not launch.kernel.spills(self._device) else None

    def microseconds(self, config: Config, repeats: int) -> float | None:
        times = []
        for copies, expected in zip(self._problems, self._expected, strict=True):
            run = self._bind(copies[0], config)
            if run is None:
                return None
            if not splitk_checks.relative_error(run(copies[0])[0], expected) <= self._tolerance:
                self.wrong.append(config)
                return None
            calls = [functools.partial(run, problem) for problem in copies]
            times.append(device_microseconds(calls, self._device, repeats))
        return statistics.geometric_mean(times)
