"""`Accelerator`: DeepSpeed's device interface, implemented over torch's device modules."""

import contextlib
from collections.abc import Iterable, MutableMapping
from types import ModuleType
from typing import Any

import torch

from accel._platform.device import Device, capabilities, describe
from accel._platform.vendors import VENDORS, device_type, find_vendor
from accel.op_builder.builder import OpBuilder
from accel.op_builder.common import triton_support
from accel.op_builder.registry import find_builder

Index = int | None


class Accelerator:
    """A kind of device, from `accel.get_accelerator()`. A plug-in adds a vendor with a subclass.

    `device_index=None` means the device given to `get_accelerator`, or else the current device.
    """

    def __init__(self, name: str, index: Index = None) -> None:
        self.name, self._index, self._vendor = name, index, find_vendor(name)
        self._module: Any = torch.get_device_module(device_type(self.name))

    def __repr__(self) -> str:
        return f"<accel {self.name} accelerator{'' if self._index is None else f' {self._index}'}>"

    def _index_or_own(self, device_index: Index) -> Index:
        return self._index if device_index is None else device_index

    # Ops

    def get_op_builder(self, class_name: str) -> type[OpBuilder]:
        """The builder with this class name or `NAME`."""
        return find_builder(class_name)

    def create_op_builder(self, class_name: str) -> OpBuilder:
        return self.get_op_builder(class_name)(describe(self.device()))

    def is_triton_supported(self) -> bool:
        return not triton_support.unavailable(self.describe())

    # Devices

    def is_available(self) -> bool:
        return bool(self._module.is_available())

    def is_synchronized_device(self) -> bool:
        return False

    def device(self, device_index: Index = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def device_name(self, device_index: Index = None) -> str:
        """What torch calls the device, such as "cuda:0"."""
        index = self._index_or_own(device_index)
        return device_type(self.name) + ("" if index is None else f":{index}")

    def describe(self, device_index: Index = None) -> Device:
        """The device's description, as builders receive it."""
        if self.name not in VENDORS:
            return Device(self.name, self.name, self.name)
        return describe(self.device(device_index))

    def product_name(self, device_index: Index = None) -> str:
        """The vendor's name for the device, such as "NVIDIA H200"."""
        return self.describe(device_index).name

    def device_count(self) -> int:
        return int(self._module.device_count())

    def current_device(self) -> int:
        return int(self._module.current_device())

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def set_device(self, device_index: int) -> None:
        self._module.set_device(device_index)

    def synchronize(self, device_index: Index = None) -> None:
        self._module.synchronize(self._index_or_own(device_index))

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == device_type(self.name)

    def visible_devices_envs(self) -> list[str]:
        variable = self._vendor.visibility_variable
        return [variable] if variable else []

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int]
    ) -> None:
        for variable in self.visible_devices_envs():
            current_env[variable] = ",".join(map(str, local_accelerator_ids))

    def communication_backend_name(self) -> str:
        known = self._vendor.communication_backend
        return known or torch.distributed.get_default_backend_for_device(self.name)

    # Streams and events

    @property
    def Stream(self) -> Any:
        return self._torch_attr("Stream")

    @property
    def Event(self) -> Any:
        return self._torch_attr("Event")

    def stream(self, stream: Any) -> contextlib.AbstractContextManager[Any]:
        context: contextlib.AbstractContextManager[Any] = self._torch_attr("stream")(stream)
        return context

    def current_stream(self, device_index: Index = None) -> Any:
        return self._torch_attr("current_stream")(self._index_or_own(device_index))

    def default_stream(self, device_index: Index = None) -> Any:
        if not self._vendor.has_default_stream:  # DeepSpeed answers the same on an XPU.
            return self.current_stream(device_index)
        return self._torch_attr("default_stream")(self._index_or_own(device_index))

    # Graphs

    def create_graph(self) -> Any:
        return self._torch_attr(self._vendor.graph_class or "graphs")()

    def capture_to_graph(self, graph: Any, pool: Any = None, stream: Any = None) -> Any:
        return self._torch_attr("graph")(graph, pool, stream)

    def replay_graph(self, graph: Any) -> None:
        graph.replay()

    def _torch_attr(self, name: str) -> Any:
        if not hasattr(self._module, name):
            raise NotImplementedError(f"torch {torch.__version__} has no {name} for {self.name}")
        return getattr(self._module, name)

    # Random numbers

    def random(self) -> ModuleType:
        return torch.random

    def default_generator(self, device_index: Index = None) -> torch.Generator:
        self._torch_attr("init")()
        index = self._index_or_own(device_index)
        generators: tuple[torch.Generator, ...] = self._torch_attr("default_generators")
        return generators[self.current_device() if index is None else index]

    def get_rng_state(self, device_index: Index = None) -> torch.Tensor:
        return self.default_generator(device_index).get_state()

    def set_rng_state(self, new_state: torch.Tensor, device_index: Index = None) -> None:
        self.default_generator(device_index).set_state(new_state)

    def initial_seed(self) -> int:
        return self.default_generator().initial_seed()

    def manual_seed(self, seed: int) -> None:
        self.default_generator().manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        self._torch_attr("manual_seed_all")(seed)

    # Memory, in bytes

    def total_memory(self, device_index: Index = None) -> int:
        properties = self._torch_attr("get_device_properties")(self._index_or_own(device_index))
        return int(properties.total_memory)

    def available_memory(self, device_index: Index = None) -> int:
        return int(self._torch_attr("mem_get_info")(self._index_or_own(device_index))[0])

    def memory_stats(self, device_index: Index = None) -> dict[str, Any]:
        return dict(self._torch_attr("memory_stats")(self._index_or_own(device_index)))

    def reset_peak_memory_stats(self, device_index: Index = None) -> None:
        self._torch_attr("reset_peak_memory_stats")(self._index_or_own(device_index))

    def empty_cache(self) -> None:
        self._torch_attr("empty_cache")()

    def memory_allocated(self, device_index: Index = None) -> int:
        return int(self.memory_stats(device_index).get("allocated_bytes.all.current", 0))

    def max_memory_allocated(self, device_index: Index = None) -> int:
        return int(self.memory_stats(device_index).get("allocated_bytes.all.peak", 0))

    def memory_reserved(self, device_index: Index = None) -> int:
        return int(self.memory_stats(device_index).get("reserved_bytes.all.current", 0))

    def max_memory_reserved(self, device_index: Index = None) -> int:
        return int(self.memory_stats(device_index).get("reserved_bytes.all.peak", 0))

    def reset_max_memory_allocated(self, device_index: Index = None) -> None:
        self.reset_peak_memory_stats(device_index)

    memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
    reset_max_memory_cached = reset_max_memory_allocated

    # Data types

    def is_fp16_supported(self) -> bool:
        return True

    def is_bf16_supported(self) -> bool:
        """Whether bfloat16 is native, rather than emulated."""
        return self._vendor.always_has_bf16 or capabilities(self.describe()).has_bf16

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16] + [torch.bfloat16] * self.is_bf16_supported()
