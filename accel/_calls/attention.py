"""One attention call: its arguments, and their tensor-free summary."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict, get_type_hints

import torch
from torch import Tensor

from accel._quant.cache import Cache, parts_of
from accel._quant.formats import Encoding

Window = tuple[int | None, int | None]
Result = tuple[Tensor, Tensor | None]
"""The output, and the LSE if it was asked for."""


class AttentionCall(NamedTuple):
    """The arguments of `accel.attention`, tensors first. Every front translates to this record.

    The custom ops' schema and the kernels' argument lists are derived from these fields.
    """

    q: Tensor
    k: Cache
    v: Cache
    kv_lens: Tensor | None = None
    kv_starts: Tensor | None = None
    block_table: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    bias: Tensor | None = None
    draft_mask: Tensor | None = None
    draft_depths: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    prefixes: Tensor | None = None
    scale: float | None = None
    causal: bool = False
    window: Window | None = None
    align: str = "bottom_right"
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    return_lse: bool = False
    num_splits: int | None = None
    batch_invariant: bool = False
    backend: str | None = None
    out_dtype: torch.dtype | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return tensors_of(self)

    @property
    def options(self) -> dict[str, Any]:
        return options_of(self)


TENSOR_COUNT = AttentionCall._fields.index("scale")
TENSOR_NAMES = AttentionCall._fields[:TENSOR_COUNT]
SCALAR_TYPES = dict(list(get_type_hints(AttentionCall).items())[TENSOR_COUNT:])
OPTION_TENSORS = TENSOR_NAMES[3:]
INPUTS = (*TENSOR_NAMES, "k_scales", "v_scales")
"""The names of the tensors that `tensors_of` returns, in order."""
RANKS = {
    "block_table": 2, "bias": 4, "draft_mask": 3, "draft_depths": 2, "alibi_slopes": 2,
    "prefixes": 2,
}  # fmt: skip
"""The rank at which a kernel sees each optional tensor. Unlisted tensors have rank 1."""
_DEFAULTS = tuple(AttentionCall._field_defaults.items())
SCORE_TERMS = ("softcap", "alibi_slopes", "bias")
TENSOR_MASKS = ("bias", "draft_mask")
"""The options that can hide any key. The others hide keys by position alone."""
RAGGED_FEATURES = ("kv_lens", "kv_starts", "cu_seqlens_q", "cu_seqlens_k")
QUANTIZED = "quantised caches"
COARSE_LSE = 256.0
"""From this size on, an fp32 LSE is rounded by over 1e-5, as is each weight rebuilt from it."""


# Traced code calls these functions directly: torch 2.8 cannot trace a named tuple's property.
def tensors_of(call: AttentionCall) -> tuple[Tensor | None, ...]:
    """The tensor fields, with codes in place of a quantised cache; then K's and V's scales."""
    (k, k_scales, _), (v, v_scales, _) = parts_of(call.k), parts_of(call.v)
    others: Any = tuple(call)[3:TENSOR_COUNT]
    return call.q, k, v, *others, k_scales, v_scales


def with_qkv(call: AttentionCall, q: Tensor, k: Cache, v: Cache) -> AttentionCall:
    """`call._replace(q=q, k=k, v=v)`, but quicker, and torch 2.8 can compile it."""
    others: tuple[Any, ...] = tuple(call)[3:]
    return AttentionCall(q, k, v, *others)


def options_of(call: AttentionCall) -> dict[str, Any]:
    """The keywords that differ from their defaults."""
    given = {}
    for (name, default), value in zip(_DEFAULTS, tuple(call)[3:], strict=True):
        if value is not None and (default is None or value != default):
            given[name] = value
    return given


class Options(TypedDict, total=False):
    """`AttentionCall`'s keywords and `out`, for type checkers. `return_lse` selects an overload."""

    kv_lens: Tensor | None
    kv_starts: Tensor | None
    block_table: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    bias: Tensor | None
    draft_mask: Tensor | None
    draft_depths: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    prefixes: Tensor | None
    scale: float | None
    causal: bool
    window: Window | None
    align: Literal["bottom_right", "top_left"]
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    softcap: float | None
    dropout_p: float
    num_splits: int | None
    batch_invariant: bool
    backend: str | None
    out_dtype: torch.dtype | None
    out: Tensor | None


@dataclass(frozen=True)
class AttentionSpec:
    """The tensor-free summary of a valid `AttentionCall`, for dispatch and tuning."""

    dtype: torch.dtype
    out_dtype: torch.dtype
    batch: int
    queries: int
    """Queries per sequence, or the total if they are packed."""
    slots: int
    """Key slots per sequence, or the total if they are packed."""
    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    max_queries: int
    max_keys: int
    """`max_queries` and `max_keys` bound one sequence: the caller's bound, or the tensor's size."""
    pages: int
    page_size: int
    """`pages` and `page_size` are 0 unless the cache is paged."""
    scale: float
    left: int | None
    right: int | None
    """`left` and `right` are the window's sides. Causal attention has `right == 0`."""
    k_encoding: Encoding | None
    v_encoding: Encoding | None
    """An encoding is None unless its cache is quantised."""
    features: tuple[str, ...]
    """The options in use and the derivatives needed. A backend must declare all of them."""

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    def uses(self, *features: str) -> bool:
        """Whether the call has any of `features`."""
        return any(name in self.features for name in features)

    @property
    def packed_q(self) -> bool:
        return "cu_seqlens_q" in self.features

    @property
    def packed_k(self) -> bool:
        return "cu_seqlens_k" in self.features

    @property
    def out_shape(self) -> tuple[int, ...]:
        rows = (self.queries,) if self.packed_q else (self.batch, self.queries)
        return (*rows, self.q_heads, self.value_dim)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        rows = (self.q_heads, self.queries)
        return rows if self.packed_q else (self.batch, *rows)
