"""The one rule by which every op, eager or compiled, built in or not, gets its backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from accel._common.torch_state import constant_while_tracing
from accel._platform import env
from accel._platform.device import Device, describe
from accel.kernels.native.library import Library
from . import ipex_support, native_support, triton_support
from .errors import BackendError, announce_fallback, refusal

T = TypeVar("T")
Reasons = Callable[[str], Sequence[str]]
"""Maps a backend's name to the reasons against using it."""

_SUPPORT = {"triton": triton_support, "native": native_support, "ipex": ipex_support}

KERNEL_OR_TORCH = ("triton", "native", "reference", "sdpa", "ipex")
"""The backends of an op other than attention. Those with no kernel are the same plain torch."""


class KernelOption(NamedTuple):
    """How one backend would serve a call with its kernel."""

    limits: Callable[[], list[str]]
    bind: Callable[[], Any]
    why_slower: Sequence[str] = ()
    library: Library | None = None
    """The C++ library to build before `bind`."""


def requested_backend(argument: object) -> str | None:
    if argument is None:
        return env.backend()
    if not isinstance(argument, str) or argument not in env.BACKENDS:
        raise ValueError(f"backend: expected one of {', '.join(env.BACKENDS)}, got {argument!r}")
    return argument


def unavailable(name: str, device: Device) -> list[str]:
    """Why the backend `name` can serve no call at all on `device`."""
    return _SUPPORT[name].unavailable(device) if name in _SUPPORT else []


def choose(
    requested: str | None,
    device: Device,
    names: Iterable[str],
    why_not: Reasons,
    prepare: Callable[[str], T],
    why_slower: Reasons = lambda name: (),
) -> tuple[T, dict[str, Sequence[str]]]:
    """Prepares the requested backend, or else the first of `names` with no reason against it.

    Also returns the reasons against each backend that was skipped. `prepare` may raise BackendError
    to reject a backend. Skipping Triton is announced as a fall-back, unless `why_slower` caused it.
    """
    env.strict()  # Report a misspelt ACCEL_STRICT now, not at the first fall-back.
    rejected: dict[str, Sequence[str]] = {}
    is_outpaced = False
    for name in names if requested is None else [requested]:
        reasons = why_not(name)
        if requested is None and not reasons:
            is_interpreter = name == "triton" and device.vendor == "cpu"
            reasons = ["the interpreter runs only when it is requested"] * is_interpreter
            reasons = reasons or why_slower(name)
            is_outpaced |= bool(reasons)
        if not reasons:
            try:
                prepared = prepare(name)
            except BackendError as error:
                if requested is not None:
                    raise refusal({name: [str(error)]}) from error
                reasons = [str(error)]
            else:
                if "triton" in rejected and not is_outpaced:
                    announce_fallback(device, name, rejected["triton"])
                return prepared, rejected
        rejected[name] = reasons
    raise refusal(rejected)


def bind_kernel(backend: str | None, device: Device, **kernels: KernelOption) -> Any:
    """Chooses among `KERNEL_OR_TORCH`. Returns the bound kernel, or None for plain torch."""
    requested = requested_backend(backend)

    def why_not(name: str) -> list[str]:
        return unavailable(name, device) or (kernels[name].limits() if name in kernels else [])

    def why_slower(name: str) -> Sequence[str]:
        return kernels[name].why_slower if name in kernels else ()

    def prepare(name: str) -> Any:
        if name not in kernels:
            return None
        if library := kernels[name].library:
            native_support.require(library, is_requested=requested is not None)
        with triton_support.building():
            return kernels[name].bind()

    return choose(requested, device, KERNEL_OR_TORCH, why_not, prepare, why_slower)[0]


def choose_while_tracing(
    backend: str | None,
    like: Tensor,
    limits: Mapping[str, Sequence[str]],
    names: Sequence[str] = KERNEL_OR_TORCH,
    slower: Sequence[str] = (),
) -> str:
    """`choose` under `torch.compile`. `limits` holds each backend's reasons to refuse the call."""
    reasons = tuple([(name, tuple(limits.get(name, ()))) for name in names])
    # A meta tensor has no hardware to describe, so it gets the CPU's choice.
    device_name = "cpu" if like.is_meta else str(like.device)
    name, message = _constant_choice(backend, device_name, reasons, tuple(slower))
    if message:  # Raise here: torch.compile would wrap an error from the constant function.
        raise BackendError(message)
    return name


@constant_while_tracing
def _constant_choice(
    backend: str | None, device_name: str, pairs: Any, slower: Sequence[str]
) -> tuple[str, str]:
    device, limits = describe(torch.device(device_name)), dict(pairs)

    def why_not(name: str) -> Sequence[str]:
        return unavailable(name, device) or limits[name]

    def why_slower(name: str) -> list[str]:
        return ["the compiler fuses plain torch"] * (name in slower)

    try:
        return choose(requested_backend(backend), device, limits, why_not, str, why_slower)[0], ""
    except BackendError as error:
        return "", str(error)


def unsupported(
    needs: Sequence[str], dtypes: Sequence[torch.dtype], backend: str = "triton"
) -> list[str]:
    """A kernel's reasons to refuse a call: one for each of `needs`, and each unsupported dtype."""
    reasons = [f"does not support {need}" for need in needs]
    support = triton_support if backend == "triton" else native_support
    for dtype in dtypes:
        reasons += support.unsupported_dtype(dtype)
    return list(dict.fromkeys(reasons))


def refused_by_kernels(needs: Sequence[str]) -> dict[str, list[str]]:
    return {name: unsupported(needs, ()) for name in ("triton", "native")}
