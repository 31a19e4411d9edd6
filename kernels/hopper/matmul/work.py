"""The kernel's variant, and the pieces of work that every role steps through in the same order."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.gluon import vector_layout
from ...matmul.grouped import find_tile
from ...matmul.kernel import MatmulPointers, MatmulSizes, MatmulVariant

X, CODES, SCALES = (gl.constexpr(part) for part in range(3))  # The parts of the ring's slots.
CODES_PER_WORD = gl.constexpr(8)
CONSUMER_ROWS = gl.constexpr(64)
BATCH_K = gl.constexpr(64)


@dataclass(frozen=True)
class HopperMatmulVariant(MatmulVariant):
    stages: int = 0
    """The ring's slots."""
    registers: int = 0
    """For each thread of a consumer."""
    shares_rows: bool = False
    """Whether the consumers halve each step's columns, rather than the weights' rows."""


class Work(NamedTuple):
    """One split's share of one tile of the result."""

    tile: Any
    split: Any
    expert: Any
    first_m: Any
    end_m: Any
    first_n: Any
    first_step: Any
    end_step: Any


@gluon.jit
def find_work(ptr: MatmulPointers, size: MatmulSizes, number: gl.tensor, C: gl.constexpr) -> Work:
    """Tiles that run together share their rows of x, which has more bytes than the weights."""
    tile, split = number // size.splits, number % size.splits
    n_tiles, steps = gl.cdiv(size.n, C.block_n), gl.cdiv(size.k, C.block_k)
    expert, first_m, end_m = 0, tile // n_tiles * C.block_m, size.m
    if C.experts:
        each = gl.arange(0, C.block_e, vector_layout(max(C.block_e // 32, 1), gl.num_warps()))
        expert, first_m, end_m = find_tile(ptr.offsets, tile // n_tiles, size.m, each, C)
        steps = gl.where(expert < C.experts, steps, 0)
    first_step, end_step = split * steps // size.splits, (split + 1) * steps // size.splits
    first_n = tile % n_tiles * C.block_n
    return Work(tile, split, expert, first_m, end_m, first_n, first_step, end_step)
