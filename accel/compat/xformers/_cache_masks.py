"""Biases for packed queries over a padded, gappy or paged cache. Masks align bottom right."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor

from ._bias import Axes, GappyKeys, Keywords, PaddedKeys, PagedKeys, check_pages
from ._dense_masks import Causal, Local, Window
from ._errors import FailedCheck
from ._lengths import Device, GappySeqInfo, PaddedSeqLenInfo, SeqLenInfo, counts, on_device

if TYPE_CHECKING:
    from typing_extensions import Self

_Paged = TypeVar("_Paged", bound=PagedKeys)


def _queries(q_seqlen: Sequence[int], kv_seqlen: Sequence[int], device: Device) -> SeqLenInfo:
    sequences = len(counts("kv_seqlen", kv_seqlen))
    return SeqLenInfo.from_seqlens(counts("q_seqlen", q_seqlen, sequences), device=device)


def _padded(
    q_seqlen: Sequence[int], padding: int, kv_seqlen: Sequence[int], device: Device
) -> tuple[SeqLenInfo, PaddedSeqLenInfo]:
    queries = _queries(q_seqlen, kv_seqlen, device)
    return queries, PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, padding, device=device)


def _row_size(table: Tensor, page_size: int, ends: Sequence[int]) -> int:
    """The number of slots that one row of `table` maps. No sequence may end past that."""
    check_pages(table, page_size, len(ends))
    slots = table.shape[1] * page_size
    if any(end > slots for end in ends):
        raise FailedCheck(f"block_tables: expected pages for {max(ends)} slots, got {slots}")
    return slots


def _check_paged_type(paged_type: object, family: type) -> None:
    if not (isinstance(paged_type, type) and issubclass(paged_type, family)):
        raise ValueError(f"paged_type: expected {family.__name__} or its causal form")


@dataclass(eq=False)
class BlockDiagonalPaddedKeysMask(PaddedKeys):
    """Sequence b sees `kv_seqlen[b]` keys from slot `b * kv_padding`."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Device = None,
    ) -> Self:
        """`causal_diagonal` is obsolete, as in xformers: the lengths set the diagonal."""
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device))

    def make_paged(self, block_tables: Tensor, page_size: int, paged_type: type[_Paged]) -> _Paged:
        """The result shares this bias's length tensors."""
        _check_paged_type(paged_type, PagedBlockDiagonalPaddedKeysMask)
        padding = _row_size(block_tables, page_size, self.k_seqinfo.seqlen_py)
        keys = dataclasses.replace(self.k_seqinfo, padding=padding)
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)

    def make_local_attention(
        self, window_left: int, window_right: int
    ) -> BlockDiagonalLocalAttentionPaddedKeysMask:
        layout = self.q_seqinfo, self.k_seqinfo
        return BlockDiagonalLocalAttentionPaddedKeysMask(*layout, window_left, window_right)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetPaddedKeysMask(Causal, BlockDiagonalPaddedKeysMask):
    """Padded keys, with a causal mask."""

    causal_diagonal: Any = None


@dataclass(eq=False)
class BlockDiagonalLocalAttentionPaddedKeysMask(Local, BlockDiagonalPaddedKeysMask):
    """Padded keys. A query sees `window_left` keys before its own and `window_right` after."""

    window_left: int
    window_right: int

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_left: int,
        window_right: int,
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, None), window_left, window_right)


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(Window, BlockDiagonalPaddedKeysMask):
    """Padded keys, with a causal sliding window."""

    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, None), window_size)


@dataclass(eq=False)
class BlockDiagonalGappyKeysMask(GappyKeys):
    """Sequence b sees `kv_seqlen[b]` keys from slot `kv_seqstarts[b]`. The ranges may overlap."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        *,
        device: Device = None,
    ) -> Self:
        """`kv_seqstarts` has B + 1 entries. The last is the total number of slots."""
        queries = _queries(q_seqlen, kv_seqlen, device)
        keys = GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, False, device=device)
        return cls(queries, keys)

    def make_paged(
        self, block_tables: Tensor, page_size: int, notional_padding: int, paged_type: type[_Paged]
    ) -> _Paged:
        """Sequence b's first page starts at slot `b * notional_padding` of the unpaged cache."""
        _check_paged_type(paged_type, PagedBlockDiagonalGappyKeysMask)
        old = self.k_seqinfo
        check_pages(block_tables, page_size, len(old.seqlen_py))
        if notional_padding % page_size:
            raise ValueError(
                f"notional_padding: expected a multiple of {page_size}, got {notional_padding}"
            )
        starts = [start - b * notional_padding for b, start in enumerate(old.seqstart_py)]
        keys = GappySeqInfo.from_seqlens_gappy(starts, old.seqlen_py, True, device="cpu")
        _row_size(block_tables, page_size, keys.seqlen_py)
        # Read the length tensors, not the lists: the tensors may have been updated in place.
        rows = torch.arange(len(starts), dtype=torch.int32, device=block_tables.device)
        keys.seqstart = old.seqstart.to(rows.device) - rows * notional_padding
        keys.seqlen = old.seqlen.to(rows.device) + keys.seqstart[:-1]
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)


class BlockDiagonalCausalWithOffsetGappyKeysMask(Causal, BlockDiagonalGappyKeysMask):
    """Gappy keys, with a causal mask."""


@dataclass(eq=False)
class PagedBlockDiagonalPaddedKeysMask(PagedKeys):
    """Sequence b sees the first `kv_seqlen[b]` slots of the pages in `block_tables[b]`."""

    k_seqinfo: PaddedSeqLenInfo

    _UNPAGED_TYPE: ClassVar[type[PaddedKeys]] = BlockDiagonalPaddedKeysMask

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device = None,
    ) -> Self:
        padding = _row_size(block_tables, page_size, counts("kv_seqlen", kv_seqlen))
        device = block_tables.device if device is None else device
        return cls(*_padded(q_seqlen, padding, kv_seqlen, device), block_tables, page_size)


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(Causal, PagedBlockDiagonalPaddedKeysMask):
    """Paged keys, with a causal mask."""

    _UNPAGED_TYPE = BlockDiagonalCausalWithOffsetPaddedKeysMask


@dataclass(eq=False)
class PagedBlockDiagonalGappyKeysMask(PagedKeys):
    """Sequence b sees `kv_seqlen[b]` slots of its pages, starting at slot `kv_seqstarts[b]`."""

    _UNPAGED_TYPE: ClassVar[type[GappyKeys]] = BlockDiagonalGappyKeysMask

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device = None,
    ) -> Self:
        device = block_tables.device if device is None else device
        queries = _queries(q_seqlen, kv_seqlen, device)
        keys = GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, True, device=device)
        _row_size(block_tables, page_size, keys.seqlen_py)
        return cls(queries, keys, block_tables, page_size)

    def _spans(self) -> list[tuple[int, int]]:
        return list(zip(self.k_seqinfo.seqstart_py, self.k_seqinfo.seqlen_py, strict=False))

    def _lower_keys(self, keys: int, device: torch.device, options: Keywords) -> Axes:
        pages = super()._lower_keys(keys, device, options)
        starts = options["kv_starts"] = on_device(self.k_seqinfo.seqstart, device)[:-1]
        options["kv_lens"] = options["kv_lens"] - starts  # Here `seqlen` holds end slots.
        return pages


class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(Causal, PagedBlockDiagonalGappyKeysMask):
    """Paged and gappy keys, with a causal mask."""

    _UNPAGED_TYPE = BlockDiagonalCausalWithOffsetGappyKeysMask
