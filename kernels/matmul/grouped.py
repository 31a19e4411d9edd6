"""The matmul of a mixture of experts, in which each run of x's rows has its own weights.

Each expert's rows are cut into tiles of their own, and so are the rows after the last expert. Only
the device knows how many tiles that makes, so the grid has the most that any offsets can need, and
the spare programs, which come last, exit at once. An expert with no rows has no tile, so its
weights are never read.
"""

from typing import Any

import triton
import triton.language as tl

from ..common.sync import await_grid
from .kernel import MatmulPointers, MatmulSizes, multiply_tile, store_result
from .tiles import load_dequantized, row_starts


@triton.jit
def _rows_of(offsets: tl.tensor, expert: tl.tensor, rows: tl.tensor, C: tl.constexpr) -> Any:
    """Where an expert's rows start and end, within x whatever the offsets hold.

    The rows after the last offset belong to an imaginary expert, number `C.experts`.
    """
    start = tl.load(offsets + expert - 1, (expert > 0) & (expert <= C.experts), other=0)
    end = tl.load(offsets + expert, expert < C.experts, other=rows)
    start = tl.minimum(tl.maximum(start, 0), rows)
    return start.to(tl.int32), tl.minimum(tl.maximum(end, start), rows).to(tl.int32)


@triton.jit
def find_tile(
    offsets: tl.tensor, tile: tl.tensor, rows: tl.tensor, each: tl.tensor, C: tl.constexpr
) -> Any:
    """The expert of a tile of rows, the tile's first row, and the end of that expert's rows.

    `each` counts to `C.block_e`, in the caller's layout.
    """
    starts, ends = _rows_of(offsets, each, rows, C)
    tiles = tl.cdiv(ends - starts, C.block_m)
    is_before = (tl.cumsum(tiles, 0) <= tile) & (each < C.experts)
    expert = tl.sum(is_before.to(tl.int32), 0)
    start, end = _rows_of(offsets, expert, rows, C)
    return expert, start + (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * C.block_m, end


@triton.jit
def grouped_matmul(ptr: MatmulPointers, size: MatmulSizes, C: tl.constexpr) -> None:
    """out[m] = x[m] @ w[e].T + bias[e], where e is row m's expert."""
    tile, split = tl.program_id(0) // size.splits, tl.program_id(0) % size.splits
    n_tiles = tl.cdiv(size.n, C.block_n)
    n = tile % n_tiles * C.block_n + tl.arange(0, C.block_n)
    if C.overlap_launch:
        await_grid()

    each = tl.arange(0, C.block_e)
    expert, first, end = find_tile(ptr.offsets, tile // n_tiles, size.m, each, C)
    m = first + tl.arange(0, C.block_m)
    if first < end:
        if expert < C.experts:
            own = MatmulSizes(end, size.n, size.k, size.splits)
            multiply_tile(ptr, own, tile, split, m, n, expert * size.n, C)
        elif split == 0:
            zeros = tl.full([C.block_m, C.block_n], 0.0, tl.float32)
            store_result(ptr.out, zeros, m, n, end, size.n, C.n_unit)


@triton.jit
def grouped_gradient(ptr: MatmulPointers, size: MatmulSizes, C: tl.constexpr) -> None:
    """out[m] = x[m] @ w[e]. Given the gradient of a product's result, this gives its input's."""
    W: tl.constexpr = C.w
    DTYPE: tl.constexpr = C.dtype
    k_tiles = tl.cdiv(size.k, C.block_k)
    first_k = tl.program_id(0) % k_tiles * C.block_k
    if C.overlap_launch:
        await_grid()

    each = tl.arange(0, C.block_e)
    expert, first, end = find_tile(ptr.offsets, tl.program_id(0) // k_tiles, size.m, each, C)
    m = first + tl.arange(0, C.block_m)
    if first < end:
        starts, width = row_starts(m, size.n, C.n_unit)
        acc = tl.full([C.block_m, C.block_k], 0.0, tl.float32)
        for step in range(tl.where(expert < C.experts, tl.cdiv(size.n, C.block_n), 0)):
            n = step * C.block_n + tl.arange(0, C.block_n)
            live = (m < end)[:, None] & (n < width)[None, :]
            x = tl.load(ptr.x + starts + n[None, :], live, other=0.0)
            row = expert * size.n + tl.minimum(n, size.n - 1)
            w = load_dequantized(ptr.w, ptr.w_scales, row, first_k, size.k, DTYPE, W, C)
            acc = tl.dot(x, w, acc, input_precision="ieee")
        store_result(ptr.out, acc, m, first_k + tl.arange(0, C.block_k), end, size.k, C.k_unit)
