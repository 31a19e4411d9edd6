"""The producers: one warp copies x and the weights' codes by TMA, and two prepare the scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from accel._quant.formats import MX_BLOCK
from ...common.gluon import reinterpret, row_layout, tma_load
from ...common.memory import offset
from ...matmul.kernel import MatmulPointers, MatmulSizes
from ...matmul.tiles import scale_pairs
from ..rings import Ring, await_free, mark_full, slot_of, tile_at
from .work import CODES, SCALES, X, find_work

_BLOCK = gl.constexpr(MX_BLOCK)
_PREFETCHED_LINES, _CODES_PER_LINE = gl.constexpr(4), gl.constexpr(256)


@gluon.jit
def prefetch_weights(ptr: MatmulPointers, size: MatmulSizes, C: gl.constexpr) -> None:
    """Brings a program's first weights to L2. That is safe while the previous kernel runs."""
    work = find_work(ptr, size, gl.program_id(0), C)
    layout: gl.constexpr = row_layout(_PREFETCHED_LINES, 1, gl.num_warps())
    n = work.first_n + gl.arange(0, C.block_n, gl.SliceLayout(1, layout))[:, None]
    line = gl.arange(0, _PREFETCHED_LINES, gl.SliceLayout(0, layout))[None, :]
    k = work.first_step * C.block_k + line * _CODES_PER_LINE
    element = offset(gl.minimum(n, size.n - 1), size.k) + gl.minimum(k, size.k - 1)
    lines = gl.join(ptr.w + element // 2, ptr.w_scales + element // _BLOCK)
    ptx: gl.constexpr = "prefetch.global.L2 [$1]; // $0"
    gl.inline_asm_elementwise(ptx, "=r,l", [lines], gl.int32, is_pure=False, pack=1)


@gluon.jit
def copy_tiles(
    ptr: MatmulPointers,
    size: MatmulSizes,
    total: gl.tensor,
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    ring: Ring,
    C: gl.constexpr,
) -> None:
    """TMA reads zeros past the end of each axis, so no tile needs a mask."""
    count = 0
    for number in range(gl.program_id(0), total, gl.num_programs(0)):
        work = find_work(ptr, size, number, C)
        for step in range(work.first_step, work.end_step):
            full = ring.full.index(slot_of(ring, count))
            codes = reinterpret(tile_at(ring, count, CODES), w.dtype, w.block_shape, w.layout)
            await_free(ring, count)
            mbarrier.expect(full, x.block_type.nbytes + w.block_type.nbytes)
            tma_load(w, [work.expert, work.first_n, step * w.block_shape[2]], full, codes)
            tma_load(x, [work.first_m, step * C.block_k], full, tile_at(ring, count, X))
            count += 1


@gluon.jit
def copy_scales(
    ptr: MatmulPointers, size: MatmulSizes, total: gl.tensor, ring: Ring, C: gl.constexpr
) -> None:
    """TMA cannot copy the scales, as a row of them need not be aligned to 16 bytes."""
    BLOCKS: gl.constexpr = C.block_k // _BLOCK
    UNIT: gl.constexpr = C.k_unit // _BLOCK
    layout: gl.constexpr = row_layout(BLOCKS, min(BLOCKS, UNIT, 4), gl.num_warps())
    block, units = gl.arange(0, BLOCKS, gl.SliceLayout(0, layout))[None, :], size.k // C.k_unit
    count = 0
    for number in range(gl.program_id(0), total, gl.num_programs(0)):
        work = find_work(ptr, size, number, C)
        row = gl.arange(0, C.block_n, gl.SliceLayout(1, layout))[:, None]
        # Multiplying by a constant lets the compiler prove that each row is aligned.
        first = ptr.w_scales + offset(work.expert * size.n + work.first_n, units) * UNIT
        within = gl.minimum(row, size.n - 1 - work.first_n) * units * UNIT + block
        for step in range(work.first_step, work.end_step):
            is_inside = step * BLOCKS + block < units * UNIT
            scales = gl.load(first + (within + step * BLOCKS), is_inside, 0)
            await_free(ring, count)
            # The byte for NaN gives inf, which only a product with 0 would turn into NaN.
            pairs = gl.where(scales == 255, 0x7FC07FC0, scale_pairs(scales))
            tile_at(ring, count, SCALES).store(pairs)
            mark_full(ring, count)
            count += 1
