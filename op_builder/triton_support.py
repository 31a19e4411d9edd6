"""Whether Triton can be used at all. It is probed by import: vendors ship it under other names."""

from __future__ import annotations

import functools
import importlib
import re

import torch

from accel import _env
from accel._device import Device
from accel.kernels.failures import root_cause

DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_OLDEST = (3, 4)


def unavailable(device: Device) -> list[str]:
    if device.vendor == "cpu" and not _env.interpreting():
        return ["needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"]
    if device.vendor == "cuda" and device.capability < (8, 0):
        return [f"needs sm80 or newer, and this card is {device.arch}"]
    return list(_import_faults())


def cannot_compile(device: Device) -> list[str]:
    if device.vendor == "cpu":
        return ["needs a GPU"]
    return ["TRITON_INTERPRET is set"] if _env.interpreting() else unavailable(device)


def unsupported_dtype(dtype: torch.dtype) -> list[str]:
    if dtype not in DTYPES:
        return [f"does not support {dtype}"]
    if dtype == torch.bfloat16 and _env.interpreting():
        return ["Triton's interpreter miscomputes bfloat16"]
    return []


def build_failure(error: BaseException) -> str:
    return f"the kernel could not be built or loaded: {root_cause(error)}"


@functools.cache
def _import_faults() -> tuple[str, ...]:
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
            return (f"needs Triton {_OLDEST[0]}.{_OLDEST[1]} or newer, found {version}",)
        importlib.import_module("accel.kernels.splitk_launch")
    except Exception as error:  # A broken install can raise anything.
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return ("Triton is not installed; use your vendor's build, or the 'triton' extra",)
        return (f"Triton could not be imported: {root_cause(error)}",)
    return ()
