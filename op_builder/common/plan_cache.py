"""Remembers what was planned for each kind of call."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from accel._common.torch_state import is_lazy

_MOST_PLANS = 4096  # A growing cache has a new shape at every step.

P = TypeVar("P")

Layouts = tuple[tuple[tuple[int, ...], tuple[int, ...], Hashable], ...]
"""For each tensor: its shape, its strides, and all else that a plan may depend on."""
Adapt = Callable[[Layouts], P | None]
"""Cheaply derives a plan for the same kind of call with other layouts, or returns None."""
_Entry = tuple[P, Callable[..., bool], Adapt[P] | None]


class PlanCache(Generic[P]):
    """Plans, keyed by a call's `kind` (all but its tensors) and by the layouts of its tensors."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, _Entry[P]] = {}
        self._latest: dict[Hashable, _Entry[P]] = {}

    def find(self, kind: Hashable, tensors: Sequence[Tensor]) -> P | None:
        latest = self._latest.get(kind)
        if latest is None:
            return None
        plan, has_layouts, adapt = latest
        if has_layouts(*tensors):
            return plan
        layouts = layouts_of(tensors)
        entry = self._plans.get((kind, layouts))
        if entry is not None:
            self._latest[kind] = entry
            return entry[0]
        adapted = None if adapt is None else adapt(layouts)
        if adapted is not None:
            self._store(kind, layouts, (adapted, _layout_test(tensors), adapt))
        return adapted

    def keep(
        self, kind: Hashable, tensors: Sequence[Tensor], plan: P, adapt: Adapt[P] | None = None
    ) -> None:
        self._store(kind, layouts_of(tensors), (plan, _layout_test(tensors), adapt))

    def _store(self, kind: Hashable, layouts: Layouts, entry: _Entry[P]) -> None:
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
            self._latest.clear()
        self._latest[kind] = self._plans[kind, layouts] = entry


def layouts_of(tensors: Sequence[Tensor]) -> Layouts:
    return tuple([
        (t.shape, t.stride(), (type(t), t.dtype, t.device, t.requires_grad, is_lazy(t)))
        for t in tensors
    ])  # fmt: skip


def _layout_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Returns a test for the layouts of `tensors`, five times as fast as `layouts_of`."""
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        test: Callable[..., bool] = guards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
    except (AttributeError, TypeError, RuntimeError):  # The API is private, and only a speed-up.
        return lambda *tensors: False
    return test
