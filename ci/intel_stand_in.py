"""Lets PyPI's Intel Triton, a 3.3 beta, compile the kernels to SPIR-V with no card and no SYCL.

accel needs Triton 3.4, so three of 3.4's features are patched into the beta's Python front end.
Intel's passes and its SPIR-V translator run unmodified.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import code_generator

from accel._platform.device import Device
from accel.kernels.runtime import kernel


@functools.cache
def install() -> None:
    parser = SimpleNamespace(parse_device_arch=lambda _: "")
    # The backend's module is loaded by path, and so is not in sys.modules.
    backend_globals = triton.backends.backends["intel"].compiler.__init__.__globals__
    backend_globals["compile_module_from_src"] = lambda *_: parser
    vars(kernel).update(_offline_target=_target, _ensure_writable_cache=lambda: None)

    tl.constexpr.__getattr__ = _field_of_constant
    tl.constexpr.__getitem__ = lambda constant, i: tl.constexpr(constant.value[int(i)])
    # The kernels name this function in a branch that no Intel table row takes.
    tl.make_tensor_descriptor = tl._experimental_make_tensor_descriptor
    code_generator._apply_to_tuple_values = _map_keeping_none


def _target(device: Device) -> GPUTarget:
    features = {
        "sub_group_sizes": [8, 16, 32] if device.arch == "arc" else [16, 32],
        "has_subgroup_2d_block_io": device.arch != "arc",
        "has_subgroup_matrix_multiply_accumulate": True,
    }
    return GPUTarget("xpu", features, device.warp_size)


def _field_of_constant(constant: Any, name: str) -> Any:
    if name not in getattr(vars(constant).get("value"), "__dataclass_fields__", ()):
        raise AttributeError(name)
    return tl.constexpr(getattr(constant.value, name))


def _map_keeping_none(group: Any, function: Callable[[Any], Any]) -> Any:
    fields = group.type.fields if isinstance(group, tl.tuple) else group._fields
    items = [tl.constexpr(x) if x is None else x for x in map(function, group)]
    return tl.tuple(items, tl.tuple_type([item.type for item in items], fields))
