"""A stand-in for an AMD GPU, whose memory is that of CPU tensors.

It replaces only what would ask the driver. The choice of kernel, the tuning row, the grid, the
workspace and the compiled binary are all accel's own.
"""

from __future__ import annotations

import contextlib
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from accel._platform.device import Device, describe
from accel._samples.workload import META
from accel.kernels.runtime.kernel import Constant, Kernel, Pointer, Runtime
from accel.op_builder.attention.backends import sdpa
from .launch import Launch

_STRUCT_CODES = {"i32": "i", "i64": "q", "u32": "I", "u64": "Q", "fp32": "f", "fp64": "d"}


@contextlib.contextmanager
def standing_in(device: Device, execute: Callable[[Launch], None]) -> Iterator[None]:
    """Makes accel treat the CPU as `device`. Plans are cached, so a process can have only one."""
    compile_for, usage_on = Kernel.binary, Kernel.usage

    def binary(kernel: Kernel, *_: object) -> Any:
        return compile_for(kernel, device, META)

    def usage(kernel: Kernel, *_: object) -> Any:
        return usage_on(kernel, device, META)

    def bind(kernel: Kernel, _: torch.device, programs: int, *scalars: Any) -> Callable[..., None]:
        def launch(stream: int, tensors: Sequence[Tensor | None], *rest: Any) -> None:
            if programs:
                arguments = _pack(kernel.signature, (tuple(tensors), *scalars, *rest))
                execute(_launch(binary(kernel), programs, arguments, tensors))

        return launch

    patches: list[Any] = [
        mock.patch.multiple(Kernel, binary=binary, usage=usage, bind=bind),
        mock.patch.object(Runtime, "allocator", staticmethod(_poisoning_allocator)),
        # The reference still runs on the CPU, where it can read lengths.
        mock.patch.object(sdpa, "knows_lengths", return_value=True),
    ]
    for name, module in sys.modules.items():
        if name.startswith("accel.") and vars(module).get("describe") is describe:
            patches.append(mock.patch.object(module, "describe", return_value=device))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def _poisoning_allocator(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    """Recycled memory may hold the right result already, which would hide a missing store."""

    def allocate() -> Tensor:
        result = torch.empty(shape, dtype=dtype)
        _bytes_of(result).fill_(0xFF)
        return result

    return allocate


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _launch(
    binary: Any, programs: int, arguments: bytes, tensors: Sequence[Tensor | None]
) -> Launch:
    storages = [_bytes_of(x) for x in tensors if x is not None]
    return Launch(
        kernel=binary.name,
        assembly=binary.asm["amdgcn"],
        arch=binary.metadata.target.arch,
        workgroups=programs,
        waves=binary.metadata.num_warps,
        lds_bytes=binary.metadata.shared,
        arguments=arguments,
        allocations={x.data_ptr(): x.numpy() for x in storages if len(x)},
    )


def _pack(signature: tuple[Any, ...], values: tuple[Any, ...]) -> bytes:
    """The arguments as a C struct. Triton adds two pointers to scratch, which go unused."""
    codes, numbers = zip(*_fields(signature, values), ("Q", 0), ("Q", 0), strict=True)
    return struct.pack("".join(codes), *numbers)


def _fields(declared: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """The `struct` code and the value of each argument that exists at run time."""
    if isinstance(declared, tuple):
        for pair in zip(declared, value, strict=True):
            yield from _fields(*pair)
    elif isinstance(declared, Pointer):
        address = 0 if value is None else value.data_ptr()
        if address % max(declared.alignment, declared.dtype.itemsize):
            raise ValueError(f"{address:#x} is not aligned as the kernel was told: {declared}")
        yield "Q", address
    elif declared is not None and not isinstance(declared, Constant):
        yield _STRUCT_CODES[declared], value
