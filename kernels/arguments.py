"""The arguments of the attention kernels, in groups that their helpers pass around whole.

On the host a field holds a value or its declared type; in a kernel, a Triton value. A tensor that
the call does not have is None, which the kernel tests at compile time.
"""

from collections import namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

# Positions are int32. Below this length, a position plus both sides of a window cannot overflow.
MAX_LENGTH = 1 << 28
OPEN_WINDOW = 2 * MAX_LENGTH
MAX_BLOCK = 512  # The most elements of a head in one tile.


class Pointers(NamedTuple):
    q: Any
    k: Any
    v: Any
    kv_lens: Any
    kv_starts: Any
    block_table: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    bias: Any
    draft_mask: Any
    alibi_slopes: Any
    sinks: Any
    k_scales: Any
    v_scales: Any
    out: Any
    lse: Any
    partials: Any
    arrivals: Any


class Strides(NamedTuple):
    """A tuple for each input.

    q, k, v and the scales have four: sequence or page, token, head and word. The first three count
    vectors, which tells the compiler that rows are aligned.
    """

    q: Any
    k: Any
    v: Any
    kv_lens: Any
    kv_starts: Any
    block_table: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    bias: Any
    draft_mask: Any
    alibi_slopes: Any
    sinks: Any
    k_scales: Any
    v_scales: Any


class Sizes(NamedTuple):
    batch: Any
    queries: Any
    slots: Any
    pages: Any
    kv_heads: Any
    max_queries: Any
    max_keys: Any
    """With `max_queries`, the size of a bias. Both are at least 1."""


class Terms(NamedTuple):
    """The scalars that shape a score."""

    scale: Any
    softcap: Any
    left: Any
    right: Any
    bottom_right: Any


class Grid(NamedTuple):
    lanes: Any
    splits: Any
    """None, or the most splits of a sequence, if they must depend on its own length alone."""


# A derivative is a gradient in the backward pass, and a tangent in the forward one.
DERIVATIVES = ("d_q", "d_k", "d_v", "d_out", "d_bias")
_named_tuple: Any = namedtuple  # The type checker cannot follow computed fields.
FlashStrides: Any = _named_tuple("FlashStrides", (*Strides._fields, *DERIVATIVES))
FlashPointers: Any = _named_tuple(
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


class Call(NamedTuple):
    ptr: Any
    stride: Any
    size: Any
    term: Any
    grid: Any


@dataclass(frozen=True)
class Decoder:
    """From a word to one of its codes, as an fp16. The steps are in this order."""

    moves: tuple[tuple[int, int], ...] = ()
    """For each field of the code, how far left it moves, and its mask there."""
    flip: int = 0
    ptx: str | None = None
    """Does those two steps for two words at once."""
    nan: int = 0
    """What those steps make of the NaN code, if that is not a NaN."""
    zero: float = 0.0
    lift: float = 1.0
    """A factor that clears the subnormals, for matrix units that may flush them."""
    unit: float = 1.0
    """The value of a code that comes out as 1."""


@dataclass(frozen=True)
class Storage:
    """How the heads of K or of V are loaded. The defaults are a plain cache's."""

    dim: int
    block: int
    tail: int
    """A head is loaded as a block of elements and perhaps a tail. Both are powers of two."""
    vector: int
    """The words in one aligned load."""
    decoders: tuple[Decoder, ...] = (Decoder(),)
    """One for each plane."""
    planes: int = 1
    """The elements in a word."""
    is_plain: bool = True
    is_fp32: bool = False
    has_infinity: bool = False
    scales: str | None = None
    per_head: bool = False
    per_token: bool = False
    has_shift: bool = False
    groups: int = 1
    scales_per_word: int = 1


@dataclass(frozen=True)
class Tiles:
    """The compile-time constants. No length or batch size is among them."""

    group: int
    k: Storage
    v: Storage
    v_in_k: bool
    """Whether V is the block of K, as in multi-head latent attention, and so is not read again."""
    block_k: int
    """The elements of a head in one product of queries and keys, or 0 for all."""
    rows: int
    """The (query, head) pairs in a tile."""
    copies: int
    """Of each row: one for each group of a head that has its own scale."""
    block_m: int
    """`rows * copies`, padded to the smallest size that matrix instructions take."""
    block_n: int
    page_size: int
    page_run: int
    """So many keys of a tile are sure to share a page, which is looked up once for them."""
    q_vector: int
    softcap: bool


@dataclass(frozen=True)
class Variant(Tiles):
    """Split-K's."""

    ragged: bool
    """Whether sequences can differ in length."""
    one_tile: bool
    """Whether one tile holds all the rows of a sequence."""
    wide: bool
    """Whether strides and units of work need 64 bits. Offsets always have them."""
    min_share: int
    """The fewest units of work that are worth a lane."""
    min_split: int
    """With `Grid.splits`, the fewest tiles of keys that are worth a split."""
    shares_splits: bool
    """Whether `Grid.splits` are for all of a sequence's items together, which bounds scratch."""
    partial_size: int
    merge_width: int
    """The partial results in one load."""
    fan_in: int
    """The partial results in a group of the merge tree. At least 4, to fit its slots."""
    overlap_launch: bool
    prefetch: bool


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
