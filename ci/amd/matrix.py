"""The matrix instructions, D = A B + C: CDNA's MFMA and RDNA's WMMA.

For tiles of `size` rows, lane i holds part of row i % size of A, and of that column of B, C and D.
Products are summed in fp64, and rounded once.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from .arithmetic import bf16_values, flushed
from .assembly import Instruction, Operand, Program, Unsupported
from .operands import DTYPES, Reader, dword_reader
from .wave import Array, Step, Wave


def _minifloat(exponent_bits: int, fraction_bits: int) -> Array:
    """The value of each code of a small float, as if none stood for an infinity or a NaN."""
    code = np.arange(2 << (exponent_bits + fraction_bits))
    exponent = code >> fraction_bits & ((1 << exponent_bits) - 1)
    significand = code % (1 << fraction_bits) / (1 << fraction_bits) + (exponent > 0)
    bias, sign = (1 << (exponent_bits - 1)) - 1, np.where(code < len(code) // 2, 1, -1)
    return np.asarray(sign * significand * 2.0 ** (np.maximum(exponent, 1) - bias))


_E2M1 = _minifloat(2, 1)
_E4M3 = np.where(np.arange(256) % 128 == 127, np.nan, _minifloat(4, 3))
_E5M2 = (np.arange(256, dtype=np.uint16) << 8).view(np.float16)
_BLOCK_FORMATS: dict[int, Array] = {0: _E4M3, 1: _E5M2, 4: _E2M1}
_BLOCK = 32


def decode(instruction: Instruction, program: Program) -> Step:
    pattern = r"v_(?:mfma|wmma)(?:_scale)?_f32_(16|32)x\1x\d+_?(f16|bf16|f32|xf32|f8f6f4)(?:_1k)?"
    if not (found := re.fullmatch(pattern, instruction.name)):
        raise Unsupported("unknown instruction")
    size, type = int(found[1]), found[2]
    d, a, b, c, *_ = instruction.operands
    if type == "f8f6f4":
        read_a, read_b = _block_scaled_factors(instruction, size)
    else:
        read_a, read_b = (_factor(x, type, size, program.arch) for x in (a, b))
    _, first, dwords = d.register
    rows, columns = _result_rows(dwords, size, program), np.arange(program.wave_size) % size
    read_c = _registers(c) if c.is_register else dword_reader(c)

    def step(wave: Wave) -> None:
        total = (read_a(wave) @ read_b(wave).T)[rows, columns] + read_c(wave).view(np.float32)
        wave.vgprs[first : first + dwords] = total.astype(np.float32).view(np.uint32)

    return step


def _result_rows(dwords: int, size: int, program: Program) -> Array:
    """`[register, lane]`: the row of C and D that each holds."""
    register, group = np.arange(dwords)[:, None], np.arange(program.wave_size) // size
    if program.arch.startswith("gfx11"):
        return 2 * register + group
    if program.is_rdna:
        return 8 * group + register
    return 8 * (register // 4) + 4 * group + register % 4


def _registers(operand: Operand) -> Reader:
    _, first, dwords = operand.register
    return lambda wave: wave.vgprs[first : first + dwords]


def _factor(operand: Operand, type: str, size: int, arch: str) -> Reader:
    """Reads A, or B transposed, as `[size, K]`."""
    read = _registers(operand)
    special: dict[str, Callable[[Array], Array]] = {
        "bf16": lambda x: bf16_values(x.view(np.uint16)),
        "xf32": lambda x: (x & 0xFFFFE000).view(np.float32),
    }
    values_of = special.get(type, lambda x: x.view(DTYPES[type]))
    flushes_subnormals = arch == "gfx90a" and type != "f32"

    def factor(wave: Wave) -> Array:
        lanes = np.ascontiguousarray(read(wave).T)
        if arch.startswith("gfx11"):
            if not np.array_equal(lanes[:size], lanes[size:]):
                raise ValueError("both halves of the wave must hold the same operand")
            lanes = lanes[:size]
        values = values_of(lanes)
        if flushes_subnormals:
            values = flushed(values, values.dtype)
        by_row = values.reshape(-1, size, values.shape[1]).swapaxes(0, 1)
        return by_row.reshape(size, -1).astype(np.float64)

    return factor


def _block_scaled_factors(instruction: Instruction, size: int) -> list[Reader]:
    take, operands = instruction.take, instruction.operands
    formats = take("cbsz"), take("blgp")
    low, high = take("op_sel", [0, 0]), take("op_sel_hi", [0, 0])
    scales = operands[4:] or [Operand("127")] * 2  # An exponent of 127 scales by 1.
    return [
        _block_scaled(
            operands[1 + i], _BLOCK_FORMATS[formats[i]], scales[i], low[i] + 2 * high[i], size
        )
        for i in (0, 1)
    ]


def _block_scaled(operand: Operand, table: Array, scales: Operand, byte: int, size: int) -> Reader:
    read, read_scales = _registers(operand), dword_reader(scales)

    def factor(wave: Wave) -> Array:
        codes = np.ascontiguousarray(read(wave).T).view(np.uint8)
        if table is _E2M1:  # A lane holds one block.
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(-1, size, _BLOCK).swapaxes(0, 1)
        else:  # A lane holds 16 codes from each half of K.
            codes = codes.reshape(-1, size, 2, 16).transpose(1, 2, 0, 3).reshape(size, -1, _BLOCK)
        exponents = np.broadcast_to(read_scales(wave) >> 8 * byte & 255, wave.size)
        powers = np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127.0))
        return np.reshape(table[codes] * powers.reshape(-1, size).T[..., None], (size, -1))

    return factor
