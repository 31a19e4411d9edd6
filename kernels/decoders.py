"""The bit moves that turn a code into an exact fp16, as data for `codes.operand` and as PTX."""

from __future__ import annotations

from accel._device import Device
from accel._formats import FORMATS
from accel.kernels.arguments import Decoder

_FP16_BIAS = 15


def decoder(name: str, plane: int, device: Device) -> Decoder:
    """For the code at position `plane` of a word."""
    format = FORMATS[name]
    lowest = plane * format.bits
    if name == "fp8" and device.vendor == "cuda" and device.fp8:
        gather = "prmt.b32 t, $1, 0, 0x3120; mov.b32 {p0, p1}, t;"
        convert = f"cvt.rn.f16x2.e4m3x2 $0, p{plane};"
        return Decoder(ptx=f"{{ .reg .b32 t; .reg .b16 p0, p1; {gather} {convert} }}")

    moves: tuple[tuple[int, int], ...]
    flip, zero, unit = 0, 0.0, 1.0
    if name == "int4":
        # A nibble among zeros is a subnormal. A byte's high one can stay where it is.
        moves, unit = ((-(lowest & 8), 0xF << (lowest & 4)),), 2.0 ** (24 - (lowest & 4))
    elif name == "int8":
        # So is a byte. With its sign flipped, it counts from -128.
        moves, flip, zero, unit = ((-lowest, 0xFF),), 0x80, 128 * 2.0**-24, 2.0**24
    elif name == "fp8_e5m2":
        moves = ((8 - lowest, 0xFF00),)
    else:
        # The sign moves to fp16's, and the exponent to the low end of fp16's.
        place, magnitude = 10 - format.mantissa, (1 << format.bits - 1) - 1
        moves = (16 - format.bits - lowest, 0x8000), (place - lowest, magnitude << place)
        unit = 2.0 ** (_FP16_BIAS - format.bias)
    lift = 1.0 if device.multiplies_subnormals else min(unit, 2.0**15)
    ptx = None
    if device.arch.startswith("sm"):
        ptx = _int8_ptx(plane) if name == "int8" else _moves_ptx(moves)
    nan = {"fp8": 0x3F80, "fp8_e4m3fnuz": 0x8000}.get(name, 0)
    return Decoder(moves, flip, ptx, nan, zero, lift, unit / lift)


def _moves_ptx(moves: tuple[tuple[int, int], ...]) -> str:
    """Left to itself, LLVM unpacks each word from its register, which takes three times as long."""
    steps = ["mov.b32 bits, 0;"]
    for distance, mask in moves:
        steps += [
            f"{'shl' if distance > 0 else 'shr'}.b32 field, $1, {abs(distance)};",
            f"and.b32 field, field, {mask * 0x10001};",
            "or.b32 bits, bits, field;",
        ]
    return f"{{ .reg .b32 bits, field; {' '.join(steps)} mov.b32 $0, bits; }}"


def _int8_ptx(plane: int) -> str:
    """Both planes share the flip of the signs, and one permutation does the rest."""
    select = 0x4341 if plane else 0x4240
    return f"{{ .reg .b32 t; xor.b32 t, $1, 0x80808080; prmt.b32 $0, t, 0, {select}; }}"
