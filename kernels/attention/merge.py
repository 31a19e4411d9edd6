"""The kernel that merges a caller's partial outputs by their LSEs, and its backward pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel import Constant, Kernel, Pointer, Runtime
from ..runtime.layout import packed
from ..runtime.sizes import cdiv, next_power_of_2
from .softmax import State, empty_state, exp, fold_states, normalise

Merge = Callable[[Sequence[Tensor]], tuple[Tensor, Tensor]]

_TILE_ELEMENTS = 1024


class MergePointers(NamedTuple):
    outs: Any
    lses: Any
    out: Any
    lse: Any
    d_outs: Any
    d_lses: Any
    d_out: Any
    d_lse: Any


class MergeTile(NamedTuple):
    """One program's offsets and masks within a partial output (`element`) and its LSE (`row`)."""

    element: Any
    live_element: Any
    row: Any
    live: Any


@triton.jit
def _load_part(ptr: MergePointers, tile: MergeTile, first_row: tl.tensor, DIM: tl.constexpr) -> Any:
    """Loads one part's output and LSE, as 0 and -inf in rows that saw no key."""
    lse = tl.load(ptr.lses + first_row + tile.row, tile.live, other=0.0).to(tl.float32)
    out = tl.load(ptr.outs + first_row * DIM + tile.element, tile.live_element, other=0.0)
    is_empty = tl.abs(lse) == float("inf")
    out = tl.where(is_empty[:, None], 0.0, out.to(tl.float32))
    return out, tl.where(is_empty, float("-inf"), lse)


@triton.jit
def _forward(
    ptr: MergePointers, tile: MergeTile, parts: tl.tensor, rows: tl.tensor, DIM: tl.constexpr
) -> None:
    state = empty_state(tile.element.shape[0], tile.element.shape[1])
    for part in range(parts):
        out, lse = _load_part(ptr, tile, tl.cast(part, tl.int64) * rows, DIM)
        ones = tl.full([tile.element.shape[0], 1], 1.0, tl.float32)
        state = fold_states(state, State(lse[:, None], ones, out[:, None, :]))
    merged, merged_lse = normalise(state)
    tl.store(ptr.out + tile.element, merged, tile.live_element)
    tl.store(ptr.lse + tile.row, merged_lse, tile.live)


@triton.jit
def _backward(
    ptr: MergePointers, tile: MergeTile, parts: tl.tensor, rows: tl.tensor, DIM: tl.constexpr
) -> None:
    merged = tl.load(ptr.out + tile.element, tile.live_element, other=0.0).to(tl.float32)
    d_out = tl.load(ptr.d_out + tile.element, tile.live_element, other=0.0).to(tl.float32)
    merged_lse = tl.load(ptr.lse + tile.row, tile.live, other=0.0)
    d_lse = tl.load(ptr.d_lse + tile.row, tile.live, other=0.0)
    for part in range(parts):
        first_row = tl.cast(part, tl.int64) * rows
        out, lse = _load_part(ptr, tile, first_row, DIM)
        weight = tl.where(lse == float("-inf"), 0.0, exp(lse - merged_lse))
        d_weight = tl.sum(d_out * (out - merged), 1) + d_lse
        address = ptr.d_outs + first_row * DIM + tile.element
        tl.store(address, weight[:, None] * d_out, tile.live_element)
        tl.store(ptr.d_lses + first_row + tile.row, weight * d_weight, tile.live)


@triton.jit
def merge_partials(
    ptr: MergePointers,
    parts: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Runs the backward pass if `d_out` and `d_lse` are given, and otherwise the forward pass."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    token, head = row // heads, row % heads
    lse_row = (token // queries * heads + head) * queries + token % queries
    column, live = tl.arange(0, BLOCK_DIM)[None, :], row < rows
    tile = MergeTile(row[:, None] * DIM + column, live[:, None] & (column < DIM), lse_row, live)
    if ptr.d_out is None:
        _forward(ptr, tile, parts, rows, DIM)
    else:
        _backward(ptr, tile, parts, rows, DIM)


def _constants(dim: int) -> tuple[int, int, int]:
    block_dim = next_power_of_2(dim)
    return dim, block_dim, max(1, _TILE_ELEMENTS // block_dim)


def declare(
    dtype: torch.dtype, lse_dtype: torch.dtype, dim: int, *, backward: bool = False
) -> Kernel:
    pair = Pointer(dtype, 16), Pointer(lse_dtype)
    pointers = MergePointers._make([*pair * 2, *(pair * 2 if backward else [None] * 4)])
    signature = (pointers, "i32", "i64", "i64", "i64", *map(Constant, _constants(dim)))
    return Kernel(merge_partials, signature, (("num_warps", 4), ("num_stages", 1)))


def bind(outs: Tensor, lses: Tensor, *, backward: bool = False) -> Merge:
    """The launch function for partial results with the shapes and dtypes of `outs` and `lses`.

    The function takes (outs, lses), followed in the backward pass by (out, lse, d_out, d_lse).
    """
    parts, (queries, heads, dim), rows = len(outs), outs.shape[-3:], lses[0].numel()
    constants, runtime = _constants(dim), Runtime(outs.device)
    kernel = declare(outs.dtype, lses.dtype, dim, backward=backward)
    programs = cdiv(rows, constants[-1])
    launch = kernel.bind(outs.device, programs, parts, rows, queries, heads, *constants)
    absent = () if backward else (None,) * 4

    def run(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        given = [packed(x) for x in tensors]
        out, lse = (x.new_empty(x.shape if backward else x.shape[1:]) for x in given[:2])
        launch(runtime.current_stream(), (*given[:4], out, lse, *given[4:], *absent))
        return out, lse

    return runtime.guarded(run)
