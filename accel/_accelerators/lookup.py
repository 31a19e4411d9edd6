"""Hands out the accelerators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from accel._platform.detect import detect, visible_count
from accel._platform.device import vendor_of
from accel._platform.vendors import device_type, plugged_in, vendor_names, vendor_plugin
from .base import Accelerator
from .cpu import CpuAccelerator

Op = TypeVar("Op")


def get_accelerator(device: torch.device | str | int | None = None) -> Accelerator:
    """The accelerator of `device`, or this process's best.

    The order is CUDA or ROCm, XPU, those of plug-ins, and the CPU.
    `device` is a torch device, its name, an accelerator's name, or an index of the best.
    """
    if device is None or type(device) is int:
        name, index = detect()[0], device
    elif isinstance(device, str) and device_type(device) != device:  # Torch has no such name.
        name, index = device, None
    elif isinstance(device, (str, torch.device)):
        if isinstance(device, str) and (plugin := vendor_plugin(device.partition(":")[0])):
            plugin.load()  # Until then, torch may not know the name.
        try:
            device = torch.device(device)
        except RuntimeError:
            choices = ", ".join(vendor_names())
            raise ValueError(f"device: expected one of {choices}, got {device!r}") from None
        name, index = vendor_of(device), device.index
    else:
        raise TypeError(f"device: expected a device, a str or an int, got {type(device).__name__}")

    if name == "cpu":
        return _accelerator(name, None)
    count = visible_count(name)
    if not 0 <= (index or 0) < count:
        raise ValueError(f"device: got {device}, but torch sees {count} {name} devices")
    return _accelerator(name, index)


@functools.cache
def _accelerator(name: str, index: int | None) -> Accelerator:
    if plugin := vendor_plugin(name):
        accelerator: Accelerator = plugged_in(plugin, index)
        return accelerator
    return CpuAccelerator() if name == "cpu" else Accelerator(name, index)


def op_finder(name: str, unbuilt: Op) -> Callable[[object], Op]:
    """A function from a tensor to the op that the builder `name` loads for its device."""
    ops: dict[torch.device, Op] = {}

    def find(tensor: object) -> Op:
        # Loading cannot be traced, and the op's own checks say best what is wrong with an argument.
        if torch.compiler.is_compiling() or not isinstance(tensor, torch.Tensor):
            return unbuilt
        device = tensor.device
        op = ops.get(device)
        if op is None:
            op = ops[device] = get_accelerator(device).create_op_builder(name).load()
        return op

    return find
