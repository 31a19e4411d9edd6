"""The bit moves that turn a code into an exact fp16, as data for `decode.operand` and as PTX."""

from dataclasses import dataclass

from accel._platform.device import Device, capabilities
from accel._quant.formats import FORMATS

_FP16_BIAS = 15


@dataclass(frozen=True)
class Decoder:
    """The steps, in order, that extract one code from a word as an fp16."""

    moves: tuple[tuple[int, int], ...] = ()
    """(left shift, mask after the shift) for each bit field of the code."""
    flip: int = 0
    ptx: str | None = None
    """PTX that does the moves and the XOR with `flip`, for two words at once."""
    nan: int = 0
    """The fp16 bits that the NaN code has by now, if they are not a NaN."""
    zero: float = 0.0
    multiplier: float = 1.0
    """A factor that makes subnormals normal, for matrix units that may flush them to zero."""
    unit: float = 1.0
    """A code's true value is the decoded fp16 times `unit`."""


def decoder(name: str, plane: int, device: Device) -> Decoder:
    """The decoder for the code at position `plane` of a word."""
    format, can = FORMATS[name], capabilities(device)
    lowest = plane * format.bits
    if name == "fp8" and can.has_ptx and can.fp8:
        gather = "prmt.b32 t, $1, 0, 0x3120; mov.b32 {p0, p1}, t;"
        convert = f"cvt.rn.f16x2.e4m3x2 $0, p{plane};"
        return Decoder(ptx=f"{{ .reg .b32 t; .reg .b16 p0, p1; {gather} {convert} }}")

    moves: tuple[tuple[int, int], ...]
    flip, zero, unit = 0, 0.0, 1.0
    if name == "int4":
        # A masked nibble is an fp16 subnormal. A high nibble stays put: `unit` absorbs the 16.
        moves, unit = ((-(lowest & 8), 0xF << (lowest & 4)),), 2.0 ** (24 - (lowest & 4))
    elif name == "int8":
        # A masked byte is an fp16 subnormal. Flipping its sign bit gives code + 128.
        moves, flip, zero, unit = ((-lowest, 0xFF),), 0x80, 128 * 2.0**-24, 2.0**24
    elif name == "fp8_e5m2":
        moves = ((8 - lowest, 0xFF00),)
    else:
        # Move the sign to fp16's sign bit, and the exponent to the low bits of fp16's exponent.
        place, magnitude = 10 - format.mantissa, (1 << format.bits - 1) - 1
        moves = (16 - format.bits - lowest, 0x8000), (place - lowest, magnitude << place)
        unit = 2.0 ** (_FP16_BIAS - format.bias)
    multiplier = 1.0 if can.keeps_subnormals else min(unit, 2.0**15)
    ptx = None
    if can.has_ptx:
        ptx = _int8_ptx(plane) if name == "int8" else _moves_ptx(moves)
    nan = {"fp8": 0x3F80, "fp8_e4m3fnuz": 0x8000}.get(name, 0)
    return Decoder(moves, flip, ptx, nan, zero, multiplier, unit / multiplier)


def _moves_ptx(moves: tuple[tuple[int, int], ...]) -> str:
    """Without this PTX, LLVM unpacks each word from its register, and takes three times as long."""
    steps = ["mov.b32 bits, 0;"]
    for distance, mask in moves:
        steps += [
            f"{'shl' if distance > 0 else 'shr'}.b32 field, $1, {abs(distance)};",
            f"and.b32 field, field, {mask * 0x10001};",
            "or.b32 bits, bits, field;",
        ]
    return f"{{ .reg .b32 bits, field; {' '.join(steps)} mov.b32 $0, bits; }}"


def _int8_ptx(plane: int) -> str:
    """One XOR, which both planes share, flips the sign bits. One `prmt` then selects the bytes."""
    select = 0x4341 if plane else 0x4240
    return f"{{ .reg .b32 t; xor.b32 t, $1, 0x80808080; prmt.b32 $0, t, 0, {select}; }}"


def scaled_bf16_ptx(name: str, device: Device) -> str | None:
    """PTX that turns four bytes into four pairs of scaled bf16 values, or None if unsupported.

    Each byte's bf16 scale is passed in both halves of a 32-bit register.
    """
    if name != "mxfp4" or not capabilities(device).has_ptx:
        return None
    steps = [
        "and.b32 low, $4, 0x0F0F0F0F; shr.b32 high, $4, 4; and.b32 high, high, 0x0F0F0F0F;",
        "mov.b32 lift, 0x7E807E80; mov.b32 zero, 0x80008000;",
    ]
    for byte in range(4):
        steps += [
            # Put a nibble in each 16-bit half. Selector 8 replicates a clear sign bit: a zero byte.
            f"prmt.b32 pair, low, high, {0x8480 + byte * 0x101};",
            # One multiply moves the sign to bit 15, and the magnitude to the exponent's low end.
            "mul.lo.u32 pair, pair, 0x1040; and.b32 pair, pair, 0x81C081C0;",
            f"fma.rn.bf16x2 scale, ${5 + byte}, zero, ${5 + byte};",  # An inf scale becomes NaN.
            f"fma.rn.bf16x2 pair, pair, lift, zero; fma.rn.bf16x2 ${byte}, pair, scale, zero;",
        ]
    return f"{{ .reg .b32 low, high, pair, scale, lift, zero; {' '.join(steps)} }}"


def bytes_to_fp16_ptx(name: str | None) -> str | None:
    """PTX for sm89 and later that turns four codes into fp16, or None for other formats."""
    spread = "prmt.b32 $0, codes, {0}, 0x{1}; prmt.b32 $1, codes, {0}, 0x{2};".format
    steps = {
        "fp8": "mov.b32 {low, high}, codes; "
        "cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high;",
        "fp8_e5m2": spread(0, 1404, 3424),
        # 0x6400 + byte is the fp16 1024 + byte. With the sign flipped, that is 1152 + code.
        "int8": f"xor.b32 codes, codes, 0x80808080; {spread('0x64', 4140, 4342)} "
        "mov.b32 codes, 0x64806480; sub.f16x2 $0, $0, codes; sub.f16x2 $1, $1, codes;",
    }.get(name or "")
    return steps and f"{{ .reg .b32 codes; .reg .b16 low, high; mov.b32 codes, $2; {steps} }}"
