"""The persistent, warp-specialised matmul.

copy_tiles (1 warp)   -- x, codes --> multiply (2 warp groups) --> result
copy_scales (2 warps) -- scales ---/
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from accel._quant.formats import MX_BLOCK
from ...common.gluon import swizzled
from ...common.sync import await_grid, release_grid
from ...matmul.kernel import MatmulPointers, MatmulSizes
from ..rings import Ring, new_barriers
from .fetch import copy_scales, copy_tiles, prefetch_weights
from .multiply import multiply

_BLOCK = gl.constexpr(MX_BLOCK)
PRODUCER_REGISTERS = gl.constexpr(32)


@gluon.jit
def hopper_matmul(
    ptr: MatmulPointers,
    size: MatmulSizes,
    total: gl.tensor,
    C: gl.constexpr,
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
) -> None:
    """`scaled_matmul`, or with `C.experts`, `grouped_matmul`, in `total` pieces of work."""
    WORDS: gl.constexpr = w.block_shape[2]
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    parts = (
        gl.allocate_shared_memory(x.dtype, [C.stages, C.block_m, C.block_k], x.layout),
        gl.allocate_shared_memory(w.dtype, [C.stages, C.block_n, WORDS], swizzled(WORDS, w.dtype)),
        gl.allocate_shared_memory(gl.uint32, [C.stages, C.block_n, C.block_k // _BLOCK], plain),
    )
    ring = Ring(parts, new_barriers(C.stages, 2), new_barriers(C.stages, 2))
    halves: gl.tuple = ()  # The ring through which one consumer hands its sums to the other.
    if C.shares_rows:
        layout: gl.constexpr = gl.SwizzledSharedLayout(8, 1, min(4, C.block_m // 8), [1, 0])
        sums = gl.allocate_shared_memory(gl.float32, [1, C.block_n, C.block_m], layout)
        halves = Ring((sums,), new_barriers(1, 1), new_barriers(1, 1))
    if C.overlap_launch:
        if not C.experts:
            prefetch_weights(ptr, size, C)
        await_grid()
        release_grid()
    gl.warp_specialize(
        [
            (multiply, (ptr, size, total, ring, halves, 0, C)),
            (multiply, (ptr, size, total, ring, halves, 1, C)),
            (copy_scales, (ptr, size, total, ring, C)),
            (copy_tiles, (ptr, size, total, x, w, ring, C)),
        ],
        [gl.num_warps(), 2, 1],
        [C.registers, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
    )
