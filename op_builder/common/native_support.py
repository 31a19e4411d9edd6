"""Whether the C++ kernels can be used, and what happens if they cannot be built."""

from collections.abc import Iterable

import torch

from accel._platform import cpu
from accel._platform.device import Device
from accel._quant.formats import FORMATS, Encoding
from accel.kernels.native import abi
from accel.kernels.native.library import Library, torch_parallel
from accel.kernels.runtime.failures import KnownFailure
from .errors import BackendError, warn_once


def unavailable(device: Device) -> list[str]:
    if device.vendor != "cpu":
        return ["needs a CPU"]
    if cpu.instruction_set() is None:
        return ["needs a processor with AVX2, AVX-512 or NEON"]
    return ["needs a torch that is built with OpenMP's GOMP_parallel"] * (torch_parallel() is None)


def unsupported_dtype(dtype: torch.dtype) -> list[str]:
    return [f"does not support {dtype}"] * (dtype == torch.float64)


def unsupported_formats(encodings: Iterable[Encoding | None]) -> list[str]:
    names = dict.fromkeys([x.format for x in encodings if x is not None])
    return [f"does not support {name}" for name in names if not abi.has_decoder(FORMATS[name])]


def require(library: Library, *, is_requested: bool) -> None:
    """Builds `library` or raises BackendError. If a fall-back will then serve, warns once."""
    try:
        library.load()
    except KnownFailure as failure:
        if not is_requested:
            warn_once("native", f"Using a slower backend in place of native on the CPU: {failure}")
        raise BackendError(str(failure)) from failure


def compile_job(library: Library, device: Device) -> None:
    library.load()
