"""What a builder's hooks return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from accel._platform.device import Device
from accel._tuning.config import Config
from accel._tuning.kernels import TuningKey
from .tuning import Tuner


@dataclass(frozen=True)
class Job:
    """One kernel variant to compile. It can be sent to another process."""

    label: str
    compile: Callable[[Device], Any]
    """Leaves the kernel in its compiler's cache, and returns it. It must be picklable."""
    _may_spill: bool = field(default=False, kw_only=True, repr=False)
    """Whether it is tuned for so many registers that spilling a few is no fault."""


@dataclass(frozen=True)
class Check:
    """One comparison of a backend with the reference."""

    label: str
    tolerance: float
    error: Callable[[str, torch.device], float]
    """Takes a backend's name, and returns its relative error."""


class TuningTask(NamedTuple):
    """The search for one row of a tuning table."""

    op: str
    key: TuningKey
    jobs: Mapping[Config, Job]
    """The settings to try, each with the job that compiles it."""
    start: Callable[[Device, torch.device], Tuner]
