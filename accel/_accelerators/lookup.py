"""Finds the accelerator for a device, and the op for a tensor."""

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
    """The accelerator of `device`, or by default the best that this process sees.

    The order of preference is CUDA or ROCm, XPU, plug-in vendors, and the CPU.
    `device` is a torch device or its name, an accelerator's name, or the default's device index.
    """
    if device is None or type(device) is int:
        name, index = detect()[0], device
    elif isinstance(device, str) and device_type(device) != device:  # Such as "rocm".
        name, index = device, None
    elif isinstance(device, (str, torch.device)):
        if isinstance(device, str) and (plugin := vendor_plugin(device.partition(":")[0])):
            plugin.load()  # Importing the plug-in may be what registers the name with torch.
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
    """Returns a function from a tensor to the op that builder `name` loads for its device."""
    ops: dict[torch.device, Op] = {}

    def find(tensor: object) -> Op:
        # Loading cannot be traced. For a non-tensor, the op's own checks give the best error.
        if torch.compiler.is_compiling() or not isinstance(tensor, torch.Tensor):
            return unbuilt
        device = tensor.device
        op = ops.get(device)
        if op is None:
            op = ops[device] = get_accelerator(device).create_op_builder(name).load()
        return op

    return find
