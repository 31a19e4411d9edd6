"""The kernels that have tuning rows: the keys of those rows, and the options that each honours."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from accel._platform.vendor import Options, Vendor
from accel._platform.vendors import GPU_VENDORS

TuningKey = tuple[tuple[str, Any], ...]
"""The (field, value) pairs by which a call finds its row. Table files call the key "when"."""


class TunedKernel(NamedTuple):
    fields: Mapping[str, Collection[Any]]
    """The fields of the kernel's key, with their allowed values. A row must give the first."""
    flags: Collection[str] = ()
    """The kernel's boolean options. Every kernel also honours the vendor's compiler options."""


_FLASH_FIELDS: dict[str, Collection[Any]] = {
    "cache": ("16-bit", "32-bit"),
    "head_dim": (64, 128, 256),
}
TUNED_KERNELS = {
    "splitk_attn": TunedKernel(
        {
            "cache": ("4-bit", "8-bit", "16-bit", "32-bit"),
            "head_dim": (64, 128, 256, 512, 576),
            "rows": (16, 32, 64),
            "paged": (False, True),
        },
        ("launch_pdl", "prefetch"),
    ),
    "flash_forward": TunedKernel(
        _FLASH_FIELDS | {"paged": (False, True)}, ("descriptors", "cudnn")
    ),
    "flash_backward_q": TunedKernel(_FLASH_FIELDS, ("descriptors",)),
    "flash_backward_kv": TunedKernel(_FLASH_FIELDS, ("descriptors",)),
    "flash_jvp": TunedKernel(_FLASH_FIELDS),
    "scaled_matmul": TunedKernel(
        {
            "weights": ("4-bit", "8-bit"),
            "activations": ("16-bit", "scaled"),
            "rows": (16, 32, 64, 128, 256, 512),
        },
        ("launch_pdl", "dot_scaled", "weights_first", "dequantize", "mma", "wgmma"),
    ),
}
_VENDOR_FLAGS = {flag for vendor in GPU_VENDORS.values() for flag in vendor.kernel_flags}


def bucket(op: str, field: str, size: int) -> tuple[str, int]:
    """Rounds `size` up to an allowed value of `field`. Sizes above the largest value get it too."""
    choices = list(TUNED_KERNELS[op].fields[field])
    return field, next((choice for choice in choices if choice >= size), choices[-1])


def known_options(op: str, vendor: Vendor) -> dict[str, Collection[Any]]:
    """The options that a version 1 row may hold: a superset of those that its kernel honours."""
    portable = (flag for flag in TUNED_KERNELS[op].flags if flag not in _VENDOR_FLAGS)
    flags = dict.fromkeys([*vendor.kernel_flags, *portable], (False, True))
    return {**flags, **vendor.compiler_options}


def honoured(op: str, vendor: Vendor, options: Options) -> Options:
    names = {*TUNED_KERNELS[op].flags, *vendor.compiler_options}
    return tuple(option for option in options if option[0] in names)


def format_key(key: TuningKey) -> str:
    return ", ".join(f"{field}={value}" for field, value in key)
