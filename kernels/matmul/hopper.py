"""x @ w.T for MXFP4 weights and bf16 rows on Hopper, dense or grouped, in Gluon.

It computes w @ x.T, so that the weights are the operand that wgmma takes from registers. Each thread
decodes just the bytes of its own fragments. A tile has two halves along K, and one is decoded while
the tensor cores multiply the other.
"""

from typing import Any, NamedTuple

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
from ..common.gluon import (
    Shared,
    accumulator_layout,
    barrier,
    copy_async,
    row_layout,
    swizzled,
    vector_layout,
)
from ..common.memory import offset
from ..common.sync import await_grid
from .grouped import find_tile
from .kernel import MatmulPointers, MatmulSizes, finish_tile, store_result
from .tiles import scale_pairs

_BLOCK = gl.constexpr(MX_BLOCK)
_SCALED = gl.constexpr(
    "{ .reg .b32 pair, scale, lift, zero; mov.b32 lift, 0x7E807E80; mov.b32 zero, 0x80008000; "
    "fma.rn.bf16x2 scale, $2, zero, $2; "  # An inf scale becomes NaN.
    "fma.rn.bf16x2 pair, $1, lift, zero; fma.rn.bf16x2 $0, pair, scale, zero; }"
)


class Rows(NamedTuple):
    """One operand's rows for a tile."""

    address: Any
    """Of each word of the half tile at K = 0."""
    column: Any
    """The element of K that each of those words starts at."""
    live: Any


@gluon.constexpr_function
def _byte_layout(rows: int, width: int, warps: int) -> Any:
    """Bytes of codes, each in the thread whose fragment of the operand holds its two weights."""
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    blocks = [[1 << bit, 0] for bit in range(4, rows.bit_length() - 1)]
    by_warp = warps.bit_length() - 1
    registers, lanes = (
        [[8, 0], *columns[2:], *blocks[by_warp:]],
        [*columns[:2], [1, 0], [2, 0], [4, 0]],
    )
    return gl.DistributedLinearLayout(registers, lanes, blocks[:by_warp], [], [rows, width])


@gluon.constexpr_function
def _scale_layout(rows: int, width: int, warps: int) -> Any:
    """The same rows, with all of a row's scales in each of its four threads."""
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    blocks = [[1 << bit, 0] for bit in range(4, rows.bit_length() - 1)]
    by_warp = warps.bit_length() - 1
    registers, lanes = (
        [*columns, [8, 0], *blocks[by_warp:]],
        [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]],
    )
    return gl.DistributedLinearLayout(registers, lanes, blocks[:by_warp], [], [rows, width])


@gluon.jit
def _rows(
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
    word = gl.arange(0, C.block_k // 2 // PER_WORD, gl.SliceLayout(0, LAYOUT))[None, :]
    # Multiplying by a constant lets the compiler prove that each row is aligned.
    starts = offset(gl.minimum(row, end - 1), size_k // C.k_unit) * (C.k_unit // PER_WORD)
    return Rows(base + starts[:, None] + word, word, (row < end)[:, None])


@gluon.jit
def _half_of(
    rows: Rows, half: gl.tensor, size_k: gl.tensor, PER_WORD: gl.constexpr, C: gl.constexpr
) -> Any:
    """The addresses of half tile number `half` along K, and which of them may be read."""
    first = half * (C.block_k // 2 // PER_WORD)
    width = size_k // C.k_unit * (C.k_unit // PER_WORD)
    is_inside = first < width if C.k_unit % C.block_k == 0 else first + rows.column < width
    return rows.address + first, rows.live & is_inside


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
        address, live = _half_of(w, 2 * step + half, size_k, 2, C)
        copy_async(w_tiles.index(2 * slot + half), address, live)
    for half in gl.static_range(2):
        address, live = _half_of(x, 2 * step + half, size_k, 1, C)
        copy_async(x_tiles.index(2 * slot + half), address, live)
    async_copy.commit_group()


@gluon.jit
def _load_scales(scales: Rows, half: gl.tensor, size_k: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Scales skip shared memory, as a row of them need not be aligned to four bytes."""
    address, live = _half_of(scales, half, size_k, _BLOCK, C)
    return gl.load(address, live, 0)


@gluon.jit
def _decoded(tile: Shared, scales: gl.tensor, C: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = _byte_layout(tile.shape[0], tile.shape[1], gl.num_warps())
    byte = tile.load(layout).to(gl.uint32)
    # Each product has a nibble in each half: one for its magnitude's bits, one for its sign.
    bits = (byte * 0x40040 & 0x01C001C0) | (byte * 0x1001000 & 0x80008000)
    by_block = bits.reshape([C.block_n, scales.shape[1], _BLOCK // 2])
    scale = gl.convert_layout(scale_pairs(scales), gl.SliceLayout(2, by_block.type.layout), True)
    pairs = gl.inline_asm_elementwise(
        _SCALED, "=r,r,r", [by_block, scale[:, :, None]], gl.uint32, is_pure=True, pack=1
    )
    halves = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16))
    weights = halves.reshape([C.block_n, C.block_k // 2]).to(gl.bfloat16, bitcast=True)
    operand: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(C.block_m, gl.num_warps()), 2)
    return gl.convert_layout(weights, operand, True)


@gluon.jit
def _multiply(
    ptr: MatmulPointers,
    size: MatmulSizes,
    split: gl.tensor,
    first_m: gl.tensor,
    first_n: gl.tensor,
    w_start: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """One split's share of a tile of w @ x.T."""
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
    x = _rows(ptr.x, first_m, size.m, size.k, C.block_m, 1, row_layout(HALF, 8, WARPS), C)
    w = _rows(ptr.w, first_w, end_w, size.k, C.block_n, 2, row_layout(HALF // 2, 16, WARPS), C)
    by_row: gl.constexpr = _scale_layout(C.block_n, HALF // _BLOCK, WARPS)
    scales = _rows(ptr.w_scales, first_w, end_w, size.k, C.block_n, _BLOCK, by_row, C)

    for slot in gl.static_range(STAGES - 1):
        _copy_tile(x, w, x_tiles, w_tiles, split + slot * size.splits, slot, size.k, C)
    early = _load_scales(scales, 2 * split, size.k, C)
    late = _load_scales(scales, 2 * split + 1, size.k, C)
    layout: gl.constexpr = accumulator_layout(C.block_m, WARPS)
    acc = warpgroup_mma_init(gl.full([C.block_n, C.block_m], 0.0, gl.float32, layout))
    second = gl.full([C.block_n, HALF], 0.0, gl.bfloat16, gl.DotOperandLayout(0, layout, 2))
    slot, spent = 0, STAGES - 1
    for step in range(split, gl.cdiv(size.k, C.block_k), size.splits):
        async_copy.wait_group(STAGES - 2)
        fence_async_shared()
        barrier()
        # The fence waits for every load, so the next step's scales are requested just after it.
        next_early = _load_scales(scales, 2 * (step + size.splits), size.k, C)
        next_late = _load_scales(scales, 2 * (step + size.splits) + 1, size.k, C)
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


@gluon.jit
def hopper_matmul(ptr: MatmulPointers, size: MatmulSizes, C: gl.constexpr) -> None:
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
            result = _multiply(ptr, own, split, first_m, first_n, w_start, C).permute(1, 0)
            finish_tile(gl.convert_layout(result, layout), ptr, own, tile, split, m, n, w_start, C)
        elif split == 0:
            zeros = gl.full([C.block_m, C.block_n], 0.0, gl.float32, layout)
            store_result(ptr.out, zeros, m, n, end, size.n, C.n_unit)
