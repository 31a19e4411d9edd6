"""Finds the accelerator, by asking torch for devices rather than by looking for packages."""

import contextlib
from collections.abc import Iterator

import torch

from . import env
from .plugins import PluginError
from .vendors import (
    ACCELERATORS,
    GPU_VENDORS,
    count_devices,
    find_vendor,
    vendor_of_type,
    vendor_plugin,
)


def detect() -> tuple[str, str]:
    """The default accelerator's name, and the reason for choosing it."""
    if override := env.accelerator():
        variable, name = override
        if variable == "DS_ACCELERATOR":  # DeepSpeed names torch's device type, not the vendor.
            name = vendor_of_type(name)
        if not visible_count(name):
            raise ValueError(f"{variable}: got {name!r}, but torch sees no such device")
        return name, f"chosen by {variable}"
    for name, count in _counts():
        if count:
            return name, f"torch sees {count} {name} device{'s' * (count > 1)}"
    has_gpu_support = any(runtime_versions().values())
    return "cpu", "no GPU is visible" if has_gpu_support else "this build of torch is CPU-only"


def _counts() -> Iterator[tuple[str, int]]:
    """Device counts by vendor, best first. Lazy, so that no plug-in is imported if a GPU exists."""
    for name in GPU_VENDORS:
        yield name, visible_count(name)
    for plugin in ACCELERATORS.plugins:
        with contextlib.suppress(PluginError):  # `accel report` shows the error.
            yield plugin.name, count_devices(plugin)


def visible_count(name: str) -> int:
    if plugin := vendor_plugin(name):
        return count_devices(plugin)
    vendor = find_vendor(name)
    # Unlike is_available, device_count does not start CUDA, and so leaves fork safe.
    module = torch.get_device_module(vendor.device_type)
    return int(module.device_count()) if vendor.is_torch_build() else 0


def runtime_versions() -> dict[str, str | None]:
    """The version of each GPU runtime that torch was built with, or None."""
    return {x.runtime: getattr(torch.version, x.runtime) for x in GPU_VENDORS.values()}
