"""How a kernel addresses a tensor: its strides, and the width of its aligned loads."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """A tensor with axes [sequence or page, token, head, word]. A word is one `dtype` value."""

    dtype: torch.dtype
    strides: tuple[int, ...]
    """The first three strides are in vectors, and the last is in words."""
    vector: int
    """Words per aligned vector load."""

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
    """`tensor` made contiguous and 16-byte aligned, copied only if necessary."""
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
    """`Layout.strides` for an unquantised 4-D tensor, or None if unaligned or beyond 32 bits."""
    batch, token, head, inner = strides
    combined = batch | token | head
    if inner != 1 or combined % vector or combined >= 1 << 31:
        return None
    return batch // vector, token // vector, head // vector, 1
