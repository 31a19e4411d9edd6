"""Loads, stores and atomics, on global memory, LDS and scratch. Each takes effect at once."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .assembly import M0, Instruction, Operand, Program, Unsupported
from .operands import HIGH_HALF, Reader, dword_reader, reader, scalar_reader, writer
from .scalar import signed
from .wave import DWORD, Array, Memory, Step, Wave

ADD_TID = 1 << 23
"""In a buffer resource's last dword: each lane has its own part. gfx90a spills to such a buffer."""

_CACHE_POLICIES = ("sc0", "sc1", "nt", "glc", "slc", "dlc", "th", "scope")
_MNEMONIC = re.compile(
    r"(?P<space>global|flat|buffer|scratch|ds)_(?P<verb>load|read|store|write)"
    r"(?P<pair>2|_2addr)?(?P<strided>st64|_stride64)?(?P<to_lds>_lds)?(?:_d16(?:_hi)?)?"
    r"_(?P<type>dword(?:x[234])?|[su]?byte|[su]?short|[biu]\d+)(?:_d16(?:_hi)?|_tr_b(?P<tr>8|16))?"
)


class _Access(NamedTuple):
    memory: Memory
    addresses: Array
    lanes: Array
    """The lanes that take part. An active lane that does not is out of its buffer's range."""


Locate = Callable[[Wave], _Access]


def decode_scalar_load(instruction: Instruction) -> Step:
    if not re.fullmatch(r"s_load_(dword(x\d+)?|b(32|64|96|128|256|512))", instruction.name):
        raise Unsupported("unknown instruction")
    _, first, dwords = instruction.operands[0].register
    base, offset = map(scalar_reader, instruction.operands[1:])
    immediate = instruction.take("offset")

    def step(wave: Wave) -> None:
        address = (base(wave) + signed(offset(wave)) + immediate) & ~3
        data = wave.memory.read(np.array([address]), 4 * dwords)
        wave.sgprs[first : first + dwords] = data.view(np.uint32)[0].tolist()

    return step


def decode(instruction: Instruction, program: Program) -> Step:
    for policy in _CACHE_POLICIES:
        instruction.take(policy)
    name, operands, offset = instruction.name, instruction.operands, instruction.take("offset")
    if re.fullmatch(r"global_atomic_(add(_u32)?|swap(_b32)?)", name):
        return _atomic(instruction, _locator("global", operands[-3], instruction, offset, program))
    if not (parts := _MNEMONIC.fullmatch(name)):
        raise Unsupported("unknown instruction")
    space, size, is_load = parts["space"], _size(parts["type"]), parts["verb"] in ("load", "read")
    offsets = [0]
    if parts["pair"]:
        unit = size * (64 if parts["strided"] else 1)
        offsets = [unit * instruction.take(x) for x in ("offset0", "offset1")]

    def locator(address: Operand) -> Locate:
        return _locator(space, address, instruction, offset, program)

    if parts["to_lds"] or instruction.take("lds"):
        return _load_to_lds(locator(operands[0]), size, offset)
    if is_load:
        deliver = _delivery(instruction, parts, size, program)
        return _load(locator(operands[1]), offsets, size, deliver)
    if space == "buffer":
        address, data = operands[1], operands[:1]
    else:
        address, data = operands[0], operands[1 : 1 + len(offsets)]
    start = 2 if "_hi" in name else 0
    return _store(locator(address), offsets, data, slice(start, start + size))


def _size(type: str) -> int:
    if type.startswith("dword"):
        return 4 * int(type[6:] or 1)
    return 1 if type.endswith("byte") else 2 if type.endswith("short") else int(type[1:]) // 8


def _lane_addresses(operand: Operand, wave_size: int) -> Reader:
    if operand.text == "off":
        return lambda wave: np.zeros(wave_size, np.int64)
    read = reader(operand, "i64" if operand.register.dwords == 2 else "u32")
    return lambda wave: read(wave).astype(np.int64)


def _locator(
    space: str, address: Operand, instruction: Instruction, offset: int, program: Program
) -> Locate:
    read, last = _lane_addresses(address, program.wave_size), instruction.operands[-1]
    if space == "ds":
        return lambda wave: _Access(wave.lds, (read(wave) + offset) & DWORD, wave.active)
    base = scalar_reader(Operand("0") if last.text == "off" or space == "flat" else last)
    if space in ("global", "flat"):
        return lambda wave: _Access(wave.memory, read(wave) + (base(wave) + offset), wave.active)

    private = np.arange(program.wave_size) * program.scratch_bytes
    if space == "scratch":
        return lambda wave: _Access(
            wave.scratch, private + read(wave) + base(wave) + offset, wave.active
        )
    resource = instruction.operands[-2].register.first
    instruction.take("offen")

    def in_buffer(wave: Wave) -> _Access:
        low, high, size, flags = wave.sgprs[resource : resource + 4]
        start, offsets = (low | (high & 0xFFFF) << 32) + base(wave), read(wave) + offset
        if flags & ADD_TID:  # `start` counts the bytes of all lanes.
            return _Access(wave.scratch, private + start // wave.size + offsets, wave.active)
        # Triton masks a lane by sending it out of range, where a load gives 0 and a store is lost.
        return _Access(wave.memory, start + offsets, wave.active & (offsets < size))

    return in_buffer


def _gather(access: _Access, offsets: list[int], size: int) -> Array:
    """`[lane, byte]`, with zeros for the lanes that take no part."""
    memory, addresses, lanes = access
    data = np.zeros((len(lanes), size * len(offsets)), np.uint8)
    for i, offset in enumerate(offsets):
        data[lanes, i * size : (i + 1) * size] = memory.read(addresses[lanes] + offset, size)
    return data


def _load(
    locate: Locate, offsets: list[int], size: int, deliver: Callable[[Wave, Array], None]
) -> Step:
    return lambda wave: deliver(wave, _gather(locate(wave), offsets, size))


def _delivery(
    instruction: Instruction, parts: re.Match[str], size: int, program: Program
) -> Callable[[Wave, Array], None]:
    """A function that puts each lane's loaded bytes in its registers."""
    result, name = instruction.operands[0], instruction.name
    is_signed = parts["type"].startswith(("sbyte", "sshort", "i"))
    element: np.dtype[Any] = np.dtype(f"{'i' if is_signed else 'u'}{min(size, 4)}")
    if "_d16" in name:  # With ECC on, CDNA clears the register's other half.
        write = writer(result, "b16", HIGH_HALF if "_hi" in name else None, program.is_rdna)
        return lambda wave, data: write(wave, data.view(element)[:, 0])
    (_, first, dwords), transposed_bits = result.register, int(parts["tr"] or 0)

    def deliver(wave: Wave, data: Array) -> None:
        if transposed_bits:  # Each 16 lanes load a matrix 16 wide, and each takes a column of it.
            items = data.view(f"u{transposed_bits // 8}")
            columns = items.reshape(-1, items.shape[1], 16).swapaxes(1, 2)
            data = np.ascontiguousarray(columns).reshape(wave.size, -1)
        values = data.view(element).astype(np.uint32).T
        np.copyto(wave.vgprs[first : first + dwords], values, where=wave.active)

    return deliver


def _load_to_lds(locate: Locate, size: int, offset: int) -> Step:
    def step(wave: Wave) -> None:
        targets = wave.sgprs[M0] + offset + size * np.arange(wave.size)
        wave.lds.write(targets[wave.active], _gather(locate(wave), [0], size)[wave.active])

    return step


def _store(locate: Locate, offsets: list[int], data: list[Operand], stored: slice) -> Step:
    registers = [x.register for x in data]

    def step(wave: Wave) -> None:
        memory, addresses, lanes = locate(wave)
        for offset, (_, first, dwords) in zip(offsets, registers, strict=True):
            values = np.ascontiguousarray(wave.vgprs[first : first + dwords].T).view(np.uint8)
            memory.write(addresses[lanes] + offset, values[lanes, stored])

    return step


def _atomic(instruction: Instruction, locate: Locate) -> Step:
    *results, _, data, _ = instruction.operands
    read, adds = dword_reader(data), "_add" in instruction.name
    returned = [x.register.first for x in results]

    def step(wave: Wave) -> None:
        memory, addresses, lanes = locate(wave)
        for lane in np.flatnonzero(lanes):
            address = addresses[lane : lane + 1]
            old = memory.read(address, 4).view(np.uint32)
            memory.write(address, (old * adds + read(wave)[lane]).view(np.uint8))
            wave.vgprs[returned, lane] = old[0, 0]
            memory.atomics += 1

    return step
