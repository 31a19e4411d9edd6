"""Finds the accelerator, by asking torch for devices rather than by looking for packages."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from accel import _env
from accel._plugins import PluginError
from accel._vendors import ACCELERATORS, count_devices, vendor_plugin


def detect() -> tuple[str, str]:
    """The default accelerator's name, and why."""
    if override := _env.accelerator():
        variable, name = override
        if variable == "DS_ACCELERATOR" and name == "cuda" and torch.version.hip:
            name = "rocm"  # DeepSpeed counts ROCm as CUDA.
        if not visible_count(name):
            raise ValueError(f"{variable}: got {name!r}, but torch sees no such device")
        return name, f"chosen by {variable}"
    for name, count in _counts():
        if count:
            return name, f"torch sees {count} {name} device{'s' * (count > 1)}"
    has_gpu_support = torch.version.cuda or torch.version.hip or torch.version.xpu
    return "cpu", "no GPU is visible" if has_gpu_support else "this build of torch is CPU-only"


def _counts() -> Iterator[tuple[str, int]]:
    """In order of preference, and lazily: where there is a GPU, no plug-in is imported."""
    for name in ("cuda", "rocm", "xpu"):
        yield name, visible_count(name)
    for plugin in ACCELERATORS.plugins:
        with contextlib.suppress(PluginError):  # The report shows it.
            yield plugin.name, count_devices(plugin)


def visible_count(name: str) -> int:
    if plugin := vendor_plugin(name):
        return count_devices(plugin)
    # Unlike is_available, device_count does not start CUDA, and so leaves fork safe.
    if name in ("cuda", "rocm"):
        return torch.cuda.device_count() if (name == "rocm") == bool(torch.version.hip) else 0
    return torch.xpu.device_count() if name == "xpu" else 1
