"""The two consumers. Each computes w @ x.T for half of every tile of weights.

The weights are the first operand, which wgmma takes from registers, so they never reach shared
memory decoded. A consumer decodes one batch while the tensor cores multiply the one before.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...common.gluon import accumulator_layout
from ...matmul.kernel import MatmulPointers, MatmulSizes
from ..rings import Ring, await_free, await_full, mark_free, mark_full, tile_at
from .decode import decode, load_batch
from .finish import finish
from .work import BATCH_K, CONSUMER_ROWS, X, find_work


@gluon.jit
def _product(
    ring: Ring, first: gl.tensor, end: gl.tensor, HALF: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """The sum over the ring's uses [first, end)."""
    WIDTH: gl.constexpr = C.block_k // 2 if C.shares_rows else C.block_k
    FIRST_K: gl.constexpr = HALF * WIDTH if C.shares_rows else 0
    ROW: gl.constexpr = 0 if C.shares_rows else HALF * CONSUMER_ROWS
    acc = gl.full([CONSUMER_ROWS, C.block_m], 0.0, gl.float32, accumulator_layout(C.block_m))
    if first < end:
        await_full(ring, first)
        w = decode(load_batch(ring, first, ROW, FIRST_K), C)
        for count in range(first, end):
            for k in gl.static_range(0, WIDTH, BATCH_K):
                source = count
                if k + BATCH_K == WIDTH:  # After the last slot, a batch is decoded but not used.
                    source = gl.minimum(count + 1, end - 1)
                    await_full(ring, source)
                following = load_batch(ring, source, ROW, FIRST_K + (k + BATCH_K) % WIDTH)
                x = tile_at(ring, count, X).slice(FIRST_K + k, BATCH_K, dim=1)
                acc = warpgroup_mma(w, x.permute((1, 0)), acc, is_async=True)
                if k > 0:
                    acc = warpgroup_mma_wait(1, [acc])
                w = decode(following, C)
            # If a wgmma were in flight across iterations, ptxas would serialise them all.
            acc, w = warpgroup_mma_wait(0, [acc, w])
            mark_free(ring, count)
    return acc


@gluon.jit
def multiply(
    ptr: MatmulPointers,
    size: MatmulSizes,
    total: gl.tensor,
    ring: Ring,
    halves: Ring,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> None:
    count, tiles = 0, 0
    for number in range(gl.program_id(0), total, gl.num_programs(0)):
        work = find_work(ptr, size, number, C)
        end = count + work.end_step - work.first_step
        if work.first_m < work.end_m:
            sums = _product(ring, count, end, HALF, C)
            if not C.shares_rows:
                finish(sums, ptr, size, work, HALF, C)
            elif HALF:
                await_free(halves, tiles)
                tile_at(halves, tiles, 0).store(sums)
                mark_full(halves, tiles)
            else:
                await_full(halves, tiles)
                sums += tile_at(halves, tiles, 0).load(sums.type.layout)
                mark_free(halves, tiles)
                finish(sums, ptr, size, work, HALF, C)
            tiles += 1
        count = end
