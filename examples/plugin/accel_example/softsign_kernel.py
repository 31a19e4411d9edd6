"""The softsign kernel, with its launch and its ahead-of-time compilation."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import accel

_BLOCK = 1024
_POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32"}


@triton.jit  # type: ignore[untyped-decorator]
def _softsign(x: tl.tensor, out: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < count).to(tl.float32)
    tl.store(out + offsets, values / (1 + tl.abs(values)), offsets < count)


def _target(device: accel.Device) -> GPUTarget:
    if device.vendor == "cuda":
        return GPUTarget("cuda", int(device.arch.removeprefix("sm")), device.warp_size)
    if device.vendor == "rocm":
        return GPUTarget("hip", device.arch, device.warp_size)
    return triton.runtime.driver.active.get_current_target()


_binaries: dict[tuple[torch.dtype, torch.device], Any] = {}


def compile_for(dtype: torch.dtype, device: accel.Device) -> Any:
    pointer = _POINTERS[dtype]
    signature = {"x": pointer, "out": pointer, "count": "i64", "BLOCK": "constexpr"}
    return triton.compile(ASTSource(_softsign, signature, {"BLOCK": _BLOCK}), _target(device))


def launch(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    out, grid = torch.empty_like(x), (triton.cdiv(x.numel(), _BLOCK), 1, 1)
    if x.is_cpu:  # CPU tensors run in Triton's interpreter.
        _softsign[grid](x, out, x.numel(), _BLOCK)
        return out
    with torch.get_device_module(x.device.type).device(x.device.index):
        # Compile exactly as `accel build` does, so that the binary is found in Triton's cache.
        if (key := (x.dtype, x.device)) not in _binaries:
            _binaries[key] = compile_for(x.dtype, accel.get_accelerator(x.device).describe())
        _binaries[key][grid](x, out, x.numel(), _BLOCK)
    return out
