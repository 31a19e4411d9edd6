"""The shared memory and registers that a compiled kernel takes."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton


class Usage(NamedTuple):
    shared: int = 0
    registers: int = 0
    """For each thread, or 0 if unknown."""
    spills: int = 0
    """The words of memory that each thread uses for want of registers."""


def of_loaded(binary: Any) -> Usage:
    return Usage(binary.metadata.shared, binary.n_regs, binary.n_spills)


def of_cross_compiled(binary: Any) -> Usage:
    """Reads what a driver would report. SPIR-V has no registers until it is loaded."""
    if "amdgcn" in binary.asm:
        report, labels = binary.asm["amdgcn"], (".vgpr_count:", ".private_segment_fixed_size:")
    elif "cubin" in binary.asm:
        report, labels = _cuobjdump(binary.asm["cubin"]), ("REG:", "STACK:")
    else:
        return Usage(binary.metadata.shared)
    registers, spilled_bytes = (number_after(label, report) for label in labels)
    return Usage(binary.metadata.shared, registers, spilled_bytes // 4)


def number_after(label: str, report: str) -> int:
    found = re.search(re.escape(label) + r"\s*(\d+)", report)
    if found is None:
        raise ValueError(f"the compiler's output has no {label}")
    return int(found[1])


def _cuobjdump(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
