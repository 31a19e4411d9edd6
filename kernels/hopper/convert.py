"""The converting warp group: it turns an 8-bit cache's codes into the tiles that wgmma reads.

Codes convert exactly, and K's scales multiply the scores. V's per-token scales are applied here.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..attention.arguments import Args
from ..common.gluon import Shared, row_layout, vector_layout
from ..common.memory import token_offsets
from .fetch import live_places, tile_start
from .rings import Ring, await_free, await_full, mark_free, mark_full, next_piece, slot_of, tile_at
from .schedule import Piece

_ELEMENTS = gl.constexpr(4096)  # Converted at a time, to fit this role's few registers.


@gluon.jit
def _load_scales(
    args: Args, scales: gl.tensor, stride: gl.tuple, piece: Piece, step: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    keys = tile_start(piece, step, C) + gl.arange(0, C.block_n, vector_layout(1, 4))
    place, is_live = live_places(args, piece, keys, C)
    return gl.load(scales + token_offsets(stride, place), is_live, other=0.0)


@gluon.jit
def _convert_tile(
    codes: Ring, ring: Ring, count: gl.tensor, scales: Shared, PTX: gl.constexpr
) -> None:
    await_full(codes, count)
    source, target = tile_at(codes, count, 0), tile_at(ring, count, 0)
    KEYS: gl.constexpr = source.shape[0]
    ROWS: gl.constexpr = _ELEMENTS // source.shape[1]
    layout: gl.constexpr = row_layout(source.shape[1], 8, 4)
    for first in gl.static_range(0, KEYS, ROWS):
        x = source.slice(first, ROWS).load(layout)
        x = gl.inline_asm_elementwise(PTX, "=r,=r,r", [x], gl.float16, is_pure=True, pack=4)
        if scales is not None:
            x = (
                x.to(gl.float32)
                * scales.slice(first, ROWS).load(gl.SliceLayout(1, layout))[:, None]
            )
        target.slice(first, ROWS).store(x.to(target.dtype))
    fence_async_shared()
    mark_full(ring, count)
    mark_free(codes, count)


@gluon.jit
def convert(
    args: Args, board: Ring, codes: gl.tuple, rings: gl.tuple, scales: Shared, C: gl.constexpr
) -> None:
    """`codes` and `rings` hold K's ring and V's. `scales` has a row for each K slot, then V's."""
    K_PTX: gl.constexpr = C.k_ptx
    V_PTX: gl.constexpr = C.v_ptx
    ptr, stride = args.ptr, args.stride
    pieces, count = 0, 0
    piece = next_piece(board, pieces)
    while piece.tiles > 0:
        # K runs one tile ahead of V, as the consumers do.
        for step in range(piece.tiles + 1):
            if step < piece.tiles:
                if C.k.per_token:
                    k_scales = _load_scales(args, ptr.k_scales, stride.k_scales, piece, step, C)
                await_free(rings[0], count + step)
                if C.k.per_token:
                    scales.index(slot_of(rings[0], count + step)).store(k_scales)
                _convert_tile(codes[0], rings[0], count + step, None, K_PTX)
            if step > 0:
                if C.v.per_token:
                    v_scales = _load_scales(args, ptr.v_scales, stride.v_scales, piece, step - 1, C)
                await_free(rings[1], count + step - 1)
                if C.v.per_token:
                    scales.index(C.stages).store(v_scales)
                row = scales.index(C.stages) if C.v.per_token else None
                _convert_tile(codes[1], rings[1], count + step - 1, row, V_PTX)
        pieces, count = pieces + 1, count + piece.tiles
        piece = next_piece(board, pieces)
