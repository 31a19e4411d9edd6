"""The persistent, warp-specialised forward kernel: one program per SM, with a role for each warp.

dispatch (1 warp) -- pieces --> every other role
queries (1 warp)  -- Q ------------------------------> attend (2 warp groups) --> results
fetch (2 warps)   -- K, V --> convert (8-bit only) --/
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..attention.arguments import Args, Sizes, Strides, Terms
from ..common.gluon import swizzled
from .arguments import WARPGROUP_ROWS, HopperGrid, HopperPointers
from .attend import Operands, attend
from .convert import convert
from .dispatch import dispatch
from .fetch import fetch
from .queries import copy_queries
from .rings import Ring, new_barriers, new_board, new_ring

_ROWS = gl.constexpr(WARPGROUP_ROWS)


@gluon.jit
def hopper_forward(
    ptr: HopperPointers,
    stride: Strides,
    size: Sizes,
    term: Terms,
    grid: HopperGrid,
    C: gl.constexpr,
) -> None:
    args = Args(ptr, stride, size, term, grid)
    K: gl.constexpr = C.k
    V: gl.constexpr = C.v
    q = new_ring(C.q_stages, _ROWS, K, C.dtype, 1)
    k = new_ring(C.stages, C.block_n, K, C.dtype, 2)
    if C.v_in_k:
        weights = gl.allocate_shared_memory(
            C.dtype, [1, _ROWS, C.block_n], swizzled(C.block_n, C.dtype)
        )
        v = Ring((weights,), new_barriers(1, 1), new_barriers(1, 1))
    else:
        v = new_ring(C.stages, C.block_n, V, C.v_dtype, 2)
    out = None
    if C.out_width:
        out = gl.allocate_shared_memory(C.dtype, [2, _ROWS, C.out_width], swizzled(64, C.dtype))
    scale_layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    scales = gl.allocate_shared_memory(gl.float32, [C.stages + 1, C.block_n], scale_layout)
    # Triton would reuse an unused barrier's memory, which PTX forbids until it is invalidated.
    turns = None if C.v_in_k else new_barriers(2, 1)
    x, is_wanted = Operands(q, k, v, out, scales, turns), new_barriers(1, 1)

    # The registers of a consumer, a converter and a single warp must add up to a thread's 512.
    if C.v_in_k:
        board = new_board(4)
        gl.warp_specialize(
            [
                (attend, (args, board, x, 0, C)),
                (attend, (args, board, x, 1, C)),
                (dispatch, (args, board, is_wanted, C)),
                (copy_queries, (args, board, q, C)),
                (fetch, (args, board, k, is_wanted, True, C)),
            ],
            [4, 1, 1, 1],
            [232, 40, 40, 40],
        )
    elif C.k.is_plain:
        board = new_board(5)
        gl.warp_specialize(
            [
                (attend, (args, board, x, 0, C)),
                (attend, (args, board, x, 1, C)),
                (dispatch, (args, board, is_wanted, C)),
                (copy_queries, (args, board, q, C)),
                (fetch, (args, board, k, is_wanted, True, C)),
                (fetch, (args, board, v, is_wanted, False, C)),
            ],
            [4, 1, 1, 1, 1],
            [232, 40, 40, 40, 40],
        )
    else:
        board = new_board(6)
        k_codes = new_ring(C.code_stages, C.block_n, K, gl.uint8, 1)
        v_codes = new_ring(C.code_stages, C.block_n, V, gl.uint8, 1)
        gl.warp_specialize(
            [
                (attend, (args, board, x, 0, C)),
                (attend, (args, board, x, 1, C)),
                (convert, (args, board, (k_codes, v_codes), (k, v), scales, C)),
                (dispatch, (args, board, is_wanted, C)),
                (copy_queries, (args, board, q, C)),
                (fetch, (args, board, k_codes, is_wanted, True, C)),
                (fetch, (args, board, v_codes, is_wanted, False, C)),
            ],
            [4, 4, 1, 1, 1, 1],
            [208, 48, 48, 48, 48, 48],
        )
