"""Runs one launch: decodes its kernel, starts its waves, and runs them in a random order."""

from __future__ import annotations

import functools
import random
import re
import struct
from dataclasses import dataclass

import numpy as np

from . import cross_lane, matrix, memory, scalar, vector
from .assembly import TTMP, Program, Unsupported, parse_instruction, parse_program
from .wave import Array, Memory, OutOfBounds, Step, Wave

_KERNARG_ADDRESS = 1 << 12
_HIDDEN_ARGUMENT_BYTES = 256
_RESIDENT_WORKGROUPS = 8
_MOST_STEPS = 5_000_000  # Between two barriers. A wave that takes more is stuck.
_ZERO_SYSTEM_SGPRS = ("workgroup_id_y", "workgroup_id_z", "private_segment_wavefront_offset")

# These only order, time or hint, or keep caches coherent. None of that is modelled. gfx12's barrier
# has two halves, and a wave arrives at the second.
_WITHOUT_EFFECT = re.compile(
    r"s_waitcnt(_(vscnt|depctr))?|s_wait_(alu|(load|store|ds|km)cnt(_dscnt)?)|[sv]_nop|s_delay_alu"
    r"|s_clause|s_setprio|s_set_inst_prefetch_distance|s_sendmsg|s_barrier_signal"
    r"|buffer_(inv|invl2|wbl2|wbinvl1_vol|gl[01]_inv)|global_(inv|wb)"
)


@dataclass(frozen=True)
class Launch:
    kernel: str
    assembly: str
    arch: str
    workgroups: int
    waves: int
    """In each workgroup."""
    lds_bytes: int
    arguments: bytes
    allocations: dict[int, Array]
    """The bytes of each tensor's storage, by address. No other global memory exists."""


def run(launch: Launch, order: random.Random) -> int:
    """Returns the number of atomics executed.

    A few workgroups take turns, a barrier at a time. Between barriers, each wave runs alone.
    """
    program, steps = _decode_program(launch.assembly, launch.arch)
    kernarg = _kernarg_segment(launch, program)
    global_memory = Memory("global", {_KERNARG_ADDRESS: kernarg, **launch.allocations})
    pending = order.sample(range(launch.workgroups), launch.workgroups)
    resident: list[list[Wave]] = []
    with np.errstate(all="ignore"):  # Overflows and NaNs are results like any other.
        while pending or resident:
            while pending and len(resident) < _RESIDENT_WORKGROUPS:
                resident.append(_start_workgroup(launch, program, pending.pop(), global_memory))
            waves = resident.pop(order.randrange(len(resident)))
            order.shuffle(waves)
            for wave in waves:
                _run_to_barrier(wave, program, steps)
            if waiting := [wave for wave in waves if not wave.has_ended]:
                resident.append(waiting)
    return global_memory.atomics


def _run_to_barrier(wave: Wave, program: Program, steps: list[Step]) -> None:
    wave.is_at_barrier = False
    for _ in range(_MOST_STEPS):
        pc = wave.pc
        wave.pc += 1
        try:
            steps[pc](wave)
        except (OutOfBounds, ValueError) as error:
            raise type(error)(f"`{program.lines[pc]}`: {error}") from None
        if wave.is_at_barrier or wave.has_ended:
            return
    raise TimeoutError(f"a wave is stuck near `{program.lines[wave.pc]}`")


def _kernarg_segment(launch: Launch, program: Program) -> Array:
    """The arguments, and after them the hidden ones, which start with the grid's size."""
    size, given = program.descriptor["kernarg_size"], len(launch.arguments)
    if size not in (given, given + _HIDDEN_ARGUMENT_BYTES):
        raise ValueError(f"the kernel takes {size} bytes of arguments, and was given {given}")
    grid = struct.pack("<3I3H", launch.workgroups, 1, 1, launch.waves * program.wave_size, 1, 1)
    # The compiler may widen a scalar load past the last argument, within the segment's alignment.
    padded = (launch.arguments + grid).ljust(size + -size % 64, b"\0")
    return np.frombuffer(padded, np.uint8)


def _user_sgprs(launch: Launch, program: Program) -> dict[int, int]:
    """The scalar registers that the descriptor asks to have filled. The rest stay poisoned."""

    def asked(field: str) -> int:
        return program.descriptor.get(f"user_sgpr_{field}", 0)

    first = 4 * asked("private_segment_buffer") + 2 * (asked("dispatch_ptr") + asked("queue_ptr"))
    preloaded = np.frombuffer(launch.arguments, np.uint32)[: asked("kernarg_preload_length")]
    after = first + 2 * (1 + asked("dispatch_id") + asked("flat_scratch_init"))
    sgprs = {first: _KERNARG_ADDRESS, first + 1: 0, **dict(enumerate(preloaded.tolist(), after))}
    if asked("private_segment_buffer"):
        sgprs |= enumerate((0, 0, program.scratch_bytes, memory.ADD_TID))
    return sgprs


def _start_workgroup(
    launch: Launch, program: Program, workgroup: int, global_memory: Memory
) -> list[Wave]:
    lds = Memory.poisoned("LDS", launch.lds_bytes + program.descriptor["group_segment_fixed_size"])
    waves = []
    for index in range(launch.waves):
        wave = Wave(program.wave_size, global_memory, lds, program.scratch_bytes)
        wave.vgprs[0] = index * wave.size + np.arange(wave.size)
        if program.arch.startswith(
            "gfx12"
        ):  # The workgroup's x, its y and z, and the wave's index.
            ids = {TTMP + 9: workgroup, TTMP + 7: 0, TTMP + 8: index << 25}
        else:
            zeros = sum(program.descriptor.get(f"system_sgpr_{x}", 0) for x in _ZERO_SYSTEM_SGPRS)
            ids = dict(enumerate([workgroup] + [0] * zeros, program.descriptor["user_sgpr_count"]))
        for number, value in (_user_sgprs(launch, program) | ids).items():
            wave.sgprs[number] = value
        waves.append(wave)
    return waves


@functools.lru_cache(8)
def _decode_program(assembly: str, arch: str) -> tuple[Program, list[Step]]:
    """Decodes every line, so that an unknown one is an error even if no wave reaches it."""
    program, steps = parse_program(assembly, arch), {}
    for line in dict.fromkeys(program.lines):
        try:
            steps[line] = _decode_dual(line, program) if "::" in line else _decode(line, program)
        except (Unsupported, LookupError, ValueError) as error:
            raise Unsupported(f"`{line}`: {error}") from None
    return program, [steps[line] for line in program.lines]


def _decode(line: str, program: Program) -> Step:
    if _WITHOUT_EFFECT.fullmatch(line.split()[0]):
        return lambda wave: None
    instruction = parse_instruction(line)
    name = instruction.name = re.sub(r"_(e32|e64|dpp|sdwa)(?=_|$)", "", instruction.name)
    if name in cross_lane.DECODERS:
        step = cross_lane.DECODERS[name](instruction, program.wave_size)
    elif name.startswith(("v_mfma", "v_wmma")):
        step = matrix.decode(instruction, program)
    elif name.startswith("v_"):
        step = vector.decode(instruction, program)
    elif name.startswith("s_load"):
        step = memory.decode_scalar_load(instruction)
    elif name.startswith("s_"):
        step = scalar.decode(instruction, program)
    else:
        step = memory.decode(instruction, program)
    if instruction.modifiers:
        raise Unsupported(f"unknown modifiers {', '.join(instruction.modifiers)}")
    return step


def _decode_dual(line: str, program: Program) -> Step:
    """RDNA's pair of instructions, both of which read their operands before either writes."""
    halves = line.split("::")
    first, second = (_decode(half, program) for half in halves)
    number = parse_instruction(halves[0]).operands[0].register.first

    def step(wave: Wave) -> None:
        before = wave.vgprs[number].copy()
        first(wave)
        after, wave.vgprs[number] = wave.vgprs[number].copy(), before
        second(wave)
        wave.vgprs[number] = after

    return step
