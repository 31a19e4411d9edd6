"""Decodes the vector ALU's instructions: their operands, modifiers and side results."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from . import arithmetic
from .arithmetic import COMPARISONS, MIXED, UNIFORM, Function
from .assembly import EXEC, Instruction, Operand, Program, Register, Unsupported
from .cross_lane import dpp
from .operands import (
    DTYPES,
    HIGH_HALF,
    LOW_HALF,
    SDWA_FIELDS,
    Reader,
    Writer,
    reader,
    scalar_reader,
    writer,
)
from .wave import DWORD, POISON, Array, Step, Wave

# On CDNA, every other 16-bit instruction clears its register's high half.
_KEEP_HIGH_HALF = ("fma_f16", "mad_u16", "mad_i16", "bitop3", "med3", "max3", "min3")
_ACCUMULATING = ("mac", "fmac", "dot2acc_f32")  # The result is also the last operand.


class _Routing:
    """The lanes and bits that an instruction's modifiers choose for each operand."""

    def __init__(self, instruction: Instruction, program: Program, name: str) -> None:
        self._instruction = instruction
        self._from_lanes, self._enabled = None, None
        if "row_mask" in instruction.modifiers:
            self._from_lanes, self._enabled = dpp(instruction, program.wave_size)
        self._is_high: list[int] = instruction.take("op_sel", [0] * 4)
        self._keeps_rest = program.is_rdna or any(self._is_high) or name.startswith(_KEEP_HIGH_HALF)

    def sources(self, operands: Sequence[Operand], types: Sequence[str]) -> list[Reader]:
        readers = []
        for i, operand in enumerate(operands):
            field = HIGH_HALF if self._is_high[i] and types[i].endswith("16") else None
            if selector := self._instruction.take(f"src{i}_sel"):
                field = SDWA_FIELDS[selector]
            readers.append(reader(operand, types[i], field, None if i else self._from_lanes))
        return readers

    def result(self, type: str) -> Writer:
        result, *sources = self._instruction.operands
        is_high = type.endswith("16") and any(self._is_high[len(sources) :])
        field, keeps_rest = HIGH_HALF if is_high else None, self._keeps_rest
        if selector := self._instruction.take("dst_sel"):
            unused = self._instruction.take("dst_unused")
            field = SDWA_FIELDS[selector]
            keeps_rest = {"UNUSED_PAD": False, "UNUSED_PRESERVE": True}[unused]
        return writer(result, type, field, keeps_rest, self._enabled)


def decode(instruction: Instruction, program: Program) -> Step:
    # These parts of a mnemonic name an encoding or a generation's spelling, not an operation.
    name = re.sub(r"^[vs]_(dual_|s_)?|_(nc|num)(?=_)", "", instruction.name)
    operation, _, type = name.rpartition("_")
    if name.startswith("pk_"):
        return _packed(instruction, operation.removeprefix("pk_"), type)
    if name.startswith("fma_mix"):
        return _mixed_precision_fma(instruction, operation, type)
    if operation == "swap":
        return _swap(instruction, type)

    operands, routing = instruction.operands, _Routing(instruction, program, name)
    if operation.startswith("cmp"):
        return _compare(operands, routing, operation, type, program.wave_size)
    if operation == "cndmask":
        return _select(operands, routing, type)
    if operation == "div_scale" or re.fullmatch(r"mad(_co)?_[iu]64", operation):
        return _with_flag(operands, routing, operation, type)
    if re.fullmatch(r"(add|sub)[bc]?(rev)?_co(_ci)?", operation):
        return _with_carry(operands, routing, operation)

    types, function = _function(instruction, name, program.wave_size)
    accumulator = operands[:1] if operation in _ACCUMULATING else []
    sources = routing.sources(operands[1:] + accumulator, types[1:])
    write, compute = (
        routing.result(types[0]),
        _with_output_modifiers(instruction, function, types[0]),
    )
    return lambda wave: write(wave, compute(*[read(wave) for read in sources]))


def _function(instruction: Instruction, name: str, wave_size: int) -> tuple[list[str], Function]:
    """The types of the result and the operands, and what is computed from the operands."""
    operation, _, type = name.rpartition("_")
    if name in MIXED:
        return MIXED[name][0].split(), MIXED[name][1]
    if operation in UNIFORM:
        return [type] * 4, UNIFORM[operation]
    if operation == "bitop3":
        return [type] * 4, arithmetic.bitop3(instruction.take("bitop3"))
    if operation in ("mbcnt_lo_u32", "mbcnt_hi_u32"):
        shift = 32 if "hi" in operation else 0
        below = np.array([((1 << i) - 1) >> shift & DWORD for i in range(wave_size)], np.uint32)
        return [type] * 3, lambda mask, count: np.bitwise_count(mask & below) + count
    if found := re.fullmatch(r"cvt_([fiu]\d\d)", operation):
        dtype = DTYPES[found[1]]
        return [
            found[1],
            type,
        ], lambda x: x if dtype.kind == "f" else arithmetic.saturated(x, dtype)
    raise Unsupported("unknown instruction")


def _with_output_modifiers(instruction: Instruction, function: Function, type: str) -> Function:
    factor = instruction.take("mul", 1) / instruction.take("div", 1)
    scaled: Function = function if factor == 1 else lambda *x: function(*x) * factor
    if not instruction.take("clamp"):
        return scaled
    if type.startswith("f"):
        return lambda *x: np.clip(np.nan_to_num(scaled(*x)), 0, 1)
    return lambda *x: arithmetic.saturated(scaled(*(y.astype(np.int64) for y in x)), DTYPES[type])


def _compare(
    operands: list[Operand], routing: _Routing, operation: str, type: str, wave_size: int
) -> Step:
    kind, relation = operation.split("_")
    a, b = routing.sources(operands[-2:], [type, "b32" if relation == "class" else type])
    test, results = COMPARISONS[relation], [x.register for x in operands[:-2]]
    if kind == "cmpx":
        results.append(Register(False, EXEC, wave_size // 32))

    def step(wave: Wave) -> None:
        mask = wave.mask_of(test(a(wave), b(wave)))
        for register in results:
            wave.write_scalar(register, mask)

    return step


def _select(operands: list[Operand], routing: _Routing, type: str) -> Step:
    (if_clear, if_set), write = routing.sources(operands[1:3], [type] * 2), routing.result(type)
    mask = scalar_reader(operands[3] if len(operands) > 3 else Operand("vcc_lo"))
    return lambda wave: write(
        wave, np.where(wave.lanes_of(mask(wave)), if_set(wave), if_clear(wave))
    )


def _with_carry(operands: list[Operand], routing: _Routing, operation: str) -> Step:
    sources = routing.sources(operands[2:4], ["u32"] * 2)
    a, b = sources[::-1] if "rev" in operation else sources
    write, carry_out = routing.result("u32"), operands[1].register
    carry_in = scalar_reader(operands[4] if len(operands) > 4 else Operand("0"))
    sign = 1 if operation.startswith("add") else -1

    def step(wave: Wave) -> None:
        total = a(wave) + sign * (b(wave).astype(np.int64) + wave.lanes_of(carry_in(wave)))
        write(wave, total)
        wave.write_scalar(carry_out, wave.mask_of(total >> 32 != 0))

    return step


def _with_flag(operands: list[Operand], routing: _Routing, operation: str, type: str) -> Step:
    """A 64-bit multiply-add, or a division's scaling (here by 1). Its flag result is poisoned."""
    result_type = type if operation == "div_scale" else operation[-3:]
    a, b, c = routing.sources(operands[2:], [type, type, result_type])
    write, flag, dtype = routing.result(result_type), operands[1].register, DTYPES[result_type]

    def step(wave: Wave) -> None:
        write(
            wave, a(wave) if operation == "div_scale" else a(wave).astype(dtype) * b(wave) + c(wave)
        )
        wave.write_scalar(flag, POISON << 32 | POISON)

    return step


def _write_both(writers: Sequence[Writer], readers: Sequence[Reader]) -> Step:
    """Reads both values before it writes either, as a result may overwrite the other's source."""

    def step(wave: Wave) -> None:
        first, second = readers[0](wave).copy(), readers[1](wave).copy()
        writers[0](wave, first)
        writers[1](wave, second)

    return step


def _swap(instruction: Instruction, type: str) -> Step:
    operands = instruction.operands
    return _write_both(
        [writer(x, type) for x in operands], [reader(x, type) for x in operands[::-1]]
    )


def _dword_of(pair: Operand, index: int) -> Operand:
    if not pair.is_register:
        return Operand("0") if index else pair
    is_vector, first, _ = pair.register
    return Operand(f"{'v' if is_vector else 's'}{first + index}")


def _packed(instruction: Instruction, operation: str, type: str) -> Step:
    """One operation on each half of a register, or on each register of a pair."""
    result, *sources = instruction.operands
    take, is_pair = instruction.take, type.endswith("32")
    picks = take("op_sel", [0] * 3), take("op_sel_hi", [1] * 3)
    negations = take("neg_lo", [0] * 3), take("neg_hi", [0] * 3)

    def source(i: int, pick: int, is_negated: int) -> Reader:
        if is_pair:
            return reader(replace(_dword_of(sources[i], pick), is_negated=bool(is_negated)), type)
        operand = sources[i]
        if not operand.is_register:  # A float constant fills the low half, and an integer both.
            operand = Operand(str(operand.constant(16 if "." in operand.text else 32) >> 16 * pick))
            pick = 0
        field = HIGH_HALF if pick else None
        return reader(replace(operand, is_negated=bool(is_negated)), type, field)

    def half(index: int) -> Reader:
        if operation == "mov":  # Each half has its own source.
            return source(index, picks[0][index], 0)
        function = UNIFORM[operation]
        readers = [source(i, picks[index][i], negations[index][i]) for i in range(len(sources))]
        return lambda wave: function(*[read(wave) for read in readers])

    if is_pair:
        writers = [writer(_dword_of(result, index), type) for index in (0, 1)]
    else:
        writers = [writer(result, type, field) for field in (LOW_HALF, HIGH_HALF)]
    return _write_both(writers, [half(0), half(1)])


def _mixed_precision_fma(instruction: Instruction, operation: str, type: str) -> Step:
    result, *sources = instruction.operands
    is_high, is_half = instruction.take("op_sel", [0] * 3), instruction.take("op_sel_hi", [0] * 3)
    readers = [
        reader(x, "f16", HIGH_HALF if is_high[i] else None) if is_half[i] else reader(x, "f32")
        for i, x in enumerate(sources)
    ]
    write = writer(result, type, HIGH_HALF if operation == "fma_mixhi" else None)

    def step(wave: Wave) -> None:
        total: Array = arithmetic.fma(*[read(wave) for read in readers])
        write(wave, total.astype(np.float32))

    return step
