"""A torch device type, "toy", whose tensors are kept and computed on the host.

This module stands in for a vendor's torch extension, and does not use accel. It relies on torch's
experimental support for PrivateUse1 backends in Python, so a real vendor should not copy it.
"""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

_FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step")


class ToyTensor(Tensor):
    host: Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, host: Tensor) -> ToyTensor:
        offset, device = host.storage_offset(), torch.device("toy:0")
        tensor = Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), offset, dtype=host.dtype, device=device
        )
        tensor.host = host
        return tensor

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = _on_host(op, *args, **kwargs or {})
        if type(result) is Tensor:  # The op copied its result off the toy device.
            return result
        return return_and_correct_aliasing(op, args, kwargs or {}, result)


def _on_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(ToyTensor, lambda x: x.host, (args, kwargs))
    if (destination := kwargs.get("device")) is not None:
        if destination.type != "toy":
            return op(*args, **kwargs)
        kwargs["device"] = torch.device("cpu")
    return tree_map_only(Tensor, ToyTensor, op(*args, **kwargs))


def _copy_from(source: Tensor, destination: Tensor, non_blocking: bool = False) -> Tensor:
    _on_host(Tensor.copy_, destination, source)
    return destination


class _DeviceModule(backend_registration._DummyBackendModule):
    """Becomes `torch.toy`. There is one device if TOY_VISIBLE_DEVICES is 0, and otherwise none."""

    def device_count(self) -> int:
        return int(os.environ.get("TOY_VISIBLE_DEVICES") == "0")

    def is_available(self) -> bool:
        return self.device_count() > 0

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def set_device(self, index: int) -> None:
        if index != 0:
            raise ValueError(f"there is no toy device {index}")

    def synchronize(self, index: int | None = None) -> None:
        """Toy ops run synchronously, so there is nothing to wait for."""


backend_registration._setup_privateuseone_for_python_backend("toy", _DeviceModule())
_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
_library.impl("_efficientzerotensor", functools.partial(_on_host, torch.zeros), "PrivateUse1")
for _name in _FACTORIES:
    _packet, _, _overload = _name.partition(".")
    _op = getattr(getattr(torch.ops.aten, _packet), _overload or "default")
    _library.impl(_name, functools.partial(_on_host, _op), "PrivateUse1")
