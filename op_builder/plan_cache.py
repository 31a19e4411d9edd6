"""Remembers what was planned for each kind of call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

_MOST_PLANS = 4096  # A growing cache has a new shape at every step.

P = TypeVar("P")


class PlanCache(Generic[P]):
    """A call is its `kind`, which is all but its tensors, and the layout of its tensors."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, tuple[P, Callable[..., bool]]] = {}
        self._latest: dict[Hashable, tuple[P, Callable[..., bool]]] = {}

    def __len__(self) -> int:
        return len(self._plans)

    def find(self, kind: Hashable, tensors: Sequence[Tensor]) -> P | None:
        entry = self._latest.get(kind)
        if entry is not None and entry[1](*tensors):
            return entry[0]
        entry = self._plans.get((kind, *map(layout, tensors)))
        if entry is None:
            return None
        self._latest[kind] = entry
        return entry[0]

    def latest(self, kind: Hashable) -> P | None:
        """The last plan of this kind, whatever its layouts."""
        entry = self._latest.get(kind)
        return None if entry is None else entry[0]

    def keep(self, kind: Hashable, tensors: Sequence[Tensor], plan: P) -> None:
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
            self._latest.clear()
        key = kind, *map(layout, tensors)
        self._latest[kind] = self._plans[key] = plan, _layout_test(tensors)


def layout(t: Tensor) -> Hashable:
    return type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg()


def _layout_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Whether other tensors have the `layout` of these, in a fifth of the time that it takes."""
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        test: Callable[..., bool] = guards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
    except (AttributeError, TypeError, RuntimeError):  # It is private, and only a short cut.
        return lambda *tensors: False
    return test
