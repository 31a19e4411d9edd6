"""The FlashAttention kernels' own arguments, beyond those of every attention kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from accel._calls.attention import INPUTS
from ..attention.arguments import Tiles, named_tuple

# Each d_* tensor is a gradient in the backward kernels, and a tangent in the JVP kernel.
DERIVATIVES = ("d_q", "d_k", "d_v", "d_out", "d_bias")
FlashStrides: Any = named_tuple("FlashStrides", (*INPUTS, *DERIVATIVES))
FlashPointers: Any = named_tuple(
    "FlashPointers", (*FlashStrides._fields, "out", "lse", "d_lse", "row_terms", "lse_rest", "seed")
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
