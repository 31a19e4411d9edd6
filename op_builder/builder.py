"""The base of the op builders, in DeepSpeed's pattern."""

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from accel._platform import env
from accel._platform.detect import detect
from accel._platform.device import Device, describe
from accel._platform.vendors import VENDORS, device_type
from accel._samples.workload import COMMON_MODELS, Workload
from accel.kernels.native import library
from accel.kernels.native.library import Library
from .common import native_support, triton_support
from .common.choice import KERNEL_OR_TORCH, choose, unavailable
from .common.errors import BackendError, announce_fallback
from .common.hooks import Check, Job, TuningTask

_KERNELS = Path(__file__).resolve().parent.parent / "kernels"
_loaded: dict[tuple[type, Device], Any] = {}


class OpBuilder(abc.ABC):
    """Loads one op. Every builder loads on every device: without Triton, the op falls back.

    A subclass sets `NAME` and defines `create`. `backends`, `jobs` and `checks` are optional.
    """

    NAME: ClassVar[str]
    BUILD_VAR: ClassVar[str]
    """The variable that asks for compiling ahead. The default is `ACCEL_BUILD_<NAME>`."""
    _OTHER_BUILD_VARS: ClassVar[Sequence[str]] = ()
    _tuning_tasks: ClassVar[Callable[..., Iterable[TuningTask]] | None] = None
    """Lists `accel tune`'s searches, given a device, a model or None, and key counts or ()."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "NAME" in vars(cls) and "BUILD_VAR" not in vars(cls):
            cls.BUILD_VAR = f"ACCEL_BUILD_{cls.NAME.upper()}"

    def __init__(self, device: Device | None = None) -> None:
        if device is not None and not isinstance(device, Device):
            raise TypeError(
                f"device: expected an accel.Device, as describe() returns, got {device!r}"
            )
        self._given_device = device

    # What a subclass defines

    @abc.abstractmethod
    def create(self) -> Any:
        """Makes the op. `load` calls this once for each device."""

    def backends(self) -> Mapping[str, Sequence[str]]:
        """Each backend, best first, with the reasons that it cannot run on `self.device`."""
        return {"reference": []}

    def jobs(self) -> list[Job]:
        """The kernels to compile ahead of use."""
        return []

    def checks(self) -> list[Check]:
        """The comparisons that `accel selftest` runs."""
        return []

    def sources(self) -> list[str]:
        """The files that hold the op's kernels. By default, the builder's own."""
        return [inspect.getfile(type(self))]

    # What a subclass can use

    @property
    def device(self) -> Device:
        """The device that the op is built for. In `accel build`, the hardware may be absent."""
        return self._given_device or describe(torch.device(device_type(detect()[0])))

    def why_no_triton(self) -> list[str]:
        """Why Triton kernels cannot run on `self.device`. Empty if they can."""
        return triton_support.unavailable(self.device)

    def choose_backend(self, backend: str | None = None) -> str:
        """`backend`, or else ACCEL_BACKEND's, or else the first of `backends` that can run.

        Passing over Triton on a GPU warns, or with ACCEL_STRICT raises.
        """
        reasons, requested = self.backends(), env.backend() if backend is None else backend
        unknown = [f"{self.NAME} has only {', '.join(reasons)}"]
        return choose(requested, self.device, reasons, lambda x: reasons.get(x, unknown), str)[0]

    # DeepSpeed's interface

    @property
    def name(self) -> str:
        return self.NAME

    def absolute_name(self) -> str:
        return type(self).__module__

    def include_paths(self) -> list[str]:
        """With `cxx_args` and `extra_ldflags`, how the C++ among `sources` is built."""
        return []

    def cxx_args(self) -> list[str]:
        return []

    def extra_ldflags(self) -> list[str]:
        return []

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether any backend runs here. With `verbose`, prints why the others do not."""
        backends = self.backends()
        for name, reasons in backends.items():
            if verbose and reasons:
                print(f"{self.NAME}: no {name} backend: {'; '.join(reasons)}")
        return not all(backends.values())

    def load(self, verbose: bool = False) -> Any:
        """The op. Its kernels compile on first use, or now if `BUILD_VAR` says so."""
        key = type(self), self.device
        if key not in _loaded:
            if self._build_flag():
                self._build(verbose)
            _loaded[key] = self.create()
        if verbose:
            usable = [name for name, reasons in self.backends().items() if not reasons]
            print(f"{self.NAME}: loaded for {self.device} with backends {', '.join(usable)}")
        return _loaded[key]

    def jit_load(self, verbose: bool = False) -> Any:
        return self.load(verbose)

    @classmethod
    def _build_flag(cls) -> bool | None:
        return env.build_flag(cls.BUILD_VAR, *cls._OTHER_BUILD_VARS)

    def _cannot_compile(self) -> Sequence[str]:
        """Why the jobs cannot compile. If the op has a Triton backend, its jobs need Triton."""
        reasons = self.backends().get("triton")
        if reasons is None or self.device.vendor not in VENDORS:
            return reasons or []
        return triton_support.cannot_compile(self.device) or reasons

    def _build(self, verbose: bool) -> None:
        device = self.device
        if device.vendor == "cpu":
            return  # `jobs` are for GPUs.
        reasons = self._cannot_compile()
        for job in [] if reasons else self.jobs():
            if verbose:
                print(f"{self.NAME}: compiling {job.label}")
            try:
                job.compile(device)
            except Exception as error:  # Compilers raise many types.
                reasons = [triton_support.build_failure(error)]
                break
        if reasons:
            others = (name for name, why in self.backends().items() if name != "triton" and not why)
            announce_fallback(device, next(others, "reference"), reasons)

    def _model_jobs(self, model: Workload) -> list[Job] | None:
        """The jobs for `model`'s head counts, sizes and dtype, or None if the op ignores models."""
        return None

    def _cpu_jobs(self) -> list[Job]:
        return []


class BuiltInBuilder(OpBuilder):
    """The base of accel's own builders. Each names its `jobs` and `checks` modules."""

    _BACKENDS: ClassVar[Collection[str]] = KERNEL_OR_TORCH
    _KERNEL_FILES: ClassVar[Sequence[str]]
    """Glob patterns under `kernels/`, without the suffix."""
    _LIBRARY: ClassVar[Library]
    _JOBS: Any
    _CHECKS: Any

    def backends(self) -> Mapping[str, Sequence[str]]:
        reasons = {name: unavailable(name, self.device) for name in self._BACKENDS}
        return reasons | {"native": reasons["native"] or self._LIBRARY.why_unbuildable()}

    def sources(self) -> list[str]:
        patterns = *self._KERNEL_FILES, "common/*", "quant/*"
        paths = (path for pattern in patterns for path in _KERNELS.glob(f"{pattern}.py"))
        triton = [path for path in paths if b".jit\n" in path.read_bytes()]
        return sorted(map(str, triton + self._LIBRARY.sources()))

    def include_paths(self) -> list[str]:
        return [str(library.FOLDER)]

    def cxx_args(self) -> list[str]:
        return self._LIBRARY.cxx_args()

    def extra_ldflags(self) -> list[str]:
        return list(library.LDFLAGS)

    def _build(self, verbose: bool) -> None:
        if unavailable("native", self.device):
            return super()._build(verbose)
        if verbose:
            print(f"{self.NAME}: compiling {self._LIBRARY}")
        with contextlib.suppress(BackendError):
            native_support.require(self._LIBRARY, is_requested=False)

    def _cpu_jobs(self) -> list[Job]:
        if reasons := self.backends()["native"]:
            raise ValueError(f"cannot compile {self.NAME} for {self.device}: {'; '.join(reasons)}")
        compile_ = functools.partial(native_support.compile_job, self._LIBRARY)
        return [Job(str(self._LIBRARY), compile_)]

    def _suited(self, jobs: Iterable[Job]) -> list[Job]:
        return [job for job in jobs if job._suits is None or job._suits(self.device)]

    def jobs(self) -> list[Job]:
        return self._suited(self._JOBS.for_models(COMMON_MODELS))

    def checks(self) -> list[Check]:
        return list(self._CHECKS.checks())

    def _model_jobs(self, model: Workload) -> list[Job] | None:
        return self._suited(self._JOBS.for_models([model]))

    def _coverage_jobs(self) -> list[Job]:
        """Variants that reach every table row and every branch of the kernels, commonest first."""
        return self._suited(self._JOBS.for_coverage())
