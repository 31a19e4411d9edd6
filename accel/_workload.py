"""Decode calls described by plain numbers, for building, tuning, checking and timing."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from accel._problem import Problem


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

    @property
    def cache_bytes(self) -> int:
        """The live keys and values: what any kernel has to read."""
        return 2 * sum(self.lens) * self.kv_heads * self.head_dim * self.dtype.itemsize

    @property
    def page_counts(self) -> list[int]:
        return [-(-length // self.page_size) for length in self.lens]

    def problem(self, device: torch.device | str) -> Problem:
        """Random tensors, with pages in random order. On "meta" they take no memory."""
        batch = len(self.lens)
        outer, table = (batch, max(self.lens)), None
        if self.page_size:
            counts = self.page_counts
            outer = (sum(counts), self.page_size)
            pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
            table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).to(device)

        def random(*shape: int) -> Tensor:
            return torch.empty(*shape, self.head_dim, dtype=self.dtype, device=device).normal_()

        return Problem(
            random(batch, self.queries, self.q_heads),
            random(*outer, self.kv_heads),
            random(*outer, self.kv_heads),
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
        words += [f"{self.queries} queries"] * (self.queries > 1)
        words += [f"pages of {self.page_size}"] * (self.page_size > 0)
        return ", ".join(words)
