"""Merges partial results that callers hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.kernels.launch import Constant, Kernel, Pointer, Runtime
from accel.kernels.softmax import State, empty_state, fold_states, normalise
from accel.kernels.splitk_grid import cdiv, next_power_of_2

Pair = tuple[Tensor, Tensor]

_TILE_ELEMENTS = 1024


class MergePointers(NamedTuple):
    outs: Any
    lses: Any
    out: Any
    lse: Any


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
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    token, head = row // heads, row % heads
    lse_row = (token // queries * heads + head) * queries + token % queries
    column = tl.arange(0, BLOCK_DIM)[None, :]
    element = row[:, None] * DIM + column
    live = row < rows
    live_element = live[:, None] & (column < DIM)

    state = empty_state(BLOCK_ROWS, BLOCK_DIM)
    for part in range(parts):
        first_row = tl.cast(part, tl.int64) * rows
        lse = tl.load(ptr.lses + first_row + lse_row, live, other=0.0).to(tl.float32)
        out = tl.load(ptr.outs + first_row * DIM + element, live_element, other=0.0)
        is_empty = tl.abs(lse) == float("inf")
        peak = tl.where(is_empty, float("-inf"), lse)[:, None]
        acc = tl.where(is_empty[:, None], 0.0, out.to(tl.float32))[:, None, :]
        state = fold_states(state, State(peak, tl.full(peak.shape, 1.0, tl.float32), acc))

    merged, merged_lse = normalise(state)
    tl.store(ptr.out + element, merged, live_element)
    tl.store(ptr.lse + lse_row, merged_lse, live)


def _constants(dim: int) -> tuple[int, int, int]:
    block_dim = next_power_of_2(dim)
    return dim, block_dim, max(1, _TILE_ELEMENTS // block_dim)


def declare(dtype: torch.dtype, lse_dtype: torch.dtype, dim: int) -> Kernel:
    out, lse = Pointer(dtype, 16), Pointer(lse_dtype)
    sizes = ("i32", "i64", "i64", "i64")
    signature = (MergePointers(out, lse, out, lse), *sizes, *map(Constant, _constants(dim)))
    return Kernel(merge_partials, signature, (("num_warps", 4), ("num_stages", 1)))


def bind(outs: Tensor, lses: Tensor) -> Callable[[Pair], Pair]:
    """A function for partial results with the shapes and dtypes of these."""
    parts, (queries, heads, dim), rows = len(outs), outs.shape[-3:], lses[0].numel()
    constants, runtime = _constants(dim), Runtime(outs.device)
    launch = declare(outs.dtype, lses.dtype, dim).bind(
        outs.device, cdiv(rows, constants[-1]), parts, rows, queries, heads, *constants
    )

    def run(partials: Pair) -> Pair:
        outs, lses = partials
        if not outs.is_contiguous() or outs.data_ptr() % 16:
            outs = outs.clone(memory_format=torch.contiguous_format)
        out, lse = outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])
        launch(runtime.current_stream(), (outs, lses.contiguous(), out, lse))
        return out, lse

    return runtime.guarded(run)
