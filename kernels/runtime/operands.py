"""Turns tensors into a kernel's declared pointers and strides."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from accel._platform.device import Device
from accel._platform.vendor import Options
from accel._platform.vendors import find_vendor
from accel._tuning.config import Config
from .kernel import TRITON_VERSION, Constant, Pointer
from .layout import Layout, axis_strides

Layouts = Mapping[str, Layout]


class Operands(NamedTuple):
    """Each field is keyed by tensor name, and holds None for an absent tensor."""

    pointers: dict[str, Pointer | None]
    strides: dict[str, Any]
    stride_types: dict[str, Any]


def has_wide_strides(tensors: Mapping[str, Tensor | None]) -> bool:
    return any(max(t.stride(), default=0) >= 1 << 31 for t in tensors.values() if t is not None)


def operands_of(
    tensors: Mapping[str, Tensor | None], layouts: Layouts, ranks: Mapping[str, int], wide: bool
) -> Operands:
    """Tensors of head vectors use `layouts`. Other tensors have `ranks.get(name, 1)` strides."""
    operands, step = Operands({}, {}, {}), "i64" if wide else "u32"
    for name, tensor in tensors.items():
        entries: tuple[Any, Any, Any] = None, None, None
        if layout := layouts.get(name):
            types = step, step, step, Constant(1) if layout.vector > 1 else step
            entries = Pointer(layout.dtype, layout.alignment), layout.strides, types
        elif tensor is not None:
            strides = axis_strides(tensor, ranks.get(name, 1))
            entries = Pointer(tensor.dtype), strides, (step,) * len(strides)
        for field, entry in zip(operands, entries, strict=True):
            field[name] = entry
    return operands


def for_short_sums(config: Config, shortest: int) -> Config:
    """Drops AMD's `kpack` if a dot product has under 32 terms, which Triton 3.6 gets wrong."""
    options = tuple(x for x in config.options if shortest >= 32 or x != ("kpack", 2))
    return replace(config, options=options)


def compiler_options(config: Config, device: Device, *, awaits_grid: bool = False) -> Options:
    """Only a kernel that calls `await_grid` may be launched while the previous one still runs."""
    vendor = find_vendor(device.vendor)
    known = [(name, value) for name, value in config.options if name in vendor.compiler_options]
    own = [(name, vendor.spelt_for(TRITON_VERSION, value)) for name, value in known]
    own += [("launch_pdl", True)] * awaits_grid
    return ("num_warps", config.num_warps), ("num_stages", config.num_stages), *own
