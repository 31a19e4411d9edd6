"""A bias's sequence starts and lengths, kept as tensors for the kernel and lists for the host."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from accel._platform.vendors import GPU_TYPES
from ._errors import FailedCheck

Device = torch.device | str | int | None
Record = TypeVar("Record")


def counts(name: str, values: Iterable[int], sequences: int | None = None) -> list[int]:
    """`values` as a new list of non-negative ints, which must have `sequences` entries if given."""
    if isinstance(values, Tensor) or values is None:
        raise FailedCheck(f"{name}: expected a list of ints, got {type(values).__name__}")
    found = [n if isinstance(n, int) else operator.index(n) for n in values]
    if any(n < 0 for n in found):
        raise FailedCheck(f"{name}: expected no negative entry, got {min(found)}")
    if sequences is not None and len(found) != sequences:
        raise FailedCheck(f"{name}: expected {sequences} entries, got {len(found)}")
    return found


def on_device(lengths: Tensor, device: torch.device) -> Tensor:
    """A bias's length tensor, on the kernel's device.

    A CPU tensor moves for good and stays the same object, so in-place updates through any reference
    reach the kernel. A tensor already on a GPU may be part of a captured graph or a pending
    backward pass, so another device gets a copy.
    """
    if lengths.device == device:
        return lengths
    if not lengths.is_cpu or device.type not in GPU_TYPES or torch.compiler.is_compiling():
        return lengths.to(device)
    with torch.inference_mode(lengths.is_inference()):
        lengths.data = lengths.to(device)
    return lengths


def moved(record: Record, device: Device) -> Record:
    """The dataclass `record` with its tensors on `device`. Fields that were aliases stay so."""
    original: Any = record
    changes: dict[str, Any] = {}
    for field in dataclasses.fields(original):
        value = getattr(record, field.name)
        if isinstance(value, (Tensor, SeqLenInfo)):
            twins = [copy for name, copy in changes.items() if getattr(record, name) is value]
            changes[field.name] = twins[0] if twins else value.to(device)
    if all(value is getattr(record, name) for name, value in changes.items()):
        return record
    copy: Record = dataclasses.replace(original, **changes)
    return copy


def _tensor(values: list[int], device: Device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _check_at_most(name: str, lengths: list[int], limit: int, what: str) -> None:
    if any(n > limit for n in lengths):
        raise FailedCheck(f"{name}: expected at most {what}, {limit}, got {max(lengths)}")


@dataclass(eq=False)
class SeqLenInfo:
    """Sequences packed end to end."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @staticmethod
    def from_seqlens(seqlens: Iterable[int], *, device: Device = None) -> SeqLenInfo:
        lengths = counts("seqlens", seqlens)
        starts = list(accumulate([0, *lengths]))
        return SeqLenInfo(_tensor(starts, device), max(lengths or [0]), min(lengths or [0]), starts)

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        lengths = counts("seqlens", seqlens, len(self.seqstart_py) - 1)
        _check_at_most("seqlens", lengths, self.max_seqlen, "max_seqlen")
        self.seqstart_py, self.min_seqlen = list(accumulate([0, *lengths])), min(lengths or [0])
        self.seqstart.copy_(_tensor(self.seqstart_py, "cpu"), non_blocking=True)

    def to(self: Record, device: Device) -> Record:
        return moved(self, device)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Splits `[1, total, ...]` by sequence, or into batches of `batch_sizes` sequences."""
        starts = self.seqstart_py
        if x.shape[:2] != (1, starts[-1]):
            raise ValueError(f"tensor: expected shape [1, {starts[-1]}, ...], got {list(x.shape)}")
        sizes = [1] * (len(starts) - 1) if batch_sizes is None else batch_sizes
        return [
            x[0, starts[first] : starts[last]].unflatten(0, (last - first, -1))
            for first, last in pairwise(accumulate([0, *sizes]))
        ]


@dataclass(eq=False)
class GappySeqInfo(SeqLenInfo):
    """Sequences with a start and a length each. In a paged bias `seqlen` holds their ends."""

    seqlen: Tensor
    seqlen_py: list[int]

    @staticmethod
    def from_seqlens_gappy(
        seqstarts: Sequence[int], seqlens: Sequence[int], paged: bool, *, device: Device = None
    ) -> GappySeqInfo:
        lengths = counts("kv_seqlen", seqlens)
        if not lengths:
            raise ValueError("kv_seqlen: expected at least one sequence, got none")
        if paged:  # A paged cache has no total slot count, so the last start is optional.
            has_total = len(seqstarts) == len(lengths) + 1
            given = seqstarts[:-1] if has_total else seqstarts
            starts = counts("kv_seqstarts", given, len(lengths))
            stored = [start + length for start, length in zip(starts, lengths, strict=True)]
            starts.append(-1)
        else:
            starts, stored = counts("kv_seqstarts", seqstarts, len(lengths) + 1), lengths
        seqstart, seqlen = _tensor(starts, device), _tensor(stored, device)
        return GappySeqInfo(seqstart, max(lengths), min(lengths), starts, seqlen, stored)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((at, at + n) for at, n in zip(self.seqstart_py, self.seqlen_py, strict=False))

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        raise NotImplementedError("split: padded and gappy keys cannot be split")


@dataclass(eq=False)
class PaddedSeqLenInfo(GappySeqInfo):
    """Sequences that start every `padding` slots."""

    padding: int

    @staticmethod
    def from_seqlens_padded(
        seqlens: Sequence[int], padding: int, *, device: Device = None
    ) -> PaddedSeqLenInfo:
        lengths = counts("kv_seqlen", seqlens)
        (padding,) = counts("kv_padding", [padding])
        _check_at_most("kv_seqlen", lengths, padding, "the padding")
        starts = [padding * index for index in range(len(lengths) + 1)]
        extremes = max(lengths or [0]), min(lengths or [0])
        seqstart, seqlen = _tensor(starts, device), _tensor(lengths, device)
        return PaddedSeqLenInfo(seqstart, *extremes, starts, seqlen, lengths, padding)

    def from_seqlens_padded_inplace(self, seqlens: Sequence[int]) -> None:
        lengths = counts("seqlens", seqlens, len(self.seqlen_py))
        _check_at_most("seqlens", lengths, self.padding, "the padding")
        self.seqlen_py, self.max_seqlen = lengths, max([self.max_seqlen, *lengths])
        self.seqlen.copy_(_tensor(lengths, "cpu"), non_blocking=True)
