"""The FlashAttention kernels' own arguments, beyond those of every attention kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..attention.arguments import DerivativeStrides, Tiles, named_tuple

FlashPointers: Any = named_tuple(
    "FlashPointers",
    (*DerivativeStrides._fields, "out", "lse", "d_lse", "row_terms", "lse_rest", "seed"),
)


class FlashGrid(NamedTuple):
    tiles: Any
    """Tiles per KV head, in one sequence or, if sequences are packed, in the whole batch."""
    drop_below: Any
    """The probability of dropout, times 2 ** 31."""
    keep_gain: Any


@dataclass(frozen=True)
class FlashVariant(Tiles):
    has_inner: bool
    """Whether inner tiles, which need no mask, can exist: see `tiles.Span`."""
    defers_scale: bool
    """Whether scores stay unscaled, and the softmax scale is folded into the exp2's multiplier."""
    descriptors: bool
    """Whether the loop reads its tiles through tensor descriptors."""
    interleaves: bool
    """Whether the forward pass reorders a tile's keys: see `tile_keys`."""
    d_q_vector: int
    d_k_vector: int
    d_v_vector: int
    d_out_vector: int
