"""The FlashAttention kernels' own arguments, beyond those of every attention kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from accel._calls.attention import INPUTS
from ..attention.arguments import Tiles, named_tuple

# A derivative is a gradient in the backward pass, and a tangent in the forward one.
DERIVATIVES = ("d_q", "d_k", "d_v", "d_out", "d_bias")
FlashStrides: Any = named_tuple("FlashStrides", (*INPUTS, *DERIVATIVES))
FlashPointers: Any = named_tuple(
    "FlashPointers", (*FlashStrides._fields, "out", "lse", "d_lse", "row_terms", "seed")
)
Extras = Mapping[str, Tensor | None]
"""The fields of `FlashPointers` that are not a call's inputs: results, derivatives and the seed."""


class FlashGrid(NamedTuple):
    tiles: Any
    """For each KV head of a sequence; or if they are packed, of all the sequences."""
    drop_below: Any
    """The probability of dropout, times 2 ** 31."""
    keep_gain: Any


@dataclass(frozen=True)
class FlashVariant(Tiles):
    has_inner: bool
    """Whether any tile can go without a mask."""
    defers_scale: bool
    """Whether scores are the plain product, whose scale then joins the exponential's own."""
    descriptors: bool
    """Whether the loop reads its tiles through tensor descriptors."""
    d_q_vector: int
    d_k_vector: int
    d_v_vector: int
    d_out_vector: int
