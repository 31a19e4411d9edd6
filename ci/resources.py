"""What a cross-compiled kernel would use on its target GPU, and what would be wrong with it."""

from __future__ import annotations

from typing import Any

from accel._platform.device import Device
from accel.kernels.runtime.failures import root_cause
from accel.kernels.runtime.usage import Usage, number_after, of_cross_compiled
from accel.op_builder.common.hooks import Job
from ci import fences


def measure(job: Job, device: Device) -> tuple[Usage, str | None]:
    """The kernel's usage, and its fault if it has one. Spills are for the caller to judge."""
    if device.vendor == "xpu":
        from ci import intel_stand_in

        intel_stand_in.install()
    try:
        binary = job.compile(device)
    except Exception as error:
        return Usage(), root_cause(error)
    usage = of_cross_compiled(binary)
    if usage.shared > device.shared_memory:
        return usage, f"{usage.shared} bytes of shared memory, over {device.shared_memory}"
    if device.vendor == "xpu" and binary.asm["spv"][:4] != b"\x03\x02\x23\x07":
        return usage, "the compiler's output is not SPIR-V"
    return usage, fences.missing(device.arch, binary.asm) or _capped_occupancy(binary, usage)


def _capped_occupancy(binary: Any, usage: Usage) -> str | None:
    """From Triton 3.6, `waves_per_eu` is also a maximum, kept by reserving unused registers."""
    if "amdgcn" not in binary.asm:
        return None
    reserved = number_after("NumVGPRsForWavesPerEU:", binary.asm["amdgcn"])
    if reserved > usage.registers:
        return f"reserves {reserved} registers for the {usage.registers} that it uses"
    return None
