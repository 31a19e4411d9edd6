"""The records that a builder's `jobs`, `checks` and `_tuning_tasks` return."""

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
    """One kernel variant to compile. A job is pickled and sent to a worker process."""

    label: str
    compile: Callable[[Device], Any]
    """Compiles the kernel into its compiler's cache and returns it. The callable must pickle."""
    _suits: Callable[[Device], bool] | None = field(default=None, kw_only=True, repr=False)
    """For a variant that only some cards run, whether a card is one of them."""


@dataclass(frozen=True)
class Check:
    """One comparison of a backend with the reference."""

    label: str
    tolerance: float
    error: Callable[[str, torch.device], float]
    """Takes a backend's name and a device, and returns the backend's relative error."""


class TuningTask(NamedTuple):
    """The search for one row of a tuning table."""

    op: str
    key: TuningKey
    jobs: Mapping[Config, Job]
    """The settings to try, each with the job that compiles it."""
    start: Callable[[Device, torch.device], Tuner]
