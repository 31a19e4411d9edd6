"""The shared memory and registers that a cross-compiled kernel would use on its target GPU."""

from __future__ import annotations

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

from accel._platform.device import Device
from accel.kernels.runtime.failures import root_cause
from accel.op_builder.common.hooks import Job
from ci import fences


class Usage(NamedTuple):
    shared: int = 0
    registers: int | None = None
    spills: int | None = None
    """`registers` and `spills` are None for SPIR-V, whose registers the driver allocates later."""
    fault: str | None = None

    def failure(self, device: Device) -> str | None:
        if self.shared > device.shared_memory:
            return f"{self.shared} bytes of shared memory, over {device.shared_memory}"
        return f"spills {self.spills} registers" if self.spills else self.fault


def measure(job: Job, device: Device) -> Usage:
    if device.vendor == "xpu":
        from ci import intel_stand_in

        intel_stand_in.install()
    try:
        binary = job.compile(device)
    except Exception as error:
        return Usage(fault=root_cause(error))
    fault = fences.missing(device.arch, binary.asm) or _capped_occupancy(binary, device)
    return Usage(binary.metadata.shared, *_registers(binary, device), fault)


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern + r"\s*(\d+)", text)
    if found is None:
        raise ValueError(f"the compiler's output has no {pattern}")
    return int(found[1])


def _capped_occupancy(binary: Any, device: Device) -> str | None:
    """From Triton 3.6, `waves_per_eu` is also a maximum, kept by reserving unused registers."""
    if device.vendor != "rocm":
        return None
    assembly = binary.asm["amdgcn"]
    used, reserved = (
        _number(r"\.vgpr_count:", assembly),
        _number("NumVGPRsForWavesPerEU:", assembly),
    )
    return f"reserves {reserved} registers for the {used} that it uses" if reserved > used else None


def _registers(binary: Any, device: Device) -> tuple[int | None, int | None]:
    if device.vendor == "xpu":
        if binary.asm["spv"][:4] != b"\x03\x02\x23\x07":
            raise ValueError("the compiler's output is not SPIR-V")
        return None, None
    if device.vendor == "rocm":
        assembly = binary.asm["amdgcn"]
        return _number(r"\.vgpr_count:", assembly), _number(r"\.vgpr_spill_count:", assembly)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return _number("REG:", report), _number("STACK:", report) // 4
