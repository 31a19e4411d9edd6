"""The addresses and layouts of a tile's operands, and the last step of decoding the weights."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.memory import offset
from ..tiles import scale_pairs

_SCALED = gl.constexpr(
    "{ .reg .b32 pair, scale, lift, zero; mov.b32 lift, 0x7E807E80; mov.b32 zero, 0x80008000; "
    "fma.rn.bf16x2 scale, $2, zero, $2; "  # An inf scale becomes NaN.
    "fma.rn.bf16x2 pair, $1, lift, zero; fma.rn.bf16x2 $0, pair, scale, zero; }"
)


class Rows(NamedTuple):
    """One operand's rows for a tile. They are read in pieces along K."""

    address: Any
    """Of each word of the first piece."""
    word: Any
    live: Any


@gluon.constexpr_function
def fragment_layout(rows: int, width: int, run: int, warps: int, is_shared: bool = False) -> Any:
    """Rows as a matrix instruction deals them out. The four threads that share a row take `run`
    adjacent columns each, in turn. With `is_shared`, every warp has all the rows.
    """
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    own, by_warp = run.bit_length() - 1, warps.bit_length() - 1
    higher = [[1 << bit, 0] for bit in range(3, rows.bit_length() - 1)]
    for_warps = [[0, 0]] * by_warp if is_shared else higher[1 : 1 + by_warp]
    registers = [*columns[:own], *(x for x in higher if x not in for_warps), *columns[own + 2 :]]
    lanes = [*columns[own : own + 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, for_warps, [], [rows, width])


@gluon.jit
def rows_of(
    base: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    size_k: gl.tensor,
    COUNT: gl.constexpr,
    PER_WORD: gl.constexpr,
    LAYOUT: gl.constexpr,
    C: gl.constexpr,
) -> Rows:
    row = first + gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))
    word = gl.arange(0, C.block_k // PER_WORD, gl.SliceLayout(0, LAYOUT))[None, :]
    # Multiplying by a constant lets the compiler prove that each row is aligned.
    starts = offset(gl.minimum(row, end - 1), size_k // C.k_unit) * (C.k_unit // PER_WORD)
    return Rows(base + starts[:, None] + word, word, (row < end)[:, None])


@gluon.jit
def load_piece(
    rows: Rows, number: gl.tensor, size_k: gl.tensor, PER_WORD: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """Rows and whole pieces past the end may hold anything, since a mask costs instructions."""
    if C.k_unit % C.block_k == 0:
        last = size_k // (PER_WORD * rows.word.shape[1]) - 1
        return gl.load(rows.address + gl.minimum(number, last) * rows.word.shape[1])
    else:
        first, width = number * rows.word.shape[1], size_k // C.k_unit * (C.k_unit // PER_WORD)
        is_inside = first + rows.word < width
        return gl.load(rows.address + first, rows.live & is_inside, 0)


@gluon.jit
def scaled_weights(pairs: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """`pairs` is [rows, blocks, 16], with each code's bits at the low end of a bf16's exponent,
    where they mean code / 2^126. The result is [rows, blocks, 16, 2].
    """
    scale = gl.convert_layout(scale_pairs(scales), gl.SliceLayout(2, pairs.type.layout), True)
    pairs = gl.inline_asm_elementwise(
        _SCALED, "=r,r,r", [pairs, scale[:, :, None]], gl.uint32, is_pure=True, pack=1
    )
    halves = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16))
    return halves.to(gl.bfloat16, bitcast=True)
