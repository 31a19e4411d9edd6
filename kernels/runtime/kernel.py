"""Compiles Triton kernels from declared signatures, and launches them at little host cost.

Triton's own launcher infers a signature from each call's values. The inference takes as long as the
launch, and recompiles whenever an integer becomes 1 or a multiple of 16. A `Kernel` declares its
signature instead, so one binary serves every length and batch size, and can be built without a GPU.
"""

from __future__ import annotations

import contextvars
import copy
import functools
import os
import pkgutil
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from accel._platform.device import Device
from accel._platform.vendors import find_vendor
from . import workspace
from .allocate import allocator
from .failures import KnownFailure, root_cause
from .usage import Usage, of_cross_compiled, of_loaded

_ELEMENT_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.int32: "i32",
    torch.int64: "i64",
}

# Before 3.6, Triton has one scratch allocator per process, which belongs to the user.
TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
CAN_LEND_SCRATCH = TRITON_VERSION >= (3, 6)

Launch = Callable[..., None]
"""A launch takes a stream of the current device, the kernel's tensors (None if absent), and any
trailing arguments that were not bound. Pass named tuples as plain ones, which unpack faster."""

A = ParamSpec("A")
R = TypeVar("R")


@dataclass(frozen=True)
class Pointer:
    dtype: torch.dtype
    """The element type that the kernel sees, which may differ from the tensor's dtype."""
    alignment: int = 0
    """The address's alignment in bytes, if greater than `dtype` implies."""


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class Kernel:
    """One variant of a Triton function.

    `signature` has an entry for each parameter: a scalar type such as "i32", a `Pointer`, a
    `Constant`, None for an absent argument, or a tuple of such entries. The first parameter is a
    named tuple of all the pointers.
    """

    function: Any
    signature: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.function, self.signature, self.options))

    def compile(self, target: GPUTarget) -> Any:
        leaves = dict(_leaves(self.signature))
        constants = {
            path: leaf and leaf.value
            # Triton 3.6 loses a nested tuple's constants unless its parent's are set after them.
            for path, leaf in sorted(leaves.items(), key=lambda item: -len(item[0]))
            if leaf is None or isinstance(leaf, Constant)
        }
        hints = {
            path: [["tt.divisibility", leaf.alignment]]
            for path, leaf in leaves.items()
            if isinstance(leaf, Pointer) and leaf.alignment > leaf.dtype.itemsize
        }
        types = dict(zip(self.function.arg_names, _type_names(self.signature), strict=True))
        source_type = ASTSource
        if type(self.function) is not triton.JITFunction:
            source_type = pkgutil.resolve_name("triton.experimental.gluon._runtime:GluonASTSource")
        source = source_type(self.function, types, constants, hints)
        return triton.compile(source, target, {"enable_fp_fusion": True, **dict(self.options)})

    def binary(self, device: Device, torch_device: torch.device) -> Any:
        """The kernel compiled for `torch_device`, or offline for `device` if given "meta"."""
        is_offline = torch_device.type == "meta"
        return _compiled(self, _offline_target(device) if is_offline else _target(torch_device))

    def fits(self, device: Device, torch_device: torch.device) -> bool:
        if self.is_interpreted:
            return True
        return bool(self.binary(device, torch_device).metadata.shared <= device.shared_memory)

    def usage(self, device: Device, torch_device: torch.device) -> Usage:
        """Requires that the kernel `fits`."""
        if self.is_interpreted:
            return Usage()
        if torch_device.type == "meta":
            return of_cross_compiled(self.binary(device, torch_device))
        return of_loaded(_load(self, torch_device))

    def bind(self, device: torch.device, programs: int, *scalars: Any) -> Launch:
        """Fixes the size of the 1-D grid, and the `scalars` that follow the pointers."""
        if programs == 0:
            return lambda stream, tensors, *rest: None
        if self.is_interpreted:
            return lambda stream, tensors, *rest: self._interpret(programs, tensors, scalars + rest)
        binary = _load(self, device)
        # Calling `run` directly skips Triton's profiler hooks, which cost a quarter of a launch.
        run, handle, meta = binary.run, binary.function, binary.packed_metadata
        if getattr(binary.metadata, "global_scratch_size", 0):
            run = _with_scratch(run, device)
        # The launcher unpacks plain tuples much faster than named ones.
        scalars = tuple(tuple(x) if isinstance(x, tuple) else x for x in scalars)

        def launch(stream: int, tensors: Sequence[Any], *rest: Any) -> None:
            # Pass addresses: for a tensor, Triton would query the driver about its pointer.
            addresses = tuple([None if t is None else t.data_ptr() for t in tensors])
            run(programs, 1, 1, stream, handle, meta, None, None, None, addresses, *scalars + rest)

        return launch

    @property
    def is_interpreted(self) -> bool:
        return not isinstance(self.function, triton.JITFunction)

    def _interpret(self, programs: int, tensors: Sequence[Any], scalars: Sequence[Any]) -> None:
        import numpy  # Only Triton's interpreter needs numpy.

        pointers = self.signature[0]._make(
            t if t is None else _reinterpreted(t, declared.dtype)
            for t, declared in zip(tensors, self.signature[0], strict=True)
        )
        scalars = [
            declared._make(x) if hasattr(declared, "_make") else x
            for x, declared in zip(scalars, self.signature[1:], strict=True)
        ]
        # log(0) is how an empty row gets its LSE, and overflow to infinity is well defined.
        with numpy.errstate(all="ignore"):
            try:
                self.function[(programs,)](pointers, *scalars)
            except BaseException:
                workspace.forget()  # An interpreted launch can stop midway, leaving counters set.
                raise


class Runtime:
    """The torch functions that a launch needs for one device, looked up once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device.type)
        self.is_capturing: Callable[[], bool] = getattr(
            self._module, "is_current_stream_capturing", lambda: False
        )
        self.current_stream: Callable[[], int] = threading.get_ident
        if device.type != "cpu":
            raw_stream = triton.runtime.driver.active.get_current_stream
            self.current_stream = functools.partial(raw_stream, device.index)

    def allocator(self, shape: Sequence[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        return allocator(self._device, shape, dtype)

    def guarded(self, function: Callable[A, R]) -> Callable[A, R]:
        """Wraps `function` in a device guard."""
        index, module = self._device.index, self._module
        if module.device_count() == 1:
            return function

        def on_device(*arguments: A.args, **keywords: A.kwargs) -> R:
            if module.current_device() == index:
                return function(*arguments, **keywords)
            with module.device(index):
                return function(*arguments, **keywords)

        return on_device


def _with_scratch(run: Launch, device: torch.device) -> Launch:
    """Gives `run` an allocator for tensor descriptors, and leaves the user's allocator alone."""

    def allocate(size: int, alignment: int, stream: int | None) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    context = contextvars.Context()
    context.run(triton.set_allocator, allocate)
    return lambda *arguments: context.copy().run(run, *arguments)


def _reinterpreted(tensor: torch.Tensor, dtype: torch.dtype) -> Any:
    if tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)
    word = torch.uint8 if dtype == torch.bool else dtype
    return triton.reinterpret(tensor, getattr(triton.language, str(word).removeprefix("torch.")))


def _offline_target(device: Device) -> GPUTarget:
    """Triton's compile target for `device`. Most vendors' GPUs need not be present."""
    vendor = find_vendor(device.vendor)
    if target := vendor.triton_target(device.arch):
        return GPUTarget(*target, device.warp_size)
    module = torch.get_device_module(vendor.device_type)
    if module.device_count() == 0:
        raise ValueError(f"Triton compiles for {device.arch} only where such a GPU is present")
    return _target(torch.device(vendor.device_type, module.current_device()))


@functools.cache
def _target(device: torch.device) -> GPUTarget:
    _ensure_writable_cache()  # Triton's driver builds its C helpers in the cache too.
    with torch.get_device_module(device.type).device(device.index):
        return triton.runtime.driver.active.get_current_target()


# Failures are cached too, or each new length would retry the compile. Only the message is stored:
# an exception's traceback would keep the caller's tensors alive.
_binaries: dict[tuple[Kernel, str], Any] = {}


def _compiled(kernel: Kernel, target: GPUTarget) -> Any:
    key = kernel, repr(target)  # Intel's targets are not hashable.
    if key not in _binaries:
        _ensure_writable_cache()
        try:
            _binaries[key] = kernel.compile(target)
        except Exception as error:
            _binaries[key] = root_cause(error)
            raise
    if isinstance(_binaries[key], str):
        raise KnownFailure(_binaries[key])
    return _binaries[key]


@functools.cache
def _load(kernel: Kernel, device: torch.device) -> Any:
    # A binary belongs to the device that first loads it, so each device gets a copy.
    binary = copy.copy(_compiled(kernel, _target(device)))
    with torch.get_device_module(device.type).device(device.index):
        binary[1, 1, 1]  # Indexing loads the binary without launching it.
    return binary


@functools.cache
def _ensure_writable_cache() -> None:
    """Moves Triton's cache to a private folder if the configured folder is not writable."""
    folder = triton.knobs.cache.dir
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        private = tempfile.mkdtemp(prefix="accel-triton-")
        triton.knobs.cache.dir = private
        warnings.warn(
            f"Triton's cache {folder} is not writable ({error.strerror}), so kernels are compiled "
            f"into {private}. Set TRITON_CACHE_DIR to keep them between runs.",
            stacklevel=1,
        )


def _leaves(entry: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(entry, tuple):
        for position, item in enumerate(entry):
            yield from _leaves(item, (*path, position))
    else:
        yield path, entry


def _type_names(entry: Any) -> Any:
    if isinstance(entry, tuple):
        return getattr(entry, "_make", tuple)(map(_type_names, entry))
    if isinstance(entry, Pointer):
        return "*" + _ELEMENT_TYPES[entry.dtype]
    return entry if isinstance(entry, str) else "constexpr"
