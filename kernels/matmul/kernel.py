"""x @ w.T for block-scaled weights, which are decoded in registers or by the matrix units."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from accel._quant.formats import MX_BLOCK
from ..common.sync import Fences, arrives_last, await_grid
from .tiles import Side, load_columns, load_dequantized, row_starts

_BLOCK = tl.constexpr(MX_BLOCK)


class MatmulPointers(NamedTuple):
    x: Any
    x_scales: Any
    w: Any
    w_scales: Any
    bias: Any
    offsets: Any
    out: Any
    partials: Any
    arrivals: Any


class MatmulSizes(NamedTuple):
    m: Any
    n: Any
    k: Any
    splits: Any


@dataclass(frozen=True)
class MatmulVariant:
    x: Side
    w: Side
    dtype: Any
    """The dtype of the dot product's operands."""
    block_m: int
    block_n: int
    block_k: int
    n_unit: int
    k_unit: int
    """`n_unit` and `k_unit` are powers of two that divide N and K, which proves rows aligned."""
    dot_scaled: bool = False
    weights_first: bool = False
    """Whether to compute w @ x.T, for GPUs that take only the first operand from registers."""
    scales_ahead: bool = False
    """Whether to load the weights' scales a step early, where the compiler would not."""
    overlap_launch: bool = False
    fences: Fences | None = None
    experts: int = 0
    block_e: int = 0
    """For a grouped matmul, the number of experts, and that rounded up to a power of two."""


@triton.jit
def _add_product(
    acc: tl.tensor,
    ptr: MatmulPointers,
    size: MatmulSizes,
    m: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    C: tl.constexpr,
    early_scales: tl.tensor = None,
) -> tl.tensor:
    X: tl.constexpr = C.x
    W: tl.constexpr = C.w
    DTYPE: tl.constexpr = C.dtype
    live, m = (m < size.m)[:, None], tl.minimum(m, size.m - 1)
    if C.dot_scaled:
        X_FORMAT: tl.constexpr = X.format
        W_FORMAT: tl.constexpr = W.format
        x = load_columns(ptr.x, m, first, size.k, X.per_word, C)
        x_scales = load_columns(ptr.x_scales, m, first, size.k, _BLOCK, C)
        w = load_columns(ptr.w, n, first, size.k, W.per_word, C)
        w_scales = load_columns(ptr.w_scales, n, first, size.k, _BLOCK, C)
        return tl.dot_scaled(x, x_scales, X_FORMAT, w.T, w_scales, W_FORMAT, acc)
    else:
        if ptr.x_scales is None:
            x = load_columns(ptr.x, m, first, size.k, 1, C, live)
        else:
            x = load_dequantized(ptr.x, ptr.x_scales, m, first, size.k, DTYPE, X, C)
        w = load_dequantized(ptr.w, ptr.w_scales, n, first, size.k, DTYPE, W, C, early_scales)
        if C.weights_first:
            return tl.dot(w, x.T, acc, input_precision="ieee")
        else:
            return tl.dot(x, w.T, acc, input_precision="ieee")


@triton.jit
def store_result(
    out: tl.tensor,
    result: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    UNIT: tl.constexpr,
) -> None:
    starts, width = row_starts(row, width, UNIT)
    live = (row < height)[:, None] & (column < width)[None, :]
    tl.store(out + starts + column[None, :], result, live)


@triton.jit
def _finish(
    result: tl.tensor,
    ptr: MatmulPointers,
    size: MatmulSizes,
    m: tl.tensor,
    n: tl.tensor,
    w_start: tl.tensor,
    C: tl.constexpr,
) -> None:
    if ptr.bias is not None:
        is_column = (n < size.n // C.n_unit * C.n_unit)[None, :]
        result += tl.load(ptr.bias + w_start + n[None, :], is_column).to(tl.float32)
    store_result(ptr.out, result, m, n, size.m, size.n, C.n_unit)


@triton.jit
def sum_splits(
    partials: tl.tensor, live: tl.tensor, splits: tl.tensor, AREA: tl.constexpr
) -> tl.tensor:
    """Sums in a fixed order, so the result does not depend on which split arrives last."""
    merged = tl.load(partials, live, other=0.0)
    for other in tl.range(1, splits, loop_unroll_factor=4):
        merged += tl.load(partials + other * AREA, live, other=0.0)
    return merged


@triton.jit
def finish_tile(
    result: tl.tensor,
    ptr: MatmulPointers,
    size: MatmulSizes,
    tile: tl.tensor,
    split: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    w_start: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Stores out[m, n], of which `result` is one split's share."""
    if size.splits == 1:
        _finish(result, ptr, size, m, n, w_start, C)
    else:
        AREA: tl.constexpr = C.block_m * C.block_n
        within = (m % C.block_m)[:, None] * C.block_n + (n % C.block_n)[None, :]
        partials, live = ptr.partials + tile * size.splits * AREA + within, (m < size.m)[:, None]
        tl.store(partials + split * AREA, result, live)
        if arrives_last(ptr.arrivals + tile, size.splits, C):
            _finish(sum_splits(partials, live, size.splits, AREA), ptr, size, m, n, w_start, C)


@triton.jit
def multiply_tile(
    ptr: MatmulPointers,
    size: MatmulSizes,
    tile: tl.tensor,
    split: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    w_start: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Does one split's share of out[m, n], with the weights and the bias from row `w_start` on.

    A tile's splits interleave along K, so together they read long runs of each row.
    """
    acc = tl.full([C.block_m, C.block_n], 0.0, tl.float32)
    if C.weights_first:
        acc = acc.T
    steps, w_row = tl.cdiv(size.k, C.block_k), w_start + tl.minimum(n, size.n - 1)
    if C.scales_ahead:
        scales = load_columns(ptr.w_scales, w_row, split * C.block_k, size.k, _BLOCK, C)
        for step in range(split, steps, size.splits):
            ahead = tl.minimum(step + size.splits, steps - 1) * C.block_k
            following = load_columns(ptr.w_scales, w_row, ahead, size.k, _BLOCK, C)
            acc = _add_product(acc, ptr, size, m, w_row, step * C.block_k, C, scales)
            scales = following
    else:
        for step in range(split, steps, size.splits):
            acc = _add_product(acc, ptr, size, m, w_row, step * C.block_k, C)
    finish_tile(acc.T if C.weights_first else acc, ptr, size, tile, split, m, n, w_start, C)


@triton.jit
def scaled_matmul(ptr: MatmulPointers, size: MatmulSizes, C: tl.constexpr) -> None:
    """out = x @ w.T + bias."""
    tile, split = tl.program_id(0) // size.splits, tl.program_id(0) % size.splits
    m_tiles = tl.cdiv(size.m, C.block_m)
    m = tile % m_tiles * C.block_m + tl.arange(0, C.block_m)
    n = tile // m_tiles * C.block_n + tl.arange(0, C.block_n)
    if C.overlap_launch:
        await_grid()
    multiply_tile(ptr, size, tile, split, m, n, 0, C)


@triton.jit
def dequantize_rows(ptr: MatmulPointers, size: MatmulSizes, C: tl.constexpr) -> None:
    """Writes the dequantised weights, `[n, k]`."""
    W: tl.constexpr = C.w
    k_tiles = tl.cdiv(size.k, C.block_k)
    n = tl.program_id(0) // k_tiles * C.block_n + tl.arange(0, C.block_n)
    first, row = tl.program_id(0) % k_tiles * C.block_k, tl.minimum(n, size.n - 1)
    w = load_dequantized(ptr.w, ptr.w_scales, row, first, size.k, ptr.out.dtype.element_ty, W, C)
    store_result(ptr.out, w, n, first + tl.arange(0, C.block_k), size.n, size.k, C.k_unit)
