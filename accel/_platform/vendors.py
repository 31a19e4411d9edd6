"""The registry of vendors: the built-in ones, and plug-ins named after their torch device type."""

import functools
from typing import Any

import torch

from .amd import Amd
from .intel import Intel
from .nvidia import Nvidia
from .plugins import EntryPoints, Plugin, PluginError, check_subclass
from .vendor import Vendor

GPU_VENDORS = {vendor.name: vendor for vendor in (Nvidia(), Amd(), Intel())}
"""The built-in GPU vendors, in detection's order of preference."""
GPU_TYPES = tuple(dict.fromkeys(vendor.device_type for vendor in GPU_VENDORS.values()))
VENDORS = (*GPU_VENDORS, "cpu")


def _check(name: str, found: object) -> None:
    check_subclass(found, "Accelerator")
    try:
        torch.get_device_module(name)
    except RuntimeError:
        raise ValueError(f"torch has no device type {name!r} with a module torch.{name}") from None


ACCELERATORS = EntryPoints("accel.accelerators", _check, {}, reserved=(*VENDORS, "meta"))


def find_vendor(name: str) -> Vendor:
    return GPU_VENDORS.get(name) or Vendor()


def device_type(name: str) -> str:
    return GPU_VENDORS[name].device_type if name in GPU_VENDORS else name


def vendor_of_type(torch_type: str) -> str:
    """The vendor that this build of torch means by a device type. ROCm's "cuda" is "rocm"."""
    vendors = (x for x in GPU_VENDORS.values() if x.device_type == torch_type)
    return next((x.name for x in vendors if x.is_torch_build()), torch_type)


def vendor_names() -> list[str]:
    return list(dict.fromkeys([*VENDORS, *(plugin.name for plugin in ACCELERATORS.plugins)]))


def vendor_plugin(name: str) -> Plugin | None:
    """The plug-in that adds vendor `name`, or None if the vendor is built in or unknown."""
    plugins = () if name in VENDORS else ACCELERATORS.plugins
    return next((plugin for plugin in plugins if plugin.name == name), None)


def plugged_in(plugin: Plugin, index: int | None = None) -> Any:
    """The plug-in's accelerator."""
    kind = plugin.load()
    with plugin.blamed("creating the accelerator"):
        return _instance(kind, plugin.name, index)


@functools.cache
def _instance(kind: type, name: str, index: int | None) -> Any:
    return kind(name, index)


def count_devices(plugin: Plugin) -> int:
    plugin.load()
    try:
        with plugin.blamed("device_count"):
            return int(plugged_in(plugin).device_count())
    except PluginError as error:
        plugin.fault = error.fault  # Remember the fault, so that detection stays consistent.
        raise
