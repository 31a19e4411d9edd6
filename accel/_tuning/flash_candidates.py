"""The settings that `accel tune` tries for the FlashAttention kernels."""

from __future__ import annotations

from dataclasses import replace

from accel._device import Device
from accel._tuning.candidates import vendor_options
from accel._tuning.config import Config

# Query rows, keys, warps and stages; and for NVIDIA, perhaps a cap on registers.
_SETTINGS: dict[tuple[str, int], list[tuple[int, ...]]] = {
    ("flash_forward", 64): [
        (128, 64, 8, 3), (128, 64, 8, 3, 128), (128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3, 128),
        (128, 128, 8, 3), (64, 128, 4, 3),
    ],
    ("flash_forward", 128): [
        (128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 8, 4), (128, 64, 8, 2, 128),
        (128, 32, 4, 3), (64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 2),
    ],
    ("flash_forward", 256): [(128, 64, 8, 2), (128, 32, 8, 3), (64, 32, 4, 3), (64, 32, 8, 2)],
    ("flash_backward_q", 64): [
        (128, 64, 8, 3), (128, 64, 8, 3, 128), (128, 64, 4, 3), (128, 128, 8, 3), (64, 64, 4, 3),
    ],
    ("flash_backward_q", 128): [
        (128, 64, 8, 3), (128, 64, 8, 4), (128, 128, 8, 2), (64, 64, 4, 2), (64, 32, 4, 3),
    ],
    ("flash_backward_q", 256): [(128, 32, 8, 2), (64, 32, 4, 2), (32, 32, 4, 2)],
    ("flash_backward_kv", 64): [
        (64, 128, 8, 3), (64, 64, 4, 3), (32, 128, 4, 3), (32, 64, 4, 3), (32, 128, 8, 3, 128),
    ],
    ("flash_backward_kv", 128): [
        (64, 128, 8, 3), (64, 128, 8, 2), (32, 128, 8, 3), (32, 128, 8, 4), (64, 64, 4, 2),
        (32, 64, 4, 3), (32, 64, 4, 2),
    ],
    ("flash_backward_kv", 256): [(64, 64, 8, 2), (32, 64, 8, 2), (32, 32, 4, 2), (16, 32, 4, 2)],
    ("flash_jvp", 64): [
        (128, 64, 8, 3), (128, 128, 8, 2), (64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 3),
        (64, 32, 4, 3, 168),
    ],
    ("flash_jvp", 128): [(128, 64, 8, 2), (128, 32, 8, 3), (128, 32, 8, 4), (64, 32, 4, 2)],
    ("flash_jvp", 256): [(64, 32, 8, 2), (32, 32, 4, 2), (32, 16, 4, 2)],
}  # fmt: skip


def flash_candidates(device: Device, kernel: str, head_dim: int) -> list[Config]:
    found = []
    for rows, keys, warps, stages, *cap in _SETTINGS[kernel, head_dim]:
        options = tuple(("maxnreg", registers) for registers in cap)
        if device.vendor == "cuda":
            found.append(Config(rows, keys, warps, stages, 1, options))
            if device.capability >= (9, 0) and kernel != "flash_jvp":
                found.append(replace(found[-1], options=(*options, ("descriptors", True))))
        else:
            found.append(Config(rows, keys, warps, 1, 1, vendor_options(device)[0]))
    return list(dict.fromkeys(found))
