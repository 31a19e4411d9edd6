"""Decodes a batch of the weights into the registers from which wgmma takes its first operand.

Of each word of codes, a thread's fragment holds one byte: the one numbered by the thread's place
in its quad. The quad's four threads load the same words, which shared memory broadcasts.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from accel._quant.formats import MX_BLOCK
from ...common.gluon import Shared, accumulator_layout
from ..rings import Ring, tile_at
from .work import BATCH_K, CODES, CODES_PER_WORD, CONSUMER_ROWS, SCALES

_BLOCK = gl.constexpr(MX_BLOCK)
_BYTE = gl.constexpr("prmt.b32 $0, $1, 0, $2;")
# One product by 2^126 times the scale would overflow for scales over 2.
_SCALED = gl.constexpr(
    "{ .reg .b32 pair, lift, zero; mov.b32 lift, 0x7E807E80; mov.b32 zero, 0x80008000; "
    "fma.rn.bf16x2 pair, $1, lift, zero; fma.rn.bf16x2 $0, pair, $2, zero; }"
)


class Batch(NamedTuple):
    words: Any
    scales: Any


@gluon.constexpr_function
def _fragment_layout(width: int) -> Any:
    """[row, column, place in the quad], with the rows as wgmma deals them out."""
    registers = [*([0, 1 << bit, 0] for bit in range(width.bit_length() - 1)), [8, 0, 0]]
    lanes = [[0, 0, 1], [0, 0, 2], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    warps = [[16, 0, 0], [32, 0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, width, 4])


@gluon.jit
def _load(tile: Shared, ROW: gl.constexpr, K: gl.constexpr, PER_WORD: gl.constexpr) -> gl.tensor:
    WIDTH: gl.constexpr = BATCH_K // PER_WORD
    own = tile.slice(ROW, CONSUMER_ROWS).slice(K // PER_WORD, WIDTH, dim=1)
    return own.load(gl.SliceLayout(2, _fragment_layout(WIDTH)))


@gluon.jit
def load_batch(ring: Ring, count: gl.tensor, ROW: gl.constexpr, K: gl.constexpr) -> Batch:
    """The batch whose corner in the slot's tile of weights is (`ROW`, `K`)."""
    words = _load(tile_at(ring, count, CODES), ROW, K, CODES_PER_WORD)
    return Batch(words, _load(tile_at(ring, count, SCALES), ROW, K, _BLOCK))


@gluon.jit
def decode(batch: Batch, C: gl.constexpr) -> gl.tensor:
    by_byte: gl.constexpr = batch.words.type.layout.parent
    place = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, by_byte)))[None, :][:, None, :]
    operands = batch.words[:, :, None], 0x4440 + place
    byte = gl.inline_asm_elementwise(_BYTE, "=r,r,r", operands, gl.uint32, is_pure=True, pack=1)
    # Each product has a nibble in each half: one for its magnitude's bits, one for its sign. At
    # the low end of a bf16's exponent, the bits mean code / 2^126.
    bits = (byte * 0x40040 & 0x01C001C0) | (byte * 0x1001000 & 0x80008000)
    bits = bits.reshape([CONSUMER_ROWS, BATCH_K // _BLOCK, _BLOCK // 2])
    scales = gl.convert_layout(batch.scales, gl.SliceLayout(2, bits.type.layout), True)
    operands = bits, scales[:, :, None]
    pairs = gl.inline_asm_elementwise(_SCALED, "=r,r,r", operands, gl.uint32, is_pure=True, pack=1)
    halves = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16))
    weights = halves.to(gl.bfloat16, bitcast=True).reshape([CONSUMER_ROWS, BATCH_K])
    layout: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(C.block_m), 2)
    return gl.convert_layout(weights, layout, True)
