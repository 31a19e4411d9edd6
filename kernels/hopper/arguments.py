"""The Hopper kernels' own arguments, beyond those of every attention kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from accel._calls.attention import INPUTS
from ..attention.arguments import Tiles, named_tuple

WARPGROUP_ROWS = 64
"""The rows of one wgmma instruction."""

HopperPointers: Any = named_tuple("HopperPointers", (*INPUTS, "out", "lse", "schedule", "partials"))


class HopperGrid(NamedTuple):
    programs: Any
    sequences: Any
    """The batch, and the two ranges of packed queries that lie in no sequence."""
    section: Any
    """The KV heads whose pieces run side by side. With more, their keys would fall out of L2."""
    k_outer: Any
    """The length of the caches' first axis: their pages, their batch, or 1 if they are packed."""


@dataclass(frozen=True)
class HopperVariant(Tiles):
    dtype: Any
    """The type of Q and of the K that multiplies it."""
    v_dtype: Any
    """The type of the softmax weights and of the V that multiplies them."""
    k_ptx: str | None
    v_ptx: str | None
    """For an 8-bit cache, the PTX that turns four codes into fp16."""
    row_groups: int
    """2 if each consumer has its own rows, or 1 if they share rows and halve V's columns."""
    rows_are_boxes: bool
    """Whether a consumer's rows are a box of queries and heads, which TMA can copy."""
    out_width: int
    """The columns of the buffer through which TMA stores results, or 0 if there is none."""
    q_stages: int
    stages: int
    code_stages: int
    """The tiles in shared memory: of Q, of K and of V, and of their 8-bit codes."""
    defers_scale: bool
    """Whether scores stay the raw Q @ K.T, with the scale folded into the exp2's FMA."""
    hides_early_keys: bool
    """Whether a tile can start before a row's first key."""
    partial_size: int
    """Floats in one row of a partial result: the accumulator, the row max and the row sum."""
    merge_rows: int
    merge_splits: int
    """The merge kernel reads `merge_rows` rows of `merge_splits` splits at a time."""
    owns_keys: bool = False
    """Whether a piece owns `rows` keys and loops over tiles of `block_n` queries, for dK and dV."""
    overlap_launch: bool = True
    """False only in the interpreter, which runs the two plain Triton kernels."""
