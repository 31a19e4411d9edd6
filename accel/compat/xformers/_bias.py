"""The biases' base classes. A bias is a mask within each sequence, a sequence layout, or both.

A bias states its mask as keywords of `accel.attention`, which calls and `materialize` both read.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ._errors import FailedCheck
from ._lengths import Device, GappySeqInfo, PaddedSeqLenInfo, Record, SeqLenInfo, moved, on_device

Keywords = dict[str, Any]
Axes = tuple[int, ...]


class AttentionBias:
    """The base of the masks that `attn_bias=` takes in place of a tensor."""

    def _mask(self) -> Keywords:
        """A new dict with whichever of `causal`, `window`, `align` and `bias` the mask needs."""
        raise NotImplementedError(f"{type(self).__name__} describes no mask")

    def to(self: Record, device: Device) -> Record:
        return moved(self, device) if dataclasses.is_dataclass(self) else self

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """The mask as an additive `[..., queries, keys]` tensor: 0 to keep, and -inf to hide."""
        mask = self._mask()
        whole = _block(mask, shape[-2], shape[-1], dtype, device).expand(*shape).contiguous()
        return whole + mask["bias"] if "bias" in mask else whole


def _block(mask: Keywords, queries: int, keys: int, dtype: torch.dtype, device: Device) -> Tensor:
    first = 0 if mask.get("align") == "top_left" else keys - queries
    positions = torch.arange(first, first + queries, device=device)
    ahead = torch.arange(keys, device=device) - positions[:, None]
    left, right = mask.get("window", (None, 0 if mask.get("causal") else None))
    block = torch.zeros(queries, keys, dtype=dtype, device=device)
    if left is not None:
        block.masked_fill_(ahead < -left, -torch.inf)
    if right is not None:
        block.masked_fill_(ahead > right, -torch.inf)
    return block


@dataclass(eq=False)
class Sequences(AttentionBias):
    """Several sequences in a batch of one, each of which sees only its own keys."""

    q_seqinfo: SeqLenInfo
    k_seqinfo: SeqLenInfo

    # Whether every sequence gets a view of the whole cache, and finds its keys by `kv_starts`.
    _SHARES_KEYS: ClassVar[bool] = False

    def _mask(self) -> Keywords:
        return {}

    def _check_queries(self, queries: int) -> None:
        _check_total("query", queries, self.q_seqinfo)

    def _check_keys(self, keys: int) -> None:
        _check_total("key", keys, self.k_seqinfo)

    def _lower_queries(self, queries: int, device: torch.device, options: Keywords) -> Axes:
        """Returns the sizes of q's axes before its heads, and adds the layout to `options`."""
        return _lower_packed(self.q_seqinfo, "q", queries, device, options)

    def _lower_keys(self, keys: int, device: torch.device, options: Keywords) -> Axes:
        return _lower_packed(self.k_seqinfo, "k", keys, device, options)

    def _columns(self, keys: int) -> tuple[int, Iterator[Tensor]]:
        """The width of the materialised mask, and the columns of each sequence's keys."""
        _check_size("shape[-1]", keys, self.k_seqinfo.seqstart_py[-1])
        return keys, (torch.arange(*span) for span in self.k_seqinfo.intervals())

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        _check_size("shape[-2]", shape[-2], self.q_seqinfo.seqstart_py[-1])
        width, columns = self._columns(shape[-1])
        whole = torch.full((shape[-2], width), -torch.inf, dtype=dtype, device=device)
        for (start, end), own in zip(self.q_seqinfo.intervals(), columns, strict=True):
            block = _block(self._mask(), end - start, len(own), dtype, device)
            whole[start:end, own.to(whole.device)] = block
        return whole.expand(*shape[:-1], width)


def _check_size(name: str, size: int, expected: int) -> None:
    if size != expected:
        raise FailedCheck(f"{name}: expected the {expected} tokens of attn_bias, got {size}")


def _check_total(name: str, tokens: int, info: SeqLenInfo) -> None:
    # Under torch.compile, reading `seqstart_py` would recompile for each number of sequences.
    if not torch.compiler.is_compiling():
        _check_size(name, tokens, info.seqstart_py[-1])


def _lower_packed(
    info: SeqLenInfo, side: str, tokens: int, device: torch.device, options: Keywords
) -> Axes:
    batch, longest = info.seqstart.shape[0] - 1, info.max_seqlen
    # Sequences of equal length become a dense batch, which is accel's fastest layout.
    if tokens == batch * longest and info.min_seqlen == longest:
        return batch, longest
    options["cu_seqlens_" + side] = on_device(info.seqstart, device)
    options["max_seqlen_" + side] = longest
    return (tokens,)


@dataclass(eq=False)
class PaddedKeys(Sequences):
    k_seqinfo: PaddedSeqLenInfo

    def _check_keys(self, keys: int) -> None:
        rows, padding = self.k_seqinfo.seqlen.shape[0], self.k_seqinfo.padding
        if keys < rows * padding or (padding and keys % padding):
            raise FailedCheck(f"key: expected {rows} or more rows of {padding} tokens, got {keys}")

    def _lower_keys(self, keys: int, device: torch.device, options: Keywords) -> Axes:
        lengths = options["kv_lens"] = on_device(self.k_seqinfo.seqlen, device)
        return lengths.shape[0], self.k_seqinfo.padding


@dataclass(eq=False)
class GappyKeys(Sequences):
    k_seqinfo: GappySeqInfo

    _SHARES_KEYS = True

    def _lower_keys(self, keys: int, device: torch.device, options: Keywords) -> Axes:
        lengths = options["kv_lens"] = on_device(self.k_seqinfo.seqlen, device)
        options["kv_starts"] = on_device(self.k_seqinfo.seqstart, device)[:-1]
        return lengths.shape[0], keys


@dataclass(eq=False)
class PagedKeys(Sequences):
    k_seqinfo: GappySeqInfo
    block_tables: Tensor
    page_size: int

    def __post_init__(self) -> None:
        check_pages(self.block_tables, self.page_size, len(self.k_seqinfo.seqlen_py))

    def _spans(self) -> list[tuple[int, int]]:
        """Each sequence's first slot and end, within its own pages."""
        return [(0, length) for length in self.k_seqinfo.seqlen_py]

    def _check_keys(self, keys: int) -> None:
        if keys % self.page_size:
            raise ValueError(f"key: expected whole pages of {self.page_size}, got {keys} tokens")

    def _lower_keys(self, keys: int, device: torch.device, options: Keywords) -> Axes:
        table = self.block_tables  # The caller owns the table: copy it, never move it in place.
        options["block_table"] = table if table.device == device else table.to(device)
        options["kv_lens"] = on_device(self.k_seqinfo.seqlen, device)
        return keys // self.page_size, self.page_size

    def _columns(self, keys: int) -> tuple[int, Iterator[Tensor]]:
        table = self.block_tables.cpu().long()
        slots = (table[..., None] * self.page_size + torch.arange(self.page_size)).flatten(1)
        spans = zip(slots, self._spans(), strict=True)
        return int(slots.max()) + 1, (row[start:end] for row, (start, end) in spans)


def check_pages(table: Tensor, page_size: int, sequences: int) -> None:
    if not isinstance(table, Tensor) or table.dim() != 2 or table.shape[0] != sequences:
        found = list(table.shape) if isinstance(table, Tensor) else type(table).__name__
        raise ValueError(f"block_tables: expected shape [{sequences}, max_pages], got {found}")
    if page_size < 1:
        raise ValueError(f"page_size: expected at least 1, got {page_size}")
