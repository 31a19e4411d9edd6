"""The arguments of the attention kernels, in groups that their helpers pass around whole.

On the host a field holds a value or its declared type; in a kernel, a Triton value. An option that
the call does not have is None, which the kernel tests at compile time.
"""

from collections import namedtuple
from dataclasses import dataclass
from typing import Any, NamedTuple

from accel._calls.attention import INPUTS, SCALAR_TYPES, AttentionSpec
from ..quant.storage import Storage
from ..runtime.sizes import MAX_LENGTH, next_power_of_2

OPEN_WINDOW = 2 * MAX_LENGTH


named_tuple: Any = namedtuple  # The type checker cannot follow computed fields.

Strides: Any = named_tuple("Strides", INPUTS)
"""A tuple of strides for each input.

q, k, v and the scales have four: sequence or page, token, head and word. The first three count
vectors, which lets the compiler prove that rows are aligned.
"""


class Sizes(NamedTuple):
    batch: Any
    queries: Any
    slots: Any
    pages: Any
    kv_heads: Any
    max_queries: Any
    max_keys: Any
    """With `max_queries`, the size of a bias. Both are at least 1."""


FLOAT_TERMS = tuple(name for name, kind in SCALAR_TYPES.items() if kind == float | None)
Terms: Any = named_tuple("Terms", (*FLOAT_TERMS, "left", "right", "bottom_right"))
"""The scalars that shape a score."""


class Args(NamedTuple):
    ptr: Any
    stride: Any
    size: Any
    term: Any
    grid: Any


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


def row_copies(spec: AttentionSpec) -> int:
    """One for each group of a head that has its own scale."""
    return next_power_of_2(max(e.groups if e else 1 for e in (spec.k_encoding, spec.v_encoding)))
