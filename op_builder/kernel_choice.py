"""The choice of backend for an op that has one Triton kernel and one form in plain torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from accel._device import Device
from accel.op_builder import triton_support
from accel.op_builder.backend import announce_fallback, refusal, requested_backend
from accel.op_builder.backends import IPEX

Run = TypeVar("Run")


def bind_kernel(
    backend: str | None, device: Device, why_not: Callable[[], list[str]], bind: Callable[[], Run]
) -> Run | None:
    """The bound kernel, or None where plain torch serves the call."""
    requested = requested_backend(backend)
    if requested == "ipex" and (reasons := IPEX.unavailable(device)):
        raise refusal({requested: reasons})
    if requested != "triton" and (requested is not None or device.vendor == "cpu"):
        return None
    reasons, cause = triton_support.unavailable(device) or why_not(), None
    if not reasons:
        try:
            return bind()
        except Exception as error:  # Compilers and drivers raise many types.
            reasons, cause = [triton_support.build_failure(error)], error
    if requested is not None:
        raise refusal({requested: reasons}) from cause
    announce_fallback(device, "reference", reasons)
    return None


def unsupported(needs: Sequence[str], floats: Sequence[Tensor | None]) -> list[str]:
    """The reasons to refuse `needs` that a kernel would drop, and floats that it cannot take."""
    reasons = [f"does not support {need}" for need in needs]
    for tensor in floats:
        reasons += [] if tensor is None else triton_support.unsupported_dtype(tensor.dtype)
    return list(dict.fromkeys(reasons))
