"""Whether Triton can be used, and how a failure to build a kernel is reported."""

import contextlib
import dataclasses
import functools
import importlib
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from accel._common.torch_state import constant_while_tracing
from accel._platform import env
from accel._platform.device import TARGETS, Device, capabilities
from accel._platform.vendors import GPU_VENDORS, VENDORS
from accel.kernels.runtime.failures import root_cause
from .errors import BackendError, warn_once

T = TypeVar("T")

DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_OLDEST = (3, 4)
OLDEST_FOR_GLUON = (3, 6)
# The interpreter borrows a small card's schedule, so that tests on a CPU split and merge too.
_INTERPRETER = dataclasses.replace(TARGETS["sm90"], arch="interpreter", compute_units=4)


def unavailable(device: Device) -> list[str]:
    if device.vendor not in VENDORS:
        known = ", ".join(GPU_VENDORS)
        return [f"accel uses Triton only on {known}, and this device is {device.vendor}"]
    if device.vendor == "cpu" and not env.interpreting():
        return ["needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"]
    if reason := capabilities(device).why_no_triton:
        return [reason]
    return list(_import_faults())


def cannot_compile(device: Device) -> list[str]:
    if device.vendor == "cpu":
        return ["needs a GPU"]
    return ["TRITON_INTERPRET is set"] if env.interpreting() else unavailable(device)


def unsupported_dtype(dtype: torch.dtype) -> list[str]:
    if dtype not in DTYPES:
        return [f"does not support {dtype}"]
    if dtype == torch.bfloat16 and _is_interpreting():
        return ["Triton's interpreter miscomputes bfloat16"]
    return []


@constant_while_tracing
def _is_interpreting() -> bool:
    return env.interpreting()


def build_failure(error: BaseException) -> str:
    return f"the kernel could not be built or loaded: {root_cause(error)}"


@contextlib.contextmanager
def building() -> Iterator[None]:
    try:
        yield
    except BackendError:
        raise
    except Exception as error:  # Compilers and drivers raise many types.
        raise BackendError(build_failure(error)) from error


def hopper_first(reasons: list[str], plan: Callable[[list[str]], T], name: str = "Hopper's") -> T:
    """`plan` takes the `reasons` against the kernel `name`. A failure to build it becomes one."""
    try:
        return plan(reasons)
    except BackendError as error:
        if reasons:
            raise
        portable = plan([str(error)])
        warn_once(str(error), f"Using the portable kernel in place of {name}: {error}")
        return portable


def scheduled_as(device: Device) -> Device:
    return _INTERPRETER if device.vendor == "cpu" else device


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", importlib.import_module("triton").__version__)[:2]))


@functools.cache
def _import_faults() -> tuple[str, ...]:
    """Probes Triton by importing it, since vendors ship it under other distribution names."""
    try:
        if version() < _OLDEST:
            found = importlib.import_module("triton").__version__
            return (f"needs Triton {_OLDEST[0]}.{_OLDEST[1]} or newer, found {found}",)
        importlib.import_module("accel.kernels.splitk.launch")
    except Exception as error:  # A broken install can raise anything.
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return ("Triton is not installed; use your vendor's build, or the 'triton' extra",)
        return (f"Triton could not be imported: {root_cause(error)}",)
    return ()
