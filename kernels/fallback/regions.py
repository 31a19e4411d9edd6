"""Parts of a tensor that can be read, and added to, at a cost in proportion to their own size.

Autograd's gradient of a slice is as large as the whole tensor. A region's `add` is the transpose of
its `take`, and touches only the region.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._quant.formats import FP8_FORMATS


class Region(abc.ABC):
    @abc.abstractmethod
    def take(self, whole: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def add(self, whole: Tensor, part: Tensor, in_place: bool) -> Tensor:
        """Returns `whole` with `part` added to this region."""

    def read(self, whole: Tensor) -> Tensor:
        if whole.dtype in FP8_FORMATS:  # Few of torch's kernels take fp8.
            return self.take(whole.view(torch.uint8)).view(whole.dtype)
        return self.take(whole)


@dataclass(frozen=True)
class Box(Region):
    """A range of each leading axis, once `new_axes` axes of size 1 are put in front."""

    ranges: Sequence[slice]
    new_axes: int = 0

    def take(self, whole: Tensor) -> Tensor:
        part = whole[(None,) * self.new_axes] if self.new_axes else whole
        for axis, span in enumerate(self.ranges):
            part = part.narrow(axis, span.start, span.stop - span.start)
        return part

    def add(self, whole: Tensor, part: Tensor, in_place: bool) -> Tensor:
        if in_place:
            self.take(whole).add_(part)
            return whole
        shape, margins = (*[1] * self.new_axes, *whole.shape), [0, 0] * part.dim()
        for axis, span in enumerate(self.ranges):
            place = 2 * (part.dim() - 1 - axis)
            margins[place], margins[place + 1] = span.start, shape[axis] - span.stop
        return whole + pad(part, margins).reshape(whole.shape)


@dataclass(frozen=True)
class Rows(Region):
    """`whole[index]`, for an index of shape `[sequences, count]`."""

    index: Tensor

    def take(self, whole: Tensor) -> Tensor:
        rows = whole.index_select(0, self.index.flatten())
        return rows.reshape(*self.index.shape, *whole.shape[1:])

    def add(self, whole: Tensor, part: Tensor, in_place: bool) -> Tensor:
        index = self.index.flatten()
        rows = part.reshape(index.shape[0], *whole.shape[1:]).to(whole.dtype)
        return whole.index_add_(0, index, rows) if in_place else whole.index_add(0, index, rows)


@dataclass(frozen=True)
class Pages(Region):
    """`count` slots of each sequence's `pages`, after the first `skipped`.

    Whole pages are copied, which is several times faster than indexing each slot.
    """

    pages: Rows
    skipped: int
    count: int

    def take(self, whole: Tensor) -> Tensor:
        pages = self.pages.take(whole)
        slots = pages.reshape(pages.shape[0], pages.shape[1] * pages.shape[2], *pages.shape[3:])
        return slots.narrow(1, self.skipped, self.count)

    def add(self, whole: Tensor, part: Tensor, in_place: bool) -> Tensor:
        unused = self.pages.index.shape[1] * whole.shape[1] - self.skipped - self.count
        slots = pad(part, (*[0, 0] * (part.dim() - 2), self.skipped, unused))
        return self.pages.add(whole, slots, in_place)


@dataclass(frozen=True)
class Masked(Region):
    """`region`, with zeros for the tokens that are not `live`, a `[sequences, tokens]` mask."""

    region: Region
    live: Tensor

    def take(self, whole: Tensor) -> Tensor:
        return self._zeroed(self.region.take(whole))

    def add(self, whole: Tensor, part: Tensor, in_place: bool) -> Tensor:
        return self.region.add(whole, self._zeroed(part), in_place)

    def _zeroed(self, part: Tensor) -> Tensor:
        return torch.where(self.live[(..., *[None] * (part.dim() - 2))], part, 0)


@dataclass(frozen=True)
class Transposed(Region):
    """`region` of a tensor whose last two axes are swapped first."""

    region: Region

    def take(self, whole: Tensor) -> Tensor:
        return self.region.take(whole.transpose(-1, -2))

    def add(self, whole: Tensor, part: Tensor, in_place: bool) -> Tensor:
        total = self.region.add(whole.transpose(-1, -2), part, in_place)
        return whole if in_place else total.transpose(-1, -2).contiguous()


WHOLE = Box(())
