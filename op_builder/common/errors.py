"""The error for a refused call, and the warning for a fall-back."""

import warnings
from collections.abc import Mapping, Sequence

from accel._platform import env
from accel._platform.device import Device


class FallbackWarning(UserWarning):
    """A faster backend had to be passed over. Given once for each cause."""


class BackendError(RuntimeError):
    """The backend that was asked for cannot serve a call. The message has its reasons."""


_warned: set[str] = set()


def refusal(rejected: Mapping[str, Sequence[str]]) -> BackendError:
    reasons = "".join(f"\n  {name}: {'; '.join(why)}" for name, why in rejected.items())
    subject = f"backend {next(iter(rejected))!r} cannot" if len(rejected) == 1 else "no backend can"
    return BackendError(f"{subject} serve this call:{reasons}")


def announce_fallback(device: Device, backend: str, reasons: Sequence[str]) -> None:
    """Warns, or with ACCEL_STRICT raises, that a GPU call is not using Triton."""
    if device.vendor == "cpu":
        return
    cause = "; ".join(reasons)
    if env.strict():
        raise BackendError(f"ACCEL_STRICT is set, and Triton cannot serve this call: {cause}")
    warn_once(cause, f"Using the slower {backend} backend on {device} in place of Triton: {cause}")


def warn_once(cause: str, message: str) -> None:
    if cause not in _warned:
        warnings.warn(message, FallbackWarning, stacklevel=1)
        _warned.add(cause)
