"""`Device`, which describes one device as plain data, and the functions that make one."""

import functools
import platform
from dataclasses import dataclass

import torch

from .plugins import Plugin
from .vendor import Capabilities
from .vendors import (
    GPU_VENDORS,
    VENDORS,
    find_vendor,
    plugged_in,
    vendor_names,
    vendor_of_type,
    vendor_plugin,
)


@dataclass(frozen=True)
class Device:
    """The properties of a device that tuning and compiling need, with no runtime handle."""

    vendor: str
    arch: str
    name: str = ""
    compute_units: int = 1
    warp_size: int = 32
    shared_memory: int = 0
    """The bytes of shared memory that one program may use."""

    @property
    def capability(self) -> tuple[int, int]:
        """NVIDIA's compute capability, and (0, 0) for every other vendor."""
        return capabilities(self).compute_capability

    @property
    def fp8(self) -> str | None:
        """The e4m3 encoding that the hardware converts natively."""
        return capabilities(self).fp8

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})" if self.name else self.arch


@functools.cache
def capabilities(device: Device) -> Capabilities:
    return find_vendor(device.vendor).capabilities(device.arch)


def vendor_of(device: torch.device) -> str:
    name = vendor_of_type(device.type)
    if name not in VENDORS and vendor_plugin(name) is None:
        raise ValueError(f"device: expected one of {', '.join(vendor_names())}, got {device}")
    return name


def describe(device: torch.device) -> Device:
    """Describes `device`, or the current device if it has no index. Starts a GPU's runtime."""
    vendor = vendor_of(device)
    if vendor == "cpu":
        return Device("cpu", platform.machine())
    index = device.index
    if plugin := vendor_plugin(vendor):
        return _describe_plugged_in(plugin, index)
    if index is None:
        index = torch.get_device_module(device.type).current_device()
    return _describe_gpu(vendor, index)


def _describe_plugged_in(plugin: Plugin, index: int | None) -> Device:
    with plugin.blamed("describe"):
        found = plugged_in(plugin, index).describe()
        if not isinstance(found, Device) or found.vendor != plugin.name:
            raise TypeError(f"expected a Device whose vendor is {plugin.name!r}, got {found!r}")
    return found


@functools.cache
def _describe_gpu(name: str, index: int) -> Device:
    vendor = GPU_VENDORS[name]
    properties = torch.get_device_module(vendor.device_type).get_device_properties(index)
    arch, chip = vendor.probe(properties)
    return Device(name, arch, properties.name, *chip)


TARGETS = {
    arch: Device(vendor.name, arch, "", *chip)
    for vendor in GPU_VENDORS.values()
    for arch, chip in vendor.targets.items()
}
