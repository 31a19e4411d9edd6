"""Loads a tile of a block-scaled matrix, as raw codes and scales or dequantised."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from accel._quant.formats import MX_BLOCK
from ..common.memory import offset
from ..quant.decode import from_e8m0, join_planes, operand
from ..quant.storage import Storage

_BLOCK = tl.constexpr(MX_BLOCK)


@dataclass(frozen=True)
class Side:
    """How one operand of a matmul is stored. Its rows run along K."""

    per_word: int
    """Elements per word. A word is the element type of the operand's pointer."""
    format: str | None = None
    """The format's name in `tl.dot_scaled`."""
    codes: Storage | None = None
    ptx: str | None = None
    """PTX that turns a byte and its scale into two bf16 values, in place of `codes`."""


@triton.jit
def row_starts(row: tl.tensor, width: tl.tensor, UNIT: tl.constexpr) -> Any:
    """Each row's offset, and `width`, in a form that the compiler knows `UNIT` to divide."""
    units = width // UNIT
    return (offset(row, units) * UNIT)[:, None], units * UNIT


@triton.jit
def load_columns(
    base: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    size_k: tl.tensor,
    PER_WORD: tl.constexpr,
    C: tl.constexpr,
    live: tl.tensor = None,
) -> tl.tensor:
    """Loads the words that cover `block_k` elements from `first`, with zeros past `size_k`."""
    column = first // PER_WORD + tl.arange(0, C.block_k // PER_WORD)[None, :]
    # Multiplying by a constant lets the compiler prove that each row is aligned.
    units: tl.constexpr = C.k_unit // PER_WORD
    address = base + (offset(row, size_k // C.k_unit) * units)[:, None] + column
    if C.k_unit % C.block_k != 0:
        inside = column < size_k // C.k_unit * units
        live = inside if live is None else live & inside
    return tl.load(address) if live is None else tl.load(address, live, other=0)


@triton.jit
def _for_each_word(scales: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    whole = tl.broadcast_to(scales[:, :, None], [scales.shape[0], scales.shape[1], WORDS])
    return tl.reshape(whole, [scales.shape[0], scales.shape[1] * WORDS])


@triton.jit
def scale_pairs(byte: tl.tensor) -> tl.tensor:
    """Each scale as a bf16, in both halves of a uint32. Byte 0 is a bf16 subnormal."""
    return tl.maximum(byte.to(tl.uint32) * 0x800080, 0x400040)


@triton.jit
def load_dequantized(
    data: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    size_k: tl.tensor,
    DTYPE: tl.constexpr,
    S: tl.constexpr,
    C: tl.constexpr,
    byte: tl.tensor = None,
) -> Any:
    """Loads a tile as code * scale, rounded once to `DTYPE`. `byte` is its scales, if loaded."""
    words = load_columns(data, row, first, size_k, S.per_word, C)
    if byte is None:
        byte = load_columns(scales, row, first, size_k, _BLOCK, C)
    byte = byte.to(tl.uint32)
    if S.ptx is not None:
        scale = _for_each_word(scale_pairs(byte), _BLOCK // S.per_word)
        pairs = tl.inline_asm_elementwise(
            S.ptx, "=r,=r,=r,=r,r,r,r,r,r", [words, scale], tl.uint32, is_pure=True, pack=4
        )
        halves = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
        return halves.to(tl.bfloat16, bitcast=True)
    else:
        CODES: tl.constexpr = S.codes
        scale, planes = _for_each_word(from_e8m0(byte), _BLOCK // S.per_word), ()
        for plane in tl.static_range(len(CODES.decoders)):
            planes += ((operand(words, plane, CODES) * scale).to(DTYPE),)
        return join_planes(planes)
