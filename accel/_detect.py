"""Finds the accelerator, by asking torch for devices rather than by looking for packages."""

from __future__ import annotations

import functools

import torch

from accel import _env
from accel._accelerator import Accelerator
from accel._cpu import CpuAccelerator
from accel._device import VENDORS, vendor_of


def get_accelerator(device: torch.device | str | int | None = None) -> Accelerator:
    """The accelerator of `device`, or this process's best: CUDA or ROCm, then XPU, then the CPU.

    `device` is a torch device, its name, an accelerator's name, or an index of the best.
    """
    if device is None or type(device) is int:
        name, index = detect()[0], device
    elif device == "rocm":
        name, index = "rocm", None
    elif isinstance(device, (str, torch.device)):
        try:
            device = torch.device(device)
        except RuntimeError:
            choices = ", ".join(VENDORS)
            raise ValueError(f"device: expected one of {choices}, got {device!r}") from None
        name, index = vendor_of(device), device.index
    else:
        raise TypeError(f"device: expected a device, a str or an int, got {type(device).__name__}")

    if name == "cpu":
        return _accelerator(name, None)
    count = _visible(name)
    if not 0 <= (index or 0) < count:
        raise ValueError(f"device: got {device}, but torch sees {count} {name} devices")
    return _accelerator(name, index)


def detect() -> tuple[str, str]:
    """The default accelerator's name, and why."""
    if override := _env.accelerator():
        variable, name = override
        if variable == "DS_ACCELERATOR" and name == "cuda" and torch.version.hip:
            name = "rocm"  # DeepSpeed counts ROCm as CUDA.
        if not _visible(name):
            raise ValueError(f"{variable}: got {name!r}, but torch sees no such device")
        return name, f"chosen by {variable}"
    for name in ("cuda", "rocm", "xpu"):
        if count := _visible(name):
            return name, f"torch sees {count} {name} device{'s' * (count > 1)}"
    has_gpu_support = torch.version.cuda or torch.version.hip or torch.version.xpu
    return "cpu", "no GPU is visible" if has_gpu_support else "this build of torch is CPU-only"


def _visible(name: str) -> int:
    # Unlike is_available, device_count does not start CUDA, and so leaves fork safe.
    if name in ("cuda", "rocm"):
        return torch.cuda.device_count() if (name == "rocm") == bool(torch.version.hip) else 0
    return torch.xpu.device_count() if name == "xpu" else 1


@functools.cache
def _accelerator(name: str, index: int | None) -> Accelerator:
    return CpuAccelerator() if name == "cpu" else Accelerator(name, index)
