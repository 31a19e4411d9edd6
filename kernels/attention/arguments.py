"""The arguments of the attention kernels, in groups that their helpers pass around whole.

On the host a field holds a value or its declared type; in a kernel, a Triton value. An option that
the call does not have is None, which the kernel tests at compile time.
"""

from collections import namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from accel._calls.attention import INPUTS, SCALAR_TYPES, AttentionSpec
from ..quant.storage import Storage
from ..runtime.sizes import MAX_LENGTH, next_power_of_2

OPEN_WINDOW = 2 * MAX_LENGTH

named_tuple: Any = namedtuple  # The type checker cannot follow computed fields.

Strides: Any = named_tuple("Strides", INPUTS)
"""A tuple of strides for each input.

q, k, v and the scales have four: sequence or page, token, head and word. The first three are in
vectors (see `Layout`), which lets the compiler prove that rows are aligned.
"""


# Each d_* tensor is a gradient in a backward kernel, and a tangent in a JVP kernel.
DERIVATIVES = ("d_q", "d_k", "d_v", "d_out", "d_bias")
DerivativeStrides: Any = named_tuple("DerivativeStrides", (*INPUTS, *DERIVATIVES))


class Sizes(NamedTuple):
    batch: Any
    queries: Any
    slots: Any
    pages: Any
    kv_heads: Any
    max_queries: Any
    max_keys: Any
    """A bias is `max_queries` by `max_keys`. Both are at least 1."""


class Part(NamedTuple):
    """The part of a call that one launch serves. The defaults are the whole call."""

    decode_queries: Any = None
    keys_per_query: Any = None
    """A sequence is *prefill* if q_len > decode_queries and k_len // keys_per_query <= q_len."""
    serves_prefill: Any = None
    """1 for the launch that serves only prefill sequences, and 0 for that of the others."""
    prefix_queries: Any = None
    """Set for the launch that reads shared prefixes. It serves each group as one sequence, which
    has so many queries from each member."""
    suffix_queries: Any = None
    """The same number, set for the launch that skips those prefixes and merges their results."""


WHOLE_CALL = Part()

Extras = Mapping[str, Tensor | None]
"""A launch's tensors other than the call's inputs, by name: results, derivatives and the seed."""

FLOAT_TERMS = tuple(name for name, kind in SCALAR_TYPES.items() if kind == float | None)
Terms: Any = named_tuple("Terms", (*FLOAT_TERMS, "left", "right", "bottom_right", *Part._fields))
"""The scalars that modify or mask a score. `left` and `right` are the sides of the window."""


class Args(NamedTuple):
    ptr: Any
    stride: Any
    size: Any
    term: Any
    grid: Any


@dataclass(frozen=True)
class Tiles:
    """A kernel's compile-time constants, passed as `C`. None depends on a length or batch size."""

    group: int
    k: Storage
    v: Storage
    v_in_k: bool
    """Whether V is K's first `k.block` elements (multi-head latent attention), so needs no load."""
    block_k: int
    """Head elements per QK dot product, or 0 for the whole head."""
    rows: int
    """Rows per tile. A row is a (query, head) pair."""
    copies: int
    """Copies of each row, one per quantisation group of a head: see `scales`."""
    block_m: int
    """`rows * copies`, padded to the smallest size that matrix instructions take."""
    transposed: bool
    """Whether products are formed as K @ Q.T and V.T @ P.T, whose narrow side holds the rows."""
    block_n: int
    page_size: int
    page_run: int
    """Consecutive keys of a tile that are sure to share a page, and so one page-table load."""
    q_vector: int


def row_copies(spec: AttentionSpec) -> int:
    """Copies of each query row: the quantisation groups per head, rounded up to a power of two."""
    return next_power_of_2(max(e.groups if e else 1 for e in (spec.k_encoding, spec.v_encoding)))
