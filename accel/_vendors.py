"""The vendors: those built in, and those that plug-ins add, each under its torch device type."""

from __future__ import annotations

import functools
from typing import Any

import torch

from accel._plugins import Group, Plugin, PluginError, check_subclass

DEVICE_TYPES = {"cuda": "cuda", "rocm": "cuda", "xpu": "xpu", "cpu": "cpu"}
VENDORS = tuple(DEVICE_TYPES)


def _check(name: str, found: object) -> None:
    check_subclass(found, "Accelerator")
    try:
        torch.get_device_module(name)
    except RuntimeError:
        raise ValueError(f"torch has no device type {name!r} with a module torch.{name}") from None


ACCELERATORS = Group("accel.accelerators", _check, {}, reserved=(*VENDORS, "meta"))


def device_type(vendor: str) -> str:
    return DEVICE_TYPES.get(vendor, vendor)


def vendor_names() -> list[str]:
    return list(dict.fromkeys([*VENDORS, *(plugin.name for plugin in ACCELERATORS.plugins)]))


def vendor_plugin(name: str) -> Plugin | None:
    """None for a built-in vendor, as for an unknown one."""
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
        plugin.fault = error.fault  # So that detection gives one answer from now on.
        raise
