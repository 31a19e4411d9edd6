"""Attention calls described by plain numbers, and variations that add options to them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from accel._calls.attention import AttentionCall
from accel._calls.prefixes import find_prefixes
from accel._quant.cache import Cache, rearranged
from .caches import CACHES, fill_randomly

Call = TypeVar("Call")


@dataclass(frozen=True)
class Workload:
    lens: tuple[int, ...]
    q_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    queries: int = 1
    page_size: int = 0
    """0 for a dense cache, padded to the longest sequence."""
    cache: str | None = None
    """A key of `CACHES`, or None for a plain cache."""
    value_dim: int = 0
    """If not 0, V is K's first `value_dim` elements, as in multi-head latent attention."""

    @property
    def cache_bytes(self) -> int:
        """The bytes of the keys and values in use, which any kernel has to read."""
        token = self._cache((1, 1), "meta")
        if not isinstance(token, Tensor) and token.scales is not None and token.scales.dim() == 1:
            token = token.data  # Per-head scales are not read per token.
        return sum(self.lens) * token.nbytes * (1 if self.value_dim else 2)

    def _cache(self, outer: tuple[int, int], device: torch.device | str) -> Cache:
        shape = (*outer, self.kv_heads, self.head_dim)
        if self.cache is None:
            return torch.empty(shape, dtype=self.dtype, device=device).normal_()
        return fill_randomly(CACHES[self.cache](shape, device))

    def call(self, device: torch.device | str) -> AttentionCall:
        """A call on random tensors, with pages in random order. On "meta" it takes no memory."""
        batch = len(self.lens)
        outer, table = (batch, max(self.lens)), None
        if self.page_size:
            counts = [-(-length // self.page_size) for length in self.lens]
            outer = (sum(counts), self.page_size)
            pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
            table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).to(device)

        q_shape, k = (batch, self.queries, self.q_heads, self.head_dim), self._cache(outer, device)
        return AttentionCall(
            torch.empty(q_shape, dtype=self.dtype, device=device).normal_(),
            k,
            k[..., : self.value_dim] if self.value_dim else self._cache(outer, device),
            kv_lens=torch.tensor(self.lens, dtype=torch.int32, device=device),
            block_table=table,
            causal=self.queries > 1,
        )

    def __str__(self) -> str:
        low, high = min(self.lens), max(self.lens)
        words = [
            f"{len(self.lens)} x {high if low == high else f'{low}..{high}'} keys",
            f"{self.q_heads}/{self.kv_heads} heads of {self.head_dim}",
            str(self.dtype).removeprefix("torch."),
        ]
        words += [f"{self.cache} cache"] * (self.cache is not None)
        words += [f"V its first {self.value_dim}"] * (self.value_dim > 0)
        words += [f"{self.queries} queries"] * (self.queries > 1)
        words += [f"pages of {self.page_size}"] * (self.page_size > 0)
        return ", ".join(words)


META = torch.device("meta")
JOB_LENS = (64, 64)  # Any lengths will do: they do not affect the compiled kernel.
LONG_KEYS = 1 << 15  # Enough keys for one program that a sum which drifts fails its tolerance.
COMMON_MODELS = [
    Workload(JOB_LENS, q_heads, dtype=dtype, page_size=16)
    for q_heads in (32, 64)
    for dtype in (torch.bfloat16, torch.float16)
]

Variation = Callable[[AttentionCall], AttentionCall]
"""Changes the options of a workload's call."""


def variation_name(variation: Callable[..., object]) -> str:
    return variation.__name__.strip("_").replace("_", " ")


def as_given(call: Call) -> Call:
    return call


def without_lengths(call: AttentionCall) -> AttentionCall:
    return call._replace(kv_lens=None)


def with_lse(call: AttentionCall) -> AttentionCall:
    return call._replace(return_lse=True)


def in_one_split(call: AttentionCall) -> AttentionCall:
    return call._replace(num_splits=1)


def batch_invariant(call: AttentionCall) -> AttentionCall:
    return call._replace(batch_invariant=True)


def with_every_term(call: AttentionCall) -> AttentionCall:
    q, table = call.q, call.block_table
    slots = call.k.shape[1] * (1 if table is None else table.shape[1])
    lens = call.kv_lens if call.kv_lens is not None else q.new_full((len(q),), slots).int()
    starts = torch.ones_like(lens).minimum(lens)
    return call._replace(
        kv_starts=starts,
        kv_lens=lens - starts,
        window=(slots // 2, 1),
        bias=q.new_empty(slots).normal_(),
        draft_mask=torch.rand(len(q), q.shape[1], q.shape[1], device=q.device) < 0.7,
        alibi_slopes=torch.rand(q.shape[-2], device=q.device) / 64,
        sinks=torch.randn(q.shape[-2], device=q.device),
        softcap=30.0,
        return_lse=True,
    )


def as_a_tree(call: AttentionCall) -> AttentionCall:
    """Two draft tokens at each depth, under the terms that depend on depth."""
    depths = torch.arange(call.q.shape[1], device=call.q.device) // 2
    masked = with_every_term(call)._replace(bias=None, softcap=None, sinks=None)
    return masked._replace(draft_depths=depths.expand(len(call.q), -1))


def packed(call: AttentionCall) -> AttentionCall:
    """The workload must not be paged."""
    sequences = torch.arange(len(call.q) + 1, device=call.q.device)
    return call._replace(
        q=call.q.flatten(0, 1),
        k=rearranged(call.k, lambda x: x.flatten(0, 1)),
        v=rearranged(call.v, lambda x: x.flatten(0, 1)),
        cu_seqlens_q=sequences * call.q.shape[1],
        cu_seqlens_k=sequences * call.k.shape[1],
    )


def packed_and_masked(call: AttentionCall) -> AttentionCall:
    keys = call.k.shape[1]
    mask = torch.rand(keys, device=call.q.device) < 0.8
    return packed(call)._replace(max_seqlen_k=keys, bias=mask, num_splits=3)


def as_mixed_step(call: AttentionCall) -> AttentionCall:
    """Packs the queries. Each sequence but the last gets one, and the last gets the rest."""
    q, offsets = call.q.flatten(0, 1), torch.arange(len(call.q) + 1, device=call.q.device).int()
    return call._replace(q=q, cu_seqlens_q=offsets.where(offsets < len(call.q), len(q)))


def with_shared_prefix(call: AttentionCall) -> AttentionCall:
    """Gives all sequences the first one's leading four pages. The workload must be paged."""
    assert call.block_table is not None
    assert call.kv_lens is not None
    table = call.block_table.clone()
    table[1:, :4] = table[0, :4]
    prefixes = find_prefixes(table, call.kv_lens, call.k.shape[1])
    return call._replace(block_table=table, prefixes=prefixes)
