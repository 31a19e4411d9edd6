"""The weights go straight to registers, and each thread decodes whole blocks.

Decoding is bound by instructions. The order of a sum along K is free, so the weights stay in the
order that is cheapest to decode, and x is shuffled to match. An element's place in K is (round,
thread, word, half, nibble); a matrix instruction takes it as (round, word, nibble, thread, half).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from accel._quant.formats import MX_BLOCK
from ..kernel import MatmulPointers, MatmulSizes
from .operands import fragment_layout, load_piece, rows_of, scaled_weights

_BLOCK, _PER_WORD = gl.constexpr(MX_BLOCK), gl.constexpr(8)


@gluon.jit
def _spread(words: gl.tensor, NIBBLE: gl.constexpr) -> gl.tensor:
    """One multiply moves a nibble's sign to bit 15 of its half, and its magnitude to bit 6."""
    SHIFT: gl.constexpr = NIBBLE % 2 * 4
    nibbles = (words >> NIBBLE // 2 * 8) & (0x000F000F << SHIFT)
    return nibbles * (0x1040 >> SHIFT) & 0x81C081C0


@gluon.jit
def _weights(words: gl.tensor, scales: gl.tensor, C: gl.constexpr) -> gl.tensor:
    even = gl.join(_spread(words, 0), _spread(words, 2))
    pairs = gl.join(even, gl.join(_spread(words, 1), _spread(words, 3)))
    weights = scaled_weights(pairs.reshape([C.block_n, scales.shape[1], _BLOCK // 2]), scales)
    weights = weights.reshape([C.block_n, C.block_k // 128, 4, 4, 4, 2])
    return weights.permute(0, 1, 3, 4, 2, 5).reshape([C.block_n, C.block_k])


@gluon.jit
def _shuffled(x: gl.tensor, C: gl.constexpr) -> gl.tensor:
    x = x.reshape([C.block_m, C.block_k // 128, 4, 4, 2, 4])
    return x.permute(1, 3, 5, 2, 4, 0).reshape([C.block_k, C.block_m])


@gluon.jit
def multiply(
    ptr: MatmulPointers,
    size: MatmulSizes,
    split: gl.tensor,
    first_m: gl.tensor,
    first_n: gl.tensor,
    w_start: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    M: gl.constexpr = C.block_m
    N: gl.constexpr = C.block_n
    K: gl.constexpr = C.block_k
    first, end, base = w_start + first_n, w_start + size.n, ptr.w.to(gl.pointer_type(gl.uint32))
    by_element: gl.constexpr = fragment_layout(M, K, _BLOCK, WARPS, True)
    by_word: gl.constexpr = fragment_layout(N, K // _PER_WORD, _BLOCK // _PER_WORD, WARPS)
    by_block: gl.constexpr = fragment_layout(N, K // _BLOCK, 1, WARPS)
    x_rows = rows_of(ptr.x, first_m, size.m, size.k, M, 1, by_element, C)
    w_rows = rows_of(base, first, end, size.k, N, _PER_WORD, by_word, C)
    scale_rows = rows_of(ptr.w_scales, first, end, size.k, N, _BLOCK, by_block, C)

    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8])
    acc = gl.full([N, M], 0.0, gl.float32, layout)
    words = load_piece(w_rows, split, size.k, _PER_WORD, C)
    scales = load_piece(scale_rows, split, size.k, _BLOCK, C)
    for step in range(split, gl.cdiv(size.k, K), size.splits):
        x = _shuffled(load_piece(x_rows, step, size.k, 1, C), C)
        next_words = load_piece(w_rows, step + size.splits, size.k, _PER_WORD, C)
        next_scales = load_piece(scale_rows, step + size.splits, size.k, _BLOCK, C)
        w = gl.convert_layout(_weights(words, scales, C), gl.DotOperandLayout(0, layout, 2), True)
        acc = mma_v2(w, gl.convert_layout(x, gl.DotOperandLayout(1, layout, 2), True), acc)
        words, scales = next_words, next_scales
    return acc
