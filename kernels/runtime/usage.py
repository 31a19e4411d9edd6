"""The shared memory and registers that a compiled kernel takes."""

import contextlib
import functools
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

_BLOCK_END = re.compile(r"^\.L(?:BB|_x_)\w+:|^; %bb\.|\bBRA\b", re.MULTILINE)
_PRODUCT = re.compile(r"\b[HQ]G?MMA\b|\bUTC\w*MMA|\bv_(?:mfma|wmma)_")
_SPILL = re.compile(r"\b(?:LDL|STL)\b|Folded (?:Spill|Reload)")


class Usage(NamedTuple):
    shared: int = 0
    registers: int = 0
    """For each thread, or 0 if unknown."""
    spills: int = 0
    """The words of memory that each thread uses for want of registers."""
    loop_spills: int = 0
    """The instructions that use those words among the matrix products, which is where they cost."""


@functools.cache  # Disassembling takes up to a second, and a tuner asks for each launch.
def of_loaded(binary: Any) -> Usage:
    return _usage(binary, binary.n_regs, binary.n_spills)


def of_cross_compiled(binary: Any) -> Usage:
    """Reads what a driver would report. SPIR-V has no registers until it is loaded."""
    if "amdgcn" in binary.asm:
        report, labels = binary.asm["amdgcn"], (".vgpr_count:", ".private_segment_fixed_size:")
    elif "cubin" in binary.asm:
        report = _read_cubin(binary, triton.knobs.nvidia.cuobjdump.path, "-res-usage")
        labels = "REG:", "STACK:"
    else:
        return Usage(binary.metadata.shared)
    registers, spilled_bytes = (number_after(label, report) for label in labels)
    return _usage(binary, registers, spilled_bytes // 4)


def _usage(binary: Any, registers: int, spills: int) -> Usage:
    assembly = binary.asm.get("amdgcn", "")
    if spills and "cubin" in binary.asm:
        # A call must not fail for want of a disassembler.
        with contextlib.suppress(OSError, RuntimeError, subprocess.CalledProcessError):
            assembly = _read_cubin(binary, triton.knobs.nvidia.nvdisasm.path, "-c")
    return Usage(
        binary.metadata.shared, registers, spills, spills and loop_spills(assembly, spills)
    )


def loop_spills(assembly: str, spills: int) -> int:
    """With no matrix instruction to mark the loop, all `spills` count."""
    hot = [block for block in _BLOCK_END.split(assembly) if _PRODUCT.search(block)]
    return sum(len(_SPILL.findall(block)) for block in hot) if hot else spills


def number_after(label: str, report: str) -> int:
    found = re.search(re.escape(label) + r"\s*(\d+)", report)
    if found is None:
        raise ValueError(f"the compiler's output has no {label}")
    return int(found[1])


def _read_cubin(binary: Any, *command: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output([*command, file.name], text=True)
