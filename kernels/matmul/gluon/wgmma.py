"""For many rows, on Hopper: the weights are the operand that wgmma takes from registers.

Each thread decodes just the bytes of its own fragments. A tile has two halves along K, and one is
decoded while the tensor cores multiply the other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from accel._quant.formats import MX_BLOCK
from ...common.gluon import Shared, accumulator_layout, barrier, copy_async, row_layout, swizzled
from ..kernel import MatmulPointers, MatmulSizes
from .operands import Rows, fragment_layout, load_piece, piece_of, rows_of, scaled_weights

_BLOCK = gl.constexpr(MX_BLOCK)


@gluon.jit
def _copy_tile(
    x: Rows,
    w: Rows,
    x_tiles: Shared,
    w_tiles: Shared,
    step: gl.tensor,
    slot: gl.tensor,
    size_k: gl.tensor,
    C: gl.constexpr,
) -> None:
    for half in gl.static_range(2):
        address, live = piece_of(w, 2 * step + half, size_k, 2, C)
        copy_async(w_tiles.index(2 * slot + half), address, live)
    for half in gl.static_range(2):
        address, live = piece_of(x, 2 * step + half, size_k, 1, C)
        copy_async(x_tiles.index(2 * slot + half), address, live)
    async_copy.commit_group()


@gluon.jit
def _decoded(tile: Shared, scales: gl.tensor, C: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = fragment_layout(C.block_n, C.block_k // 4, 1, gl.num_warps())
    byte = tile.load(layout).to(gl.uint32)
    # Each product has a nibble in each half: one for its magnitude's bits, one for its sign.
    bits = (byte * 0x40040 & 0x01C001C0) | (byte * 0x1001000 & 0x80008000)
    by_block = bits.reshape([C.block_n, scales.shape[1], _BLOCK // 2])
    weights = scaled_weights(by_block, scales).reshape([C.block_n, C.block_k // 2])
    operand: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(C.block_m, gl.num_warps()), 2)
    return gl.convert_layout(weights, operand, True)


@gluon.jit
def multiply_by_wgmma(
    ptr: MatmulPointers,
    size: MatmulSizes,
    split: gl.tensor,
    first_m: gl.tensor,
    first_n: gl.tensor,
    w_start: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    HALF: gl.constexpr = C.block_k // 2
    STAGES: gl.constexpr = C.stages
    x_tiles = gl.allocate_shared_memory(
        gl.bfloat16, [2 * STAGES, C.block_m, HALF], swizzled(HALF, gl.bfloat16)
    )
    w_tiles = gl.allocate_shared_memory(
        gl.uint8, [2 * STAGES, C.block_n, HALF // 2], swizzled(HALF // 2, gl.uint8)
    )
    first_w, end_w = w_start + first_n, w_start + size.n
    x = rows_of(ptr.x, first_m, size.m, size.k, C.block_m, HALF, 1, row_layout(HALF, 8, WARPS), C)
    by_vector: gl.constexpr = row_layout(HALF // 2, 16, WARPS)
    w = rows_of(ptr.w, first_w, end_w, size.k, C.block_n, HALF, 2, by_vector, C)
    # Scales skip shared memory, as a row of them need not be aligned to four bytes.
    by_row: gl.constexpr = fragment_layout(C.block_n, HALF // _BLOCK, HALF // _BLOCK, WARPS)
    scales = rows_of(ptr.w_scales, first_w, end_w, size.k, C.block_n, HALF, _BLOCK, by_row, C)

    for slot in gl.static_range(STAGES - 1):
        _copy_tile(x, w, x_tiles, w_tiles, split + slot * size.splits, slot, size.k, C)
    early = load_piece(scales, 2 * split, size.k, _BLOCK, C)
    late = load_piece(scales, 2 * split + 1, size.k, _BLOCK, C)
    layout: gl.constexpr = accumulator_layout(C.block_m, WARPS)
    acc = warpgroup_mma_init(gl.full([C.block_n, C.block_m], 0.0, gl.float32, layout))
    second = gl.full([C.block_n, HALF], 0.0, gl.bfloat16, gl.DotOperandLayout(0, layout, 2))
    slot, spent = 0, STAGES - 1
    for step in range(split, gl.cdiv(size.k, C.block_k), size.splits):
        async_copy.wait_group(STAGES - 2)
        fence_async_shared()
        barrier()
        # The fence waits for every load, so the next step's scales are requested just after it.
        next_early = load_piece(scales, 2 * (step + size.splits), size.k, _BLOCK, C)
        next_late = load_piece(scales, 2 * (step + size.splits) + 1, size.k, _BLOCK, C)
        first = _decoded(w_tiles.index(2 * slot), early, C)
        acc = warpgroup_mma(first, x_tiles.index(2 * slot).permute((1, 0)), acc, is_async=True)
        second = warpgroup_mma_wait(1, [second])
        barrier()  # Every warp has now finished the previous step, whose slot can be refilled.
        _copy_tile(x, w, x_tiles, w_tiles, step + (STAGES - 1) * size.splits, spent, size.k, C)
        second = _decoded(w_tiles.index(2 * slot + 1), late, C)
        acc = warpgroup_mma(second, x_tiles.index(2 * slot + 1).permute((1, 0)), acc, is_async=True)
        first = warpgroup_mma_wait(1, [first])
        early, late = next_early, next_late
        slot, spent = gl.where(slot == STAGES - 1, 0, slot + 1), slot
    result, second = warpgroup_mma_wait(0, [acc, second])
    async_copy.wait_group(0)  # Copies past the end write zeros, and the buffers are about to go.
    x_tiles._keep_alive()
    w_tiles._keep_alive()
    return result
