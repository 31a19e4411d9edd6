"""The CPU accelerator. It fills the gaps in `torch.cpu`, so that GPU programs run unchanged."""

from __future__ import annotations

import time
from typing import Any

import torch

from accel._platform import cpu
from .base import Accelerator, Index


class Event:
    """CPU work is synchronous, so an event is only a timestamp."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._is_timed = enable_timing
        self._recorded: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to `end_event`."""
        is_timed = self._is_timed and end_event._is_timed
        if not is_timed or self._recorded is None or end_event._recorded is None:
            raise RuntimeError("both events must have enable_timing=True, and be recorded")
        return 1e3 * (end_event._recorded - self._recorded)

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def wait(self, stream: Stream | None = None) -> None:
        """Nothing is ever pending."""


class Stream(torch.cpu.Stream):
    def record_event(self, event: Event | None = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Nothing is ever pending."""


_DEFAULT_STREAM = Stream()


class CpuAccelerator(Accelerator):
    def __init__(self) -> None:
        super().__init__("cpu")
        self._peak = 0

    def is_synchronized_device(self) -> bool:
        return True

    def device_name(self, device_index: Index = None) -> str:
        return "cpu"

    def product_name(self, device_index: Index = None) -> str:
        return cpu.brand()

    def communication_backend_name(self) -> str:
        return "gloo"

    def current_device(self) -> int:
        return 0

    @property
    def Stream(self) -> Any:
        return Stream

    @property
    def Event(self) -> Any:
        return Event

    def current_stream(self, device_index: Index = None) -> Any:
        current = torch.cpu.current_stream()
        return current if isinstance(current, Stream) else _DEFAULT_STREAM

    def default_stream(self, device_index: Index = None) -> Any:
        return _DEFAULT_STREAM

    def default_generator(self, device_index: Index = None) -> torch.Generator:
        return torch.default_generator

    def manual_seed_all(self, seed: int) -> None:
        self.manual_seed(seed)

    def total_memory(self, device_index: Index = None) -> int:
        import psutil

        return int(psutil.virtual_memory().total)

    def available_memory(self, device_index: Index = None) -> int:
        import psutil

        return int(psutil.virtual_memory().available)

    def memory_stats(self, device_index: Index = None) -> dict[str, Any]:
        """The process's resident size. The peak is the largest size seen by an earlier query."""
        import psutil

        resident = psutil.Process().memory_info().rss
        self._peak = max(self._peak, resident)
        return {
            f"{kind}_bytes.all.{when}": size
            for kind in ("allocated", "reserved")
            for when, size in (("current", resident), ("peak", self._peak))
        }

    def reset_peak_memory_stats(self, device_index: Index = None) -> None:
        self._peak = 0

    def empty_cache(self) -> None:
        """Torch caches no CPU memory."""
