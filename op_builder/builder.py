"""The base of the op builders, in DeepSpeed's pattern."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from accel import _env
from accel._detect import detect
from accel._device import DEVICE_TYPES, Device, describe
from accel._workload import Workload
from accel.op_builder import triton_support
from accel.op_builder.backend import announce_fallback

_KERNELS = Path(__file__).resolve().parent.parent / "kernels"
_loaded: dict[tuple[type, Device], Any] = {}


@dataclass(frozen=True)
class Job:
    """One kernel variant to compile. It can be sent to another process."""

    label: str
    compile: Callable[[Device], Any]
    """Returns Triton's compiled kernel, and leaves it in Triton's cache."""
    may_spill: bool = False
    """Whether it is tuned for so many registers that spilling a few is no fault."""


@dataclass(frozen=True)
class Check:
    """One comparison of a backend with the reference."""

    label: str
    tolerance: float
    error: Callable[[str, torch.device], float]
    """Takes a backend's name, and returns its relative error."""


class OpBuilder(abc.ABC):
    """Loads one op. Every builder loads on every device: without Triton, the op falls back."""

    NAME: ClassVar[str]
    BUILD_VAR: ClassVar[str]
    _OTHER_BUILD_VARS: ClassVar[Sequence[str]] = ()
    _SOURCES: ClassVar[Sequence[str]]

    def __init__(self, device: Device | None = None) -> None:
        self._given_device = device

    @property
    def name(self) -> str:
        return self.NAME

    @property
    def _device(self) -> Device:
        return self._given_device or describe(torch.device(DEVICE_TYPES[detect()[0]]))

    def absolute_name(self) -> str:
        return f"accel.op_builder.{self.NAME}"

    def sources(self) -> list[str]:
        """The files that hold the op's kernels."""
        return [str(_KERNELS / name) for name in self._SOURCES]

    def include_paths(self) -> list[str]:
        """Empty, as are `cxx_args` and `extra_ldflags`: there is no C++ to build."""
        return []

    def cxx_args(self) -> list[str]:
        return []

    def extra_ldflags(self) -> list[str]:
        return []

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether any backend runs here. With `verbose`, prints why the others do not."""
        backends = self._backends()
        for name, reasons in backends.items():
            if verbose and reasons:
                print(f"{self.NAME}: no {name} backend: {'; '.join(reasons)}")
        return not all(backends.values())

    def load(self, verbose: bool = False) -> Any:
        """The op. Its kernels compile on first use, or now if `BUILD_VAR` says so."""
        key = type(self), self._device
        if key not in _loaded:
            if self._build_wish():
                self._build(verbose)
            _loaded[key] = self._create()
        if verbose:
            usable = [name for name, reasons in self._backends().items() if not reasons]
            print(f"{self.NAME}: loaded for {self._device} with backends {', '.join(usable)}")
        return _loaded[key]

    def jit_load(self, verbose: bool = False) -> Any:
        return self.load(verbose)

    @classmethod
    def _build_wish(cls) -> bool | None:
        return _env.build_wish(cls.BUILD_VAR, *cls._OTHER_BUILD_VARS)

    def _build(self, verbose: bool) -> None:
        device = self._device
        if device.vendor == "cpu":
            return  # No backend here has anything to compile.
        reasons = triton_support.cannot_compile(device)
        for job in [] if reasons else self._jobs(()):
            if verbose:
                print(f"{self.NAME}: compiling {job.label}")
            try:
                job.compile(device)
            except Exception as error:  # Compilers raise many types.
                reasons = [triton_support.build_failure(error)]
                break
        if reasons:
            announce_fallback(device, "sdpa", reasons)

    @abc.abstractmethod
    def _create(self) -> Any: ...

    @abc.abstractmethod
    def _backends(self) -> Mapping[str, Sequence[str]]:
        """Each backend, with the reasons that it cannot run here."""

    @abc.abstractmethod
    def _jobs(self, models: Sequence[Workload]) -> list[Job]:
        """What to compile ahead for these head counts, sizes and dtypes, or for common ones."""

    @abc.abstractmethod
    def _coverage_jobs(self) -> list[Job]:
        """Variants that reach every table row and every branch of the kernels, commonest first."""

    @abc.abstractmethod
    def _checks(self) -> list[Check]:
        """What `accel selftest` runs."""
