"""Parses the `amdgcn` text that Triton's binary is assembled from."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

# Special registers lie in the scalar file at their hardware numbers. NULL and SCC follow the file.
VCC, TTMP, M0, EXEC, NULL, SCC = 106, 108, 124, 126, 128, 130
FIRST_AGPR = 256


class Unsupported(Exception):
    """An instruction, operand or modifier that the interpreter does not know."""


class Register(NamedTuple):
    is_vector: bool
    first: int
    dwords: int


_SPECIAL = {
    "vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1),
    "exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1),
    "null": (NULL, 0), "src_scc": (SCC, 1),
}  # fmt: skip
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)(?:\.[lh])?|\[(\d+):(\d+)\])")
# A branch too far for 16 bits adds a distance to the program counter, which here counts lines.
_LONG_JUMP = re.compile(r"\((\.\w+)-(\.\w+)\)(&4294967295|>>32)")


@dataclass(frozen=True)
class Operand:
    """A register, a constant or a label, and the modifiers that are written around it."""

    text: str
    is_negated: bool = False
    is_absolute: bool = False
    is_sign_extended: bool = False

    @property
    def is_register(self) -> bool:
        return self.text in _SPECIAL or bool(_REGISTER.fullmatch(self.text))

    @property
    def is_high_half(self) -> bool:
        return self.text.endswith(".h")

    @property
    def register(self) -> Register:
        if self.text in _SPECIAL:
            return Register(False, *_SPECIAL[self.text])
        if not (found := _REGISTER.fullmatch(self.text)):
            raise Unsupported(f"{self.text} is not a register")
        file, first = found[1], int(found[2] or found[3])
        base = {"a": FIRST_AGPR, "ttmp": TTMP}.get(file, 0)
        return Register(file in ("v", "a"), base + first, int(found[4] or first) - first + 1)

    def constant(self, bits: int) -> int:
        """The constant's bit pattern, for an instruction that reads `bits` bits."""
        if "." in self.text:
            code = {16: "<e", 32: "<f", 64: "<d"}[bits]
            return int.from_bytes(struct.pack(code, float(self.text)), "little")
        return int(self.text, 0) & ((1 << bits) - 1)


@dataclass
class Instruction:
    name: str
    operands: list[Operand]
    modifiers: dict[str, Any]

    def take(self, modifier: str, default: Any = 0) -> Any:
        """Removes a modifier and returns its value. Any that no decoder takes is an error."""
        return self.modifiers.pop(modifier, default)


@dataclass(frozen=True)
class Program:
    arch: str
    wave_size: int
    lines: list[str]
    labels: dict[str, int]
    descriptor: dict[str, int]
    """The kernel descriptor's fields, without their `.amdhsa_` prefix."""

    @property
    def is_rdna(self) -> bool:
        return not self.arch.startswith("gfx9")

    @property
    def scratch_bytes(self) -> int:
        """Each lane's private memory, which holds spilled registers."""
        return self.descriptor["private_segment_fixed_size"]


def parse_program(assembly: str, arch: str) -> Program:
    code, _, tail = assembly.partition(".amdhsa_kernel")
    descriptor = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", tail)}
    lines: list[str] = []
    labels = {}
    for commented in code.splitlines():
        line = commented.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif line and not line.startswith("."):
            lines.append(line)

    def half_of_distance(found: re.Match[str]) -> str:
        distance = labels[found[1]] - labels[found[2]]
        return hex(distance >> (32 if found[3] == ">>32" else 0) & 0xFFFFFFFF)

    lines = [_LONG_JUMP.sub(half_of_distance, line) for line in lines]
    return Program(
        arch, 32 if descriptor.get("wavefront_size32") else 64, lines, labels, descriptor
    )


def parse_instruction(line: str) -> Instruction:
    name, _, rest = line.strip().partition(" ")
    if not rest:
        return Instruction(name, [], {})
    *operands, tail = rest.split(", ")
    last, *modifiers = tail.split()
    return Instruction(
        name, [_operand(x) for x in (*operands, last)], dict(map(_modifier, modifiers))
    )


def _operand(text: str) -> Operand:
    def strip(pattern: str) -> bool:
        nonlocal text
        if found := re.fullmatch(pattern, text):
            text = found[1] or found[2]
        return found is not None

    is_negated = strip(r"neg\((.*)\)|-(\D.*)")
    is_absolute = strip(r"abs\((.*)\)|\|(.*)\|")
    is_sign_extended = strip(r"sext\((.*)\)")
    return Operand(text, is_negated, is_absolute, is_sign_extended)


def _modifier(text: str) -> tuple[str, Any]:
    name, _, value = text.partition(":")
    if value.startswith("["):
        return name, [int(x) for x in value[1:-1].split(",")]
    return name, int(value, 0) if re.match(r"-?\d", value) else value or 1
