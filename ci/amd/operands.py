"""Turns operands into functions that read and write a wave's registers.

A type is named as in a mnemonic, such as "f32" or "b16". A scalar or a constant is read as an array
of one element, which broadcasts over the lanes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .assembly import Operand
from .wave import Array, Wave

Reader = Callable[[Wave], Array]
Writer = Callable[[Wave, Array], None]

DTYPES: dict[str, np.dtype[Any]] = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in {"b": "u", "u": "u", "i": "i", "f": "f"}.items()
    for bits in (16, 32, 64)
}


class Field(NamedTuple):
    """Some bits of a 32-bit register."""

    shift: int
    bits: int


LOW_HALF, HIGH_HALF = Field(0, 16), Field(16, 16)
SDWA_FIELDS = {
    **{f"BYTE_{i}": Field(8 * i, 8) for i in range(4)},
    "WORD_0": LOW_HALF,
    "WORD_1": HIGH_HALF,
    "DWORD": Field(0, 32),
}


def scalar_reader(operand: Operand, bits: int = 32) -> Callable[[Wave], int]:
    """Reads one register or a pair. `bits` is the width of a constant."""
    if not operand.is_register:
        value = operand.constant(bits)
        return lambda wave: value
    _, first, dwords = operand.register
    if dwords == 2:
        return lambda wave: wave.sgprs[first] | wave.sgprs[first + 1] << 32
    return lambda wave: wave.sgprs[first]


def dword_reader(operand: Operand, index: int = 0, bits: int = 32) -> Reader:
    """Reads the operand's `index`-th register as it is. `bits` is the width of a constant."""
    if not operand.is_register:
        value = np.array([operand.constant(bits)], np.uint32)
        return lambda wave: value
    number = operand.register.first + index
    if operand.register.is_vector:
        return lambda wave: wave.vgprs[number]
    return lambda wave: np.array([wave.sgprs[number]], np.uint32)


def reader(
    operand: Operand, type: str, field: Field | None = None, from_lanes: Array | None = None
) -> Reader:
    """Reads a value. Lane i reads lane `from_lanes[i]`, or gets 0 if that is negative."""
    dtype = DTYPES[type]
    if dtype.itemsize == 8:
        return _with_sign(_qword_reader(operand, dtype), operand, dtype)
    read = dword_reader(operand, bits=8 * dtype.itemsize)
    if from_lanes is not None:
        read = _then(read, lambda x: np.where(from_lanes >= 0, x[from_lanes], np.uint32(0)))
    if field := HIGH_HALF if operand.is_high_half else field:
        above, rest = 32 - field.bits - field.shift, 32 - field.bits
        extended = np.int32 if operand.is_sign_extended else np.uint32
        read = _then(read, lambda x: ((x << above).view(extended) >> rest).view(np.uint32))
    if dtype.itemsize == 2:
        read = _then(read, lambda x: x.astype(np.uint16).view(dtype))
    elif dtype != np.uint32:
        read = _then(read, lambda x: x.view(dtype))
    return _with_sign(read, operand, dtype)


def _then(read: Reader, change: Callable[[Array], Array]) -> Reader:
    return lambda wave: change(read(wave))


def _qword_reader(operand: Operand, dtype: np.dtype[Any]) -> Reader:
    if not operand.is_register:
        value = np.array([operand.constant(64)], np.uint64).view(dtype)
        return lambda wave: value
    low, high = dword_reader(operand), dword_reader(operand, 1)
    return lambda wave: (high(wave).astype(np.uint64) << 32 | low(wave)).view(dtype)


def _with_sign(read: Reader, operand: Operand, dtype: np.dtype[Any]) -> Reader:
    """`abs` and `neg` act on the sign bit, also in a select, whose operands have no float type."""
    unsigned, sign = f"u{dtype.itemsize}", 1 << (8 * dtype.itemsize - 1)
    if operand.is_absolute:
        read = _then(read, lambda x: (x.view(unsigned) & (sign - 1)).view(dtype))
    if operand.is_negated:
        read = _then(read, lambda x: (x.view(unsigned) ^ sign).view(dtype))
    return read


def writer(
    operand: Operand,
    type: str,
    field: Field | None = None,
    keeps_rest: bool = True,
    enabled: Array | None = None,
) -> Writer:
    """Converts a result to `type`, and writes it to the lanes that are active and `enabled`.

    A result that fills only a field of its register either keeps the other bits or clears them.
    """
    register, dtype = operand.register, DTYPES[type]
    number, unsigned = register.first, np.dtype(f"u{dtype.itemsize}")
    if not register.is_vector:
        return lambda wave, x: wave.write_scalar(register, int(x.astype(dtype).view(unsigned)[0]))
    if dtype.itemsize == 2:
        field = HIGH_HALF if operand.is_high_half else field or LOW_HALF

    def write(wave: Wave, values: Array) -> None:
        bits = values.astype(dtype, copy=False).view(unsigned)
        lanes = wave.active if enabled is None else wave.active & enabled
        if field:
            mask = np.uint32(((1 << field.bits) - 1) << field.shift)
            bits = (bits.astype(np.uint32) << field.shift) & mask
            if keeps_rest:
                bits = bits | (wave.vgprs[number] & ~mask)
        elif dtype.itemsize == 8:
            np.copyto(wave.vgprs[number + 1], (bits >> 32).astype(np.uint32), where=lanes)
            bits = bits.astype(np.uint32)
        np.copyto(wave.vgprs[number], bits, where=lanes)

    return write
