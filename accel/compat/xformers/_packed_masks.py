"""The biases for queries and keys that are both packed end to end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ._bias import Keywords, Sequences
from ._dense_masks import Causal, TopLeftCausal, Window
from ._errors import FailedCheck
from ._lengths import Device, SeqLenInfo, counts

if TYPE_CHECKING:
    from typing_extensions import Self


def _lengths_of(tensors: Sequence[Tensor]) -> list[int]:
    return [x.shape[1] for x in tensors for _ in range(x.shape[0])]


def _packed(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in tensors])[None]


@dataclass(eq=False)
class BlockDiagonalMask(Sequences):
    """Queries and keys are packed end to end, and a sequence sees all its own keys."""

    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int] | None = None,
        *,
        device: Device = None,
    ) -> Self:
        q_lengths = counts("q_seqlen", q_seqlen)
        lengths = q_lengths if kv_seqlen is None else counts("kv_seqlen", kv_seqlen, len(q_lengths))
        queries = SeqLenInfo.from_seqlens(q_lengths, device=device)
        keys = queries if lengths == q_lengths else SeqLenInfo.from_seqlens(lengths, device=device)
        return cls(queries, keys)

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """Packs tensors of `[batch, length, ...]`. `split` unpacks them."""
        bias = cls.from_seqlens(_lengths_of(tensors), device=tensors[0].device)
        bias._batch_sizes = [x.shape[0] for x in tensors]
        return bias, _packed(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        batch_sizes = [x.shape[0] for x in tensors_q]
        if [x.shape[0] for x in tensors_k] != batch_sizes:
            raise FailedCheck(f"tensors_k: expected the batch sizes of tensors_q, {batch_sizes}")
        key_shapes = [x.shape[:2] for x in tensors_k]
        if tensors_v is not None and [x.shape[:2] for x in tensors_v] != key_shapes:
            raise FailedCheck("tensors_v: expected the batch sizes and lengths of tensors_k")
        lengths = _lengths_of(tensors_q), _lengths_of(tensors_k)
        bias = cls.from_seqlens(*lengths, device=tensors_q[0].device)
        bias._batch_sizes = batch_sizes
        values = None if tensors_v is None else _packed(tensors_v)
        return bias, _packed(tensors_q), _packed(tensors_k), values

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise FailedCheck("split: queries and keys differ; use split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> BlockDiagonalCausalMask:
        return BlockDiagonalCausalMask(*self._layout())

    def make_causal_from_bottomright(self) -> BlockDiagonalCausalFromBottomRightMask:
        return BlockDiagonalCausalFromBottomRightMask(*self._layout())

    def make_local_attention(self, window_size: int) -> BlockDiagonalCausalLocalAttentionMask:
        return BlockDiagonalCausalLocalAttentionMask(*self._layout(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> BlockDiagonalCausalLocalAttentionFromBottomRightMask:
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._layout(), window_size)

    def _layout(self) -> tuple[SeqLenInfo, SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes

    def _most_spare_queries(self) -> int:
        """The largest `q_seqlen - kv_seqlen` of any sequence, or 0 if none is positive."""
        starts = zip(self.q_seqinfo.seqstart_py, self.k_seqinfo.seqstart_py, strict=True)
        leads = [query - key for query, key in starts]
        return max([0] + [leads[n] - leads[n - 1] for n in range(1, len(leads))])


class BlockDiagonalCausalMask(TopLeftCausal, BlockDiagonalMask):
    """Packed sequences, with a causal mask aligned top left."""


@dataclass(eq=False)
class BlockDiagonalCausalFromBottomRightMask(Causal, BlockDiagonalMask):
    """Packed sequences, with a causal mask aligned bottom right."""

    def __post_init__(self) -> None:
        if spare := self._most_spare_queries():
            raise ValueError(f"kv_seqlen: expected at least q_seqlen, got {spare} fewer keys")


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionMask(Window, BlockDiagonalCausalMask):
    """Packed sequences, with a causal sliding window aligned top left."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        Window.__post_init__(self)
        if (spare := self._most_spare_queries()) >= self._window_size:
            raise RuntimeError(
                f"window_size: expected over {spare}, so that every query sees a key, "
                f"got {self._window_size}"
            )

    def _mask(self) -> Keywords:
        return {"window": (self._window_size - 1, 0), "align": "top_left"}


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(
    Window, BlockDiagonalCausalFromBottomRightMask
):
    """Packed sequences, with a causal sliding window aligned bottom right."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        Window.__post_init__(self)
        BlockDiagonalCausalFromBottomRightMask.__post_init__(self)
