"""Every environment variable that accel reads. An empty value counts as unset."""

import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from .device import TARGETS, Device
from .vendors import GPU_VENDORS, vendor_names

BACKENDS = ("triton", "native", "ipex", "sdpa", "reference")

_ON, _OFF = ("1", "true", "on", "yes"), ("0", "false", "off", "no")

# Two failed os.environ look-ups cost a tenth of a call's host time, so read its dict directly.
_raw_environment = os.environ._data  # type: ignore[attr-defined]
_BACKEND, _STRICT = map(os.environ.encodekey, ("ACCEL_BACKEND", "ACCEL_STRICT"))


def _choice(variables: Collection[str], choices: Collection[str]) -> tuple[str, str] | None:
    """The first of `variables` that is set, with its value."""
    for variable in variables:
        typed = os.environ.get(variable, "")
        if value := typed.strip().lower():
            if value not in choices:
                raise ValueError(f"{variable}: expected one of {', '.join(choices)}, got {typed!r}")
            return variable, value
    return None


def _flag(*variables: str) -> bool | None:
    found = _choice(variables, _ON + _OFF)
    return None if found is None else found[1] in _ON


def accelerator() -> tuple[str, str] | None:
    """The variable that overrides detection, and the accelerator that it names."""
    variables = "ACCEL_ACCELERATOR", "DS_ACCELERATOR"
    return _choice(variables, vendor_names()) if any(map(os.environ.get, variables)) else None


def backend() -> str | None:
    found = _choice(("ACCEL_BACKEND",), BACKENDS)
    return found[1] if found else None


def strict() -> bool:
    return bool(_flag("ACCEL_STRICT"))


def dispatch_settings() -> tuple[object, object]:
    """The variables that steer dispatch, unparsed, so that a cached plan notices a change."""
    return _raw_environment.get(_BACKEND), _raw_environment.get(_STRICT)


def build_flag(*build_vars: str) -> bool | None:
    """Whether an op is to be compiled ahead of use, or None if no variable says."""
    return _flag(*build_vars, "ACCEL_BUILD_OPS", "DS_BUILD_OPS")


def interpreting() -> bool:
    """Whether Triton will interpret its kernels. The spellings are Triton's own."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def targets() -> list[Device]:
    return parse_targets(os.environ.get("ACCEL_TARGETS", ""), "ACCEL_TARGETS")


def parse_targets(text: str, origin: str) -> list[Device]:
    """Reads a list such as "sm90;gfx942", "8.0 9.0+PTX" or "sm_90a, gfx90a:xnack-"."""
    found = {}
    for typed in re.findall(r"[^\s,;]+", text):
        arch = typed.lower().partition(":")[0]
        for vendor in GPU_VENDORS.values():
            arch = vendor.canonical_arch(arch)
        if arch not in TARGETS:
            raise ValueError(f"{origin}: expected any of {', '.join(TARGETS)}, got {typed!r}")
        found[arch] = TARGETS[arch]
    return list(found.values())


def cxx() -> list[str]:
    """The command of the C++ compiler, if the user has named one."""
    try:
        return shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise ValueError(f"CXX: {error}") from None


def no_avx512() -> bool:
    """Whether the user has told torch to keep to narrower vectors."""
    return os.environ.get("ATEN_CPU_CAPABILITY") in ("default", "avx2")


def tuning_dir() -> Path:
    """The folder of the user's tuning tables, which need not exist."""
    return _folder("ACCEL_TUNING_DIR", "XDG_CONFIG_HOME", "~/.config", "tuning")


def cache_dir() -> Path:
    """The folder of the compiled C++ kernels, which need not exist."""
    return _folder("ACCEL_CACHE_DIR", "XDG_CACHE_HOME", "~/.cache")


def _folder(variable: str, base_variable: str, base: str, *inner: str) -> Path:
    default = os.path.join(os.environ.get(base_variable) or base, "accel", *inner)
    # Unlike Path.expanduser, os.path's does not raise for a user with no home folder.
    return Path(os.path.expanduser(os.environ.get(variable) or default))
