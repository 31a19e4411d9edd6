"""How a kernel addresses a tensor: its strides, and the width of its aligned loads."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """A tensor as a kernel addresses it: sequence or page, token, head, and word."""

    dtype: torch.dtype
    strides: tuple[int, ...]
    """The first three count vectors, and the last counts words."""
    vector: int
    """The words in one aligned load."""

    @property
    def alignment(self) -> int:
        return self.vector * self.dtype.itemsize


def axis_strides(tensor: Tensor, rank: int) -> tuple[int, ...]:
    return broadcast_strides(tensor.shape, tensor.stride(), rank)


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], rank: int) -> tuple[int, ...]:
    """The strides as if broadcast to `rank` axes."""
    steps = [0 if n == 1 else s for n, s in zip(shape, strides, strict=True)]
    return (0,) * (rank - len(shape)) + tuple(steps)


def packed(tensor: Tensor) -> Tensor:
    """Contiguous and aligned, with a copy only if it is not."""
    is_packed = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_packed else tensor.clone(memory_format=torch.contiguous_format)


def is_aligned_to(tensor: Tensor, nbytes: int) -> bool:
    *outer, inner = axis_strides(tensor, 4)
    starts = tensor.data_ptr(), *(stride * tensor.element_size() for stride in outer)
    return inner == 1 and all(start % nbytes == 0 for start in starts)


def word_layout(tensor: Tensor, word: torch.dtype, alignments: tuple[int, ...]) -> Layout:
    *outer, inner = axis_strides(tensor, 4)
    alignment = next((n for n in alignments if is_aligned_to(tensor, n)), word.itemsize)
    strides = (stride * tensor.element_size() // alignment for stride in outer)
    return Layout(word, (*strides, inner), alignment // word.itemsize)


def element_layout(tensor: Tensor) -> Layout:
    return word_layout(tensor, tensor.dtype, (16,))


def in_vectors(strides: Sequence[int], vector: int) -> tuple[int, ...] | None:
    """The strides of a plain 4-D tensor's `Layout`, or None unless aligned and within 32 bits."""
    batch, token, head, inner = strides
    combined = batch | token | head
    if inner != 1 or combined % vector or combined >= 1 << 31:
        return None
    return batch // vector, token // vector, head // vector, 1
