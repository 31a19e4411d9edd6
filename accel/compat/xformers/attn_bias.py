"""xformers' masks. Query i of a sequence sits at key i ("top left"), or so that the last query
meets the last key ("bottom right"). A window of w keeps a query's own key and the w - 1 before it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from accel.compat.xformers._bias import (
    AttentionBias,
    Axes,
    GappyKeys,
    Keywords,
    PaddedKeys,
    PagedKeys,
    Sequences,
    check_pages,
)
from accel.compat.xformers._errors import FailedCheck
from accel.compat.xformers._lengths import Device, counts, on_device
from accel.compat.xformers._lengths import GappySeqInfo as _GappySeqInfo
from accel.compat.xformers._lengths import PaddedSeqLenInfo as _PaddedSeqLenInfo
from accel.compat.xformers._lengths import SeqLenInfo as _SeqLenInfo

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = [
    "VARLEN_BIASES",
    "AttentionBias",
    "BlockDiagonalCausalFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionMask",
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask",
    "BlockDiagonalCausalMask",
    "BlockDiagonalCausalWithOffsetGappyKeysMask",
    "BlockDiagonalCausalWithOffsetPaddedKeysMask",
    "BlockDiagonalGappyKeysMask",
    "BlockDiagonalLocalAttentionPaddedKeysMask",
    "BlockDiagonalMask",
    "BlockDiagonalPaddedKeysMask",
    "LocalAttentionFromBottomRightMask",
    "LowerTriangularFromBottomRightLocalAttentionMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "LowerTriangularMaskWithTensorBias",
    "PagedBlockDiagonalCausalWithOffsetGappyKeysMask",
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask",
    "PagedBlockDiagonalGappyKeysMask",
    "PagedBlockDiagonalPaddedKeysMask",
]

_Paged = TypeVar("_Paged", bound=PagedKeys)


# Masks within a sequence. A bias is one of these, a layout of sequences, or one of each.


class _TopLeftCausal(AttentionBias):
    def _mask(self) -> Keywords:
        return {"causal": True, "align": "top_left"}


class _Causal(AttentionBias):
    def _mask(self) -> Keywords:
        return {"causal": True}


class _Window(AttentionBias):
    _window_size: int

    def __post_init__(self) -> None:
        if self._window_size < 1:
            raise ValueError(f"window_size: expected at least 1, got {self._window_size}")

    def _mask(self) -> Keywords:
        return {"window": (self._window_size - 1, 0)}


class _Local(AttentionBias):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        for name, side in (("window_left", self.window_left), ("window_right", self.window_right)):
            if side < 0:
                raise ValueError(f"{name}: expected at least 0, got {side}")

    def _mask(self) -> Keywords:
        return {"window": (self.window_left, self.window_right)}


# One sequence for each row of the batch.


class LowerTriangularMask(_TopLeftCausal):
    """Causal, from the top left."""

    def __init__(self, device: Device = None) -> None:
        """It holds no tensor, and so serves `device` and every other."""

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """Causal from the top left, and an additive bias."""

    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def _mask(self) -> Keywords:
        return {"causal": True, "align": "top_left", "bias": self._bias}

    def to(self, device: Device) -> Self:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(_Causal):
    """Causal, from the bottom right."""

    def make_local_attention(
        self, window_size: int
    ) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(_Window, LowerTriangularFromBottomRightMask):
    """A window, from the bottom right."""

    _window_size: int


@dataclass
class LocalAttentionFromBottomRightMask(_Local):
    """So many keys on each side of a query's own, from the bottom right."""

    window_left: int
    window_right: int


# Packed sequences.


def _queries(q_seqlen: Sequence[int], kv_seqlen: Sequence[int], device: Device) -> _SeqLenInfo:
    sequences = len(counts("kv_seqlen", kv_seqlen))
    return _SeqLenInfo.from_seqlens(counts("q_seqlen", q_seqlen, sequences), device=device)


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
        queries = _SeqLenInfo.from_seqlens(q_lengths, device=device)
        if lengths == q_lengths:
            return cls(queries, queries)
        return cls(queries, _SeqLenInfo.from_seqlens(lengths, device=device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """Packs tensors of `[batch, length, ...]`. `split` undoes it."""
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

    def _layout(self) -> tuple[_SeqLenInfo, _SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes

    def _most_spare_queries(self) -> int:
        """By how much a sequence's queries outnumber its keys, at worst."""
        starts = zip(self.q_seqinfo.seqstart_py, self.k_seqinfo.seqstart_py, strict=True)
        leads = [query - key for query, key in starts]
        return max([0] + [leads[n] - leads[n - 1] for n in range(1, len(leads))])


@dataclass(eq=False)
class BlockDiagonalCausalMask(_TopLeftCausal, BlockDiagonalMask):
    """Packed, and causal from the top left."""


@dataclass(eq=False)
class BlockDiagonalCausalFromBottomRightMask(_Causal, BlockDiagonalMask):
    """Packed, and causal from the bottom right."""

    def __post_init__(self) -> None:
        if spare := self._most_spare_queries():
            raise ValueError(f"kv_seqlen: expected at least q_seqlen, got {spare} fewer keys")


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionMask(_Window, BlockDiagonalCausalMask):
    """Packed, with a window from the top left."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        _Window.__post_init__(self)
        if (spare := self._most_spare_queries()) >= self._window_size:
            raise RuntimeError(
                f"window_size: expected over {spare}, so that every query sees a key, "
                f"got {self._window_size}"
            )

    def _mask(self) -> Keywords:
        return {"window": (self._window_size - 1, 0), "align": "top_left"}


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(
    _Window, BlockDiagonalCausalFromBottomRightMask
):
    """Packed, with a window from the bottom right."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        _Window.__post_init__(self)
        BlockDiagonalCausalFromBottomRightMask.__post_init__(self)


# Packed queries over a cache. Every mask from here on is from the bottom right.


def _padded(
    q_seqlen: Sequence[int], padding: int, kv_seqlen: Sequence[int], device: Device
) -> tuple[_SeqLenInfo, _PaddedSeqLenInfo]:
    queries = _queries(q_seqlen, kv_seqlen, device)
    return queries, _PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, padding, device=device)


def _refuse_diagonal(causal_diagonal: object) -> None:
    if causal_diagonal is not None:
        raise ValueError("causal_diagonal: expected None; the lengths set the diagonal")


def _row_size(table: Tensor, page_size: int, ends: Sequence[int]) -> int:
    """How many slots each sequence's pages have. They must reach its end."""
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
        _refuse_diagonal(causal_diagonal)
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
        return BlockDiagonalLocalAttentionPaddedKeysMask(
            self.q_seqinfo, self.k_seqinfo, window_left, window_right
        )


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetPaddedKeysMask(_Causal, BlockDiagonalPaddedKeysMask):
    """Padded keys, and causal."""

    causal_diagonal: Any = None

    def __post_init__(self) -> None:
        _refuse_diagonal(self.causal_diagonal)


@dataclass(eq=False)
class BlockDiagonalLocalAttentionPaddedKeysMask(_Local, BlockDiagonalPaddedKeysMask):
    """Padded keys, of which a query sees so many on each side of its own."""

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
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(_Window, BlockDiagonalPaddedKeysMask):
    """Padded keys, with a window."""

    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, None), window_size)


@dataclass(eq=False)
class BlockDiagonalGappyKeysMask(GappyKeys):
    """Sequence b sees `kv_seqlen[b]` keys from slot `kv_seqstarts[b]`. They may overlap."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        *,
        device: Device = None,
    ) -> Self:
        """`kv_seqstarts` ends with one more entry, the number of slots."""
        queries = _queries(q_seqlen, kv_seqlen, device)
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, False, device=device)
        return cls(queries, keys)

    def make_paged(
        self, block_tables: Tensor, page_size: int, notional_padding: int, paged_type: type[_Paged]
    ) -> _Paged:
        """Sequence b's first page stands for the slots from `b * notional_padding`."""
        _check_paged_type(paged_type, PagedBlockDiagonalGappyKeysMask)
        old = self.k_seqinfo
        check_pages(block_tables, page_size, len(old.seqlen_py))
        if notional_padding % page_size:
            raise ValueError(
                f"notional_padding: expected a multiple of {page_size}, got {notional_padding}"
            )
        starts = [start - b * notional_padding for b, start in enumerate(old.seqstart_py)]
        keys = _GappySeqInfo.from_seqlens_gappy(starts, old.seqlen_py, True, device="cpu")
        _row_size(block_tables, page_size, keys.seqlen_py)
        # From the tensors, which may have been updated since the lists were made.
        rows = torch.arange(len(starts), dtype=torch.int32, device=block_tables.device)
        keys.seqstart = old.seqstart.to(rows.device) - rows * notional_padding
        keys.seqlen = old.seqlen.to(rows.device) + keys.seqstart[:-1]
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetGappyKeysMask(_Causal, BlockDiagonalGappyKeysMask):
    """Gappy keys, and causal."""


@dataclass(eq=False)
class PagedBlockDiagonalPaddedKeysMask(PagedKeys):
    """Sequence b sees the first `kv_seqlen[b]` slots of the pages in `block_tables[b]`."""

    k_seqinfo: _PaddedSeqLenInfo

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


@dataclass(eq=False)
class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(_Causal, PagedBlockDiagonalPaddedKeysMask):
    """Paged keys, and causal."""


@dataclass(eq=False)
class PagedBlockDiagonalGappyKeysMask(PagedKeys):
    """Sequence b sees `kv_seqlen[b]` slots of its pages, from their slot `kv_seqstarts[b]`."""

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
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, True, device=device)
        _row_size(block_tables, page_size, keys.seqlen_py)
        return cls(queries, keys, block_tables, page_size)

    def _spans(self) -> list[tuple[int, int]]:
        return list(zip(self.k_seqinfo.seqstart_py, self.k_seqinfo.seqlen_py, strict=False))

    def _lower_keys(self, keys: int, device: torch.device, options: Keywords) -> Axes:
        pages = super()._lower_keys(keys, device, options)
        starts = options["kv_starts"] = on_device(self.k_seqinfo.seqstart, device)[:-1]
        options["kv_lens"] = options["kv_lens"] - starts  # `seqlen` holds ends.
        return pages


@dataclass(eq=False)
class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(_Causal, PagedBlockDiagonalGappyKeysMask):
    """Paged and gappy keys, and causal."""


VARLEN_BIASES = (
    BlockDiagonalMask,
    BlockDiagonalGappyKeysMask,
    BlockDiagonalPaddedKeysMask,
    PagedBlockDiagonalPaddedKeysMask,
    PagedBlockDiagonalGappyKeysMask,
)

# A subclass from elsewhere may mean another mask than the one that it inherits.
_KNOWN_BIASES: tuple[type, ...] = tuple(globals()[name] for name in __all__ if "Mask" in name)
