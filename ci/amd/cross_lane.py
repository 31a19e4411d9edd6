"""Instructions that move values between the lanes of a wave. A row is 16 lanes."""

from __future__ import annotations

import re

import numpy as np

from .assembly import Instruction, Unsupported
from .operands import dword_reader, scalar_reader, writer
from .wave import Array, Step, Wave


def dpp(instruction: Instruction, wave_size: int) -> tuple[Array, Array]:
    """The lane that each lane reads its first operand from (-1 for none), and which lanes write."""
    take, lane = instruction.take, np.arange(wave_size)
    row, column = lane & ~15, lane & 15
    source: Array
    if quad := take("quad_perm"):
        source = lane & ~3 | np.array(quad)[lane & 3]
    elif count := take("row_ror"):
        source = row | (column - count) & 15
    elif count := take("row_shr"):
        source = np.where(column >= count, lane - count, -1)
    elif count := take("row_shl"):
        source = np.where(column + count < 16, lane + count, -1)
    elif mask := take("row_xmask") or 15 * take("row_mirror") or 7 * take("row_half_mirror"):
        source = lane ^ mask
    elif last := take("row_bcast"):
        source = np.where(lane > last, row - 1 if last == 15 else last, -1)
    else:
        source = row | instruction.modifiers.pop("row_share")
    enabled = (take("row_mask") >> lane // 16 & take("bank_mask") >> column // 4 & 1) == 1
    take("fi")  # Inactive lanes can always be read here.
    return source, enabled if take("bound_ctrl") else enabled & (source >= 0)


def _read_first_lane(instruction: Instruction, wave_size: int) -> Step:
    result, read = instruction.operands[0].register, dword_reader(instruction.operands[1])
    return lambda wave: wave.write_scalar(result, int(read(wave)[wave.active.argmax()]))


def _read_lane(instruction: Instruction, wave_size: int) -> Step:
    result, source, index = instruction.operands
    register, read, lane = result.register, dword_reader(source), scalar_reader(index)
    return lambda wave: wave.write_scalar(register, int(read(wave)[lane(wave) % wave_size]))


def _write_lane(instruction: Instruction, wave_size: int) -> Step:
    number = instruction.operands[0].register.first
    value, lane = map(scalar_reader, instruction.operands[1:])

    def step(wave: Wave) -> None:
        wave.vgprs[number, lane(wave) % wave_size] = value(wave)

    return step


def _swap_rows(instruction: Instruction, wave_size: int) -> Step:
    """Swaps the first register's odd groups of 16 or 32 lanes with the second's even groups."""
    first, second = (x.register.first for x in instruction.operands)
    width = 16 if "permlane16" in instruction.name else 32
    odd = np.flatnonzero(np.arange(wave_size) & width)
    even = odd - width

    def step(wave: Wave) -> None:
        vgprs = wave.vgprs
        vgprs[first, odd], vgprs[second, even] = vgprs[second, even], vgprs[first, odd]

    return step


def _permute_rows(instruction: Instruction, wave_size: int) -> Step:
    """Each lane picks, by a nibble of two scalars, a lane of its own row or (x16) of the other."""
    instruction.take("op_sel")  # These bits say what reading an inactive lane gives.
    result, source, *selectors = instruction.operands
    write, read, (low, high) = (
        writer(result, "b32"),
        dword_reader(source),
        map(scalar_reader, selectors),
    )
    lane = np.arange(wave_size, dtype=np.uint64)
    row = (lane & 48) ^ (16 if "x16" in instruction.name else 0)

    def step(wave: Wave) -> None:
        nibbles = np.uint64(low(wave) | high(wave) << 32)
        write(wave, read(wave)[row | nibbles >> lane % 16 * 4 & 15])

    return step


def _bpermute(instruction: Instruction, wave_size: int) -> Step:
    write, offset = writer(instruction.operands[0], "b32"), instruction.take("offset")
    address, read = map(dword_reader, instruction.operands[1:])

    def step(wave: Wave) -> None:
        offered = np.where(wave.active, read(wave), 0)
        write(wave, offered[(address(wave) + offset) // 4 % wave_size])

    return step


def _swizzle(instruction: Instruction, wave_size: int) -> Step:
    pattern = instruction.take("offset")
    if not (found := re.fullmatch(r"swizzle\((SWAP|REVERSE),(\d+)\)", str(pattern))):
        raise Unsupported(f"unknown pattern {pattern}")
    source = np.arange(wave_size) ^ (int(found[2]) - (found[1] == "REVERSE"))
    write, read = writer(instruction.operands[0], "b32"), dword_reader(instruction.operands[1])
    return lambda wave: write(wave, np.where(wave.active, read(wave), 0)[source])


DECODERS = {
    "v_readfirstlane_b32": _read_first_lane,
    "v_readlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_permlane16_swap_b32": _swap_rows,
    "v_permlane32_swap_b32": _swap_rows,
    "v_permlane16_b32": _permute_rows,
    "v_permlanex16_b32": _permute_rows,
    "ds_bpermute_b32": _bpermute,
    "ds_swizzle_b32": _swizzle,
}
