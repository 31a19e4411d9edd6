"""The split-K kernel's own arguments, beyond those of every attention kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from accel._calls.attention import INPUTS
from ..attention.arguments import Tiles, named_tuple

if TYPE_CHECKING:
    from ..common.sync import Fences

SplitKPointers: Any = named_tuple(
    "SplitKPointers", (*INPUTS, "out", "lse", "prefix_out", "prefix_lse", "partials", "arrivals")
)


class SplitKGrid(NamedTuple):
    workers: Any
    splits: Any
    """None for Stream-K. Otherwise the maximum splits of a sequence, set by its length alone."""
    is_paired: Any = False
    """Whether a compute unit gets two programs where the tuning row asks for one."""


@dataclass(frozen=True)
class SplitKVariant(Tiles):
    ragged: bool
    """Whether sequences can differ in length."""
    one_tile: bool
    """Whether one tile holds all the rows of a sequence."""
    wide: bool
    """Whether strides and counts of work units need 64 bits. Offsets are always 64-bit."""
    min_share: int
    """The minimum units of work per worker."""
    min_split: int
    """The minimum key tiles per split, when `SplitKGrid.splits` is set."""
    shares_splits: bool
    """Whether `SplitKGrid.splits` is divided among a sequence's items, to bound scratch memory."""
    paired_stages: int
    """The pipeline's stages when `SplitKGrid.is_paired`, or 0 to keep the tuning row's."""
    partial_size: int
    merge_width: int
    """Partial results per load, when merging."""
    fan_in: int
    """Partial results per group of the merge tree. At least 4, so that the tree fits its slots."""
    overlap_launch: bool
    prefetch: bool
    fences: Fences
