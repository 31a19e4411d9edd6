"""Finds a program's tile, dense or grouped, and stores it. The loop computes w @ x.T."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.gluon import row_layout, vector_layout
from ...common.sync import await_grid
from ..grouped import find_tile
from ..kernel import MatmulPointers, MatmulSizes, finish_tile, store_result
from .multiply import multiply


@gluon.jit
def mma_matmul(ptr: MatmulPointers, size: MatmulSizes, C: gl.constexpr) -> None:
    """`scaled_matmul`, or with `C.experts`, `grouped_matmul`."""
    tile, split = gl.program_id(0) // size.splits, gl.program_id(0) % size.splits
    if C.overlap_launch:
        await_grid()
    if C.experts:
        n_tiles = gl.cdiv(size.n, C.block_n)
        each = gl.arange(0, C.block_e, vector_layout(1, gl.num_warps()))
        expert, first_m, end = find_tile(ptr.offsets, tile // n_tiles, size.m, each, C)
        first_n = tile % n_tiles * C.block_n
    else:
        m_tiles = gl.cdiv(size.m, C.block_m)
        expert, first_m, end = 0, tile % m_tiles * C.block_m, size.m
        first_n = tile // m_tiles * C.block_n

    layout: gl.constexpr = row_layout(C.block_n, 4, gl.num_warps())
    m = first_m + gl.arange(0, C.block_m, gl.SliceLayout(1, layout))
    n = first_n + gl.arange(0, C.block_n, gl.SliceLayout(0, layout))
    if first_m < end:
        if not C.experts or expert < C.experts:
            own, w_start = MatmulSizes(end, size.n, size.k, size.splits), expert * size.n
            share = multiply(ptr, own, split, first_m, first_n, w_start, C)
            result = gl.convert_layout(share.permute(1, 0), layout)
            finish_tile(result, ptr, own, tile, split, m, n, w_start, C)
        elif split == 0:
            zeros = gl.full([C.block_m, C.block_n], 0.0, gl.float32, layout)
            store_result(ptr.out, zeros, m, n, end, size.n, C.n_unit)
