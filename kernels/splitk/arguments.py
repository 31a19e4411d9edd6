"""The split-K kernel's own arguments, beyond those of every attention kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from accel._calls.attention import INPUTS
from ..attention.arguments import Tiles, named_tuple

SplitKPointers: Any = named_tuple("SplitKPointers", (*INPUTS, "out", "lse", "partials", "arrivals"))


class SplitKGrid(NamedTuple):
    workers: Any
    splits: Any
    """None, or the most splits of a sequence, if they must depend on its own length alone."""


@dataclass(frozen=True)
class SplitKVariant(Tiles):
    """Split-K's."""

    ragged: bool
    """Whether sequences can differ in length."""
    one_tile: bool
    """Whether one tile holds all the rows of a sequence."""
    wide: bool
    """Whether strides and units of work need 64 bits. Offsets always have them."""
    min_share: int
    """The fewest units of work that are worth a worker."""
    min_split: int
    """With forced splits, the fewest tiles of keys that are worth a split."""
    shares_splits: bool
    """Whether a sequence's items share `SplitKGrid.splits` among them, which bounds scratch."""
    partial_size: int
    merge_width: int
    """The partial results in one load."""
    fan_in: int
    """The partial results in a group of the merge tree. At least 4, to fit its slots."""
    overlap_launch: bool
    prefetch: bool
