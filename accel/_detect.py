"""Finds the accelerator, by asking torch for devices rather than by looking for packages."""

from __future__ import annotations

import torch

from accel import _env


def detect() -> tuple[str, str]:
    """The default accelerator's name, and why."""
    if override := _env.accelerator():
        variable, name = override
        if variable == "DS_ACCELERATOR" and name == "cuda" and torch.version.hip:
            name = "rocm"  # DeepSpeed counts ROCm as CUDA.
        if not visible_count(name):
            raise ValueError(f"{variable}: got {name!r}, but torch sees no such device")
        return name, f"chosen by {variable}"
    for name in ("cuda", "rocm", "xpu"):
        if count := visible_count(name):
            return name, f"torch sees {count} {name} device{'s' * (count > 1)}"
    has_gpu_support = torch.version.cuda or torch.version.hip or torch.version.xpu
    return "cpu", "no GPU is visible" if has_gpu_support else "this build of torch is CPU-only"


def visible_count(name: str) -> int:
    # Unlike is_available, device_count does not start CUDA, and so leaves fork safe.
    if name in ("cuda", "rocm"):
        return torch.cuda.device_count() if (name == "rocm") == bool(torch.version.hip) else 0
    return torch.xpu.device_count() if name == "xpu" else 1
