"""The arguments of the attention kernels, in groups that their helpers pass around whole.

On the host a field holds a value or its declared type; in a kernel, a Triton value. A tensor that
the call does not have is None, which the kernel tests at compile time.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

# Positions are int32. Below this length, a position plus both sides of a window cannot overflow.
MAX_LENGTH = 1 << 28
OPEN_WINDOW = 2 * MAX_LENGTH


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
    alibi_slopes: Any
    sinks: Any
    out: Any
    lse: Any
    partials: Any
    arrivals: Any


class Strides(NamedTuple):
    """A tuple for each input.

    q, k and v have four: sequence or page, token, head and element. The first three count vectors,
    which tells the compiler that rows are aligned.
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
    alibi_slopes: Any
    sinks: Any


class Sizes(NamedTuple):
    batch: Any
    queries: Any
    slots: Any
    pages: Any
    kv_heads: Any
    bias_rows: Any
    bias_columns: Any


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
    """A forced number of splits for each sequence, or None."""


class Call(NamedTuple):
    ptr: Any
    stride: Any
    size: Any
    term: Any
    grid: Any


@dataclass(frozen=True)
class Variant:
    """The compile-time constants. No length or batch size is among them."""

    group: int
    head_dim: int
    value_dim: int
    block_d: int
    block_dv: int
    block_k: int
    """The elements of a head in one product of queries and keys."""
    rows: int
    """The (query, head) pairs in a tile."""
    block_m: int
    """`rows`, padded to the smallest size that matrix instructions take."""
    block_n: int
    page_size: int
    q_vector: int
    k_vector: int
    v_vector: int
    """The elements in one aligned load, or 1."""
    softcap: bool
    ragged: bool
    """Whether sequences can differ in length."""
    one_tile: bool
    """Whether one tile holds all the rows of a sequence."""
    wide: bool
    """Whether strides and units of work need 64 bits. Offsets always have them."""
    min_share: int
    """The fewest units of work that are worth a lane."""
    partial_size: int
    merge_width: int
    """The partial results in one load."""
    fan_in: int
    """The partial results in a group of the merge tree. At least 4, to fit its slots."""
    overlap_launch: bool
    prefetch: bool
