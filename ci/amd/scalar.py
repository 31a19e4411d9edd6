"""The scalar unit's instructions: arithmetic on Python's integers, branches and barriers."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

from . import vector
from .arithmetic import COMPARISONS, Function
from .assembly import EXEC, SCC, VCC, Instruction, Operand, Program, Register, Unsupported
from .operands import reader, scalar_reader
from .wave import Step, Wave

Source = Callable[[Wave], int]
Operation = Callable[..., tuple[int, int]]
"""Maps SCC and the operands to the result and the new SCC."""

# RDNA's names for CDNA's instructions.
_SPELLINGS = {"_not1": "n2", "_not0": "n1", "add_co_ci": "addc", "sub_co_ci": "subb", "_co_": "_"}
_BITWISE: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn1": lambda a, b: ~a & b,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}


def signed(value: int, bits: int = 32) -> int:
    sign = 1 << (bits - 1)
    return (value & (sign - 1)) - (value & sign)


def decode(instruction: Instruction, program: Program) -> Step:
    name, operands = instruction.name.removeprefix("s_"), instruction.operands
    for rdna, cdna in _SPELLINGS.items():
        name = name.replace(rdna, cdna)
    if name in ("barrier", "barrier_wait"):
        return _arrive
    if name == "endpgm":
        return _end
    if name == "getpc_b64":
        return lambda wave: wave.write_scalar(operands[0].register, wave.pc)
    if name == "setpc_b64":
        return lambda wave: setattr(wave, "pc", scalar_reader(operands[0])(wave))
    if name == "branch" or name.startswith("cbranch_"):
        return _branch(name, program.labels[operands[0].text], program.wave_size)

    operation, _, type = name.rpartition("_")
    if not re.fullmatch(r"[bfiu](8|16|32|64)", type):
        raise Unsupported("unknown instruction")
    if type.startswith("f") and operation.startswith("cmp_"):
        test, (a, b) = COMPARISONS[operation[4:]], (reader(x, type) for x in operands)
        return _set_scc(lambda wave: test(a(wave), b(wave))[0])
    if type.startswith("f") or operation.startswith("cvt_"):
        return vector.decode(instruction, program)
    if re.fullmatch(r"(mov|cmov|add|mul)k|cmpk_\w+", operation):
        operation, operands = (
            operation.replace("k", "", 1),
            _with_immediate(operation, type, operands),
        )
    return _integer(operation, "b32" if operation.startswith("pack_") else type, operands)


def _arrive(wave: Wave) -> None:
    wave.is_at_barrier = True


def _end(wave: Wave) -> None:
    wave.has_ended = True


def _branch(name: str, target: int, wave_size: int) -> Step:
    vcc, exec = (scalar_reader(Operand(f"s[{first}:{first + 1}]")) for first in (VCC, EXEC))
    lanes = (1 << wave_size) - 1
    conditions: dict[str, Source] = {
        "branch": lambda wave: True,
        "cbranch_scc0": lambda wave: not wave.sgprs[SCC],
        "cbranch_scc1": lambda wave: wave.sgprs[SCC],
        "cbranch_vccz": lambda wave: not vcc(wave) & lanes,
        "cbranch_vccnz": lambda wave: vcc(wave) & lanes,
        "cbranch_execz": lambda wave: not exec(wave) & lanes,
        "cbranch_execnz": lambda wave: exec(wave) & lanes,
    }
    is_taken = conditions[name]

    def step(wave: Wave) -> None:
        if is_taken(wave):
            wave.pc = target

    return step


def _set_scc(test: Source) -> Step:
    def step(wave: Wave) -> None:
        wave.sgprs[SCC] = int(test(wave))

    return step


def _with_immediate(operation: str, type: str, operands: list[Operand]) -> list[Operand]:
    """The operands of an instruction with a 16-bit constant, as its general form has them."""
    register, value = operands[0], operands[1].constant(16)
    constant = Operand(str(signed(value, 16) if type.startswith("i") else value))
    return [register, register, constant] if operation in ("addk", "mulk") else [register, constant]


def _source(operand: Operand, type: str) -> Source:
    bits = int(type[1:])
    read = scalar_reader(operand, bits)
    return (lambda wave: signed(read(wave), bits)) if type.startswith("i") else read


def _integer(operation: str, type: str, operands: list[Operand]) -> Step:
    bits, sources = int(type[1:]), [_source(x, type) for x in operands]
    if operation.startswith("cmp_"):
        test, (a, b) = COMPARISONS[operation[4:]], sources
        return _set_scc(lambda wave: test(a(wave), b(wave)))
    if operation in ("bitcmp0", "bitcmp1"):
        (a, b), wanted = sources, int(operation[-1])
        return _set_scc(lambda wave: (a(wave) >> b(wave) % bits & 1) == wanted)
    result = operands[0].register
    if operation.endswith("_saveexec"):
        return _save_exec(result, sources[1], _BITWISE[operation.removesuffix("_saveexec")])
    if operation == "cmov":
        operation, sources = "cselect", [sources[0], sources[1], sources[0]]
    compute, inputs = _operation(operation, bits, type.startswith("i")), sources[1:]

    def step(wave: Wave) -> None:
        value, wave.sgprs[SCC] = compute(wave.sgprs[SCC], *[read(wave) for read in inputs])
        wave.write_scalar(result, value)

    return step


def _save_exec(result: Register, source: Source, combine: Function) -> Step:
    exec = Register(False, EXEC, result.dwords)
    read = scalar_reader(Operand("exec" if result.dwords == 2 else "exec_lo"))

    def step(wave: Wave) -> None:
        old = read(wave)
        wave.write_scalar(exec, combine(source(wave), old))
        wave.write_scalar(result, old)
        wave.sgprs[SCC] = int(read(wave) != 0)

    return step


def _operation(name: str, bits: int, is_signed: bool) -> Operation:
    """The operations fall into groups by what they do to SCC."""
    ones = (1 << bits) - 1

    def bit_field(a: int, control: int) -> int:
        width = control >> 16 & 127
        field = a >> control % bits & ((1 << width) - 1)
        return signed(field, width) if is_signed and width else field

    def with_overflow(total: int) -> tuple[int, int]:
        return total, int(total != (signed(total, bits) if is_signed else total & ones))

    keep_scc: dict[str, Function] = {
        **dict.fromkeys(("mov", "sext_i32"), lambda a: a),
        "mul": operator.mul,
        "mul_hi": lambda a, b: a * b >> 32,
        "add_nc": operator.add,
        "sub_nc": operator.sub,
        "brev": lambda a: int(f"{a:0{bits}b}"[::-1], 2),
        "bfm": lambda width, offset: ((1 << width % bits) - 1) << offset % bits,
        **dict.fromkeys(("flbit_i32", "clz_i32"), lambda a: bits - a.bit_length() if a else -1),
        **dict.fromkeys(("ff1_i32", "ctz_i32"), lambda a: (a & -a).bit_length() - 1),
        "pack_ll_b32": lambda a, b: a & 0xFFFF | b << 16,
        "pack_lh_b32": lambda a, b: a & 0xFFFF | b & 0xFFFF0000,
        "pack_hl_b32": lambda a, b: a >> 16 | b << 16,
        "pack_hh_b32": lambda a, b: a >> 16 | b & 0xFFFF0000,
    }
    scc_if_not_zero: dict[str, Function] = {
        **_BITWISE,
        "not": operator.inv,
        "abs": abs,
        "lshl": lambda a, count: a << count % bits,
        **dict.fromkeys(("lshr", "ashr"), lambda a, count: a >> count % bits),
        "bfe": bit_field,
        "bcnt1_i32": int.bit_count,
    }
    others: dict[str, Operation] = {
        "add": lambda scc, a, b: with_overflow(a + b),
        "sub": lambda scc, a, b: with_overflow(a - b),
        "addc": lambda scc, a, b: with_overflow(a + b + scc),
        "subb": lambda scc, a, b: with_overflow(a - b - scc),
        "min": lambda scc, a, b: (min(a, b), int(a < b)),
        "max": lambda scc, a, b: (max(a, b), int(a >= b)),
        "cselect": lambda scc, a, b: (a if scc else b, scc),
    }
    if name in keep_scc:
        return lambda scc, *x: (keep_scc[name](*x), scc)
    if name in scc_if_not_zero:
        return lambda scc, *x: (value := scc_if_not_zero[name](*x) & ones, int(value != 0))
    if found := re.fullmatch(r"lshl([1-4])_add", name):
        return lambda scc, a, b: with_overflow((a << int(found[1])) + b)
    if name not in others:
        raise Unsupported("unknown instruction")
    return others[name]
