"""Merges the splits of a consumer's sums, adds the bias, and stores the result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.gluon import row_layout
from ...common.sync import arrives_last
from ...matmul.kernel import MatmulPointers, MatmulSizes, store_result, sum_splits
from .work import Work


@gluon.jit
def finish(
    sums: gl.tensor,
    ptr: MatmulPointers,
    size: MatmulSizes,
    work: Work,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """`sums` is [rows of the weights, rows of x]: the transpose of the result."""
    ROWS: gl.constexpr = sums.shape[0]
    AREA: gl.constexpr = ROWS * C.block_m
    first_n, is_last = work.first_n + HALF * ROWS, size.splits == 1
    row = gl.arange(0, ROWS, gl.SliceLayout(1, sums.type.layout))[:, None]
    if size.splits > 1:
        column = gl.arange(0, C.block_m, gl.SliceLayout(0, sums.type.layout))[None, :]
        within = (column // 8 * ROWS + row) * 8 + column % 8  # Each warp's stores are contiguous.
        part = work.tile * (C.block_n // ROWS) + HALF
        partials = ptr.partials + part * size.splits * AREA + within
        live = column // 8 * 8 < work.end_m - work.first_m
        gl.store(partials + work.split * AREA, sums, live)
        is_last = arrives_last(ptr.arrivals + part, size.splits, C)
        if is_last:
            sums = sum_splits(partials, live, size.splits, AREA)
    if is_last:
        if ptr.bias is not None:
            has_bias = (first_n + row < size.n) & (work.expert < max(C.experts, 1))
            bias = gl.load(ptr.bias + work.expert * size.n + first_n + row, has_bias, 0.0)
            sums += bias.to(gl.float32)
        layout: gl.constexpr = row_layout(ROWS, 8, gl.num_warps())
        result = gl.convert_layout(sums.to(ptr.out.dtype.element_ty).permute(1, 0), layout)
        m = work.first_m + gl.arange(0, C.block_m, gl.SliceLayout(1, layout))
        n = first_n + gl.arange(0, ROWS, gl.SliceLayout(0, layout))
        store_result(ptr.out, result, m, n, work.end_m, size.n, C.n_unit)
