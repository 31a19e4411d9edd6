"""Chooses a backend for each kind of call, once, and remembers it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel._calls.attention import AttentionCall, AttentionSpec, Result, with_qkv
from accel._calls.indices import INDICES, checked_attention
from accel._calls.validate import validate
from accel._common.torch_state import is_watched, transforms_active
from accel._platform import env
from accel._platform.device import describe
from accel._quant.cache import Cache, data_of, parts_of
from ..common.choice import choose, requested_backend
from ..common.plan_cache import PlanCache
from . import growth
from .backends.base import Backend, Plan
from .backends.ipex import IpexBackend
from .backends.native import NativeBackend
from .backends.sdpa import REFERENCE, SDPA
from .backends.triton import TritonBackend

_is_deterministic = torch.are_deterministic_algorithms_enabled


class FrontView(NamedTuple):
    """How a front with another axis order converts its q, k and v to accel's.

    `function(q, k, v, *arguments)` may depend on shapes and strides, but never on values.
    """

    function: Callable[..., tuple[Tensor, Tensor, Tensor]]
    arguments: tuple[Hashable, ...] = ()
    key_axis: int | None = None
    """The front's axis of keys, if `function` only swaps that axis with axis 1."""


def as_call(q: Tensor, k: Cache, v: Cache, options: Mapping[str, Any]) -> AttentionCall:
    for name in options:
        if name not in AttentionCall._fields:
            known = ", ".join([*AttentionCall._field_defaults, "out"])
            raise TypeError(f"{name}: unknown option; expected any of {known}")
    return AttentionCall(q, k, v, **options)


class Dispatcher:
    def __init__(self, backends: Sequence[Backend]) -> None:
        """`backends` are in order of preference."""
        self.backends = {backend.name: backend for backend in backends}
        self._plans: PlanCache[Plan] = PlanCache()

    def plan(
        self, q: Tensor, k: Any, v: Any, options: Mapping[str, Any], view: FrontView | None = None
    ) -> Plan:
        """The call's plan. The look-up is much of a call's host time, so a cache hit does little.

        With `view`, q, k and v are in the front's layout, both here and when the plan runs.
        """
        try:
            tensors = [q, k, v]
            scalars: list[object] = [
                view, env.dispatch_settings(), torch.is_grad_enabled(), _is_deterministic(),
                q.is_cpu and is_watched(), *options,
            ]  # fmt: skip
            if type(k) is not Tensor or type(v) is not Tensor:
                _unwrap_caches(tensors, scalars)
            for x in options.values():
                if isinstance(x, Tensor):
                    tensors.append(x)
                    scalars.append(Tensor)
                elif isinstance(x, (tuple, list)):
                    scalars.append((*map(type, x), *x))
                else:
                    scalars.append((type(x), x))
            if transforms_active():  # Wrapped tensors may have no address, and need none.
                scalars.append(validate(as_call(q, k, v, options)).features)
            else:
                keys, values = tensors[1].data_ptr(), tensors[2].data_ptr()
                scalars += q.data_ptr() & 15, keys & 15, values & 15, keys == values
            kind = tuple(scalars)
            plan = self._plans.find(kind, tensors)
        except (AttributeError, TypeError, RuntimeError):
            plan = kind = None  # Bad input, which planning reports, or tensors with no storage.

        if plan is None:
            plan = self._choose_for_view(as_call(q, k, v, options), view)
            if kind is not None:
                key_axis = 1 if view is None else view.key_axis
                adapt = growth.adapter(plan, tensors, options, key_axis) if key_axis else None
                self._plans.keep(kind, tensors, plan, adapt)
        return plan

    def _choose_for_view(self, given: AttentionCall, view: FrontView | None) -> Plan:
        if view is None:
            return self._choose(given)
        call = _viewed(given, view)
        plan = self._choose(call)
        # The plan can skip the view if it uses only addresses, and the view made no copy.
        if plan._takes_only_addresses and _addresses(call) == _addresses(given):
            return plan
        return dataclasses.replace(
            plan, _run=lambda later: plan._run(_viewed(later, view)), _takes_out=False, _grow=None
        )

    def _choose(self, call: AttentionCall) -> Plan:
        spec, device = validate(call), describe(call.q.device)
        requested, backends = requested_backend(call.backend), self.backends
        plan, passed_over = choose(
            requested, device, backends,
            lambda name: backends[name].why_not(spec, device),
            lambda name: backends[name].plan(call, spec, device),
            lambda name: backends[name].why_slower(call, spec, device),
        )  # fmt: skip
        otherwise = [f"{plan.backend} {'is preferred' if requested is None else 'was requested'}"]
        rejected = {
            name: passed_over.get(name) or backend.why_not(spec, device) or otherwise
            for name, backend in backends.items()
            if name != plan.backend
        }
        plan = dataclasses.replace(plan, rejected=rejected)
        return _checking_indices(plan, spec) if call.q.is_cpu and spec.uses(*INDICES) else plan


def _unwrap_caches(tensors: list[Tensor], scalars: list[object]) -> None:
    for position in (1, 2):
        tensors[position], scales, format = parts_of(tensors[position])
        scalars += format, scales if scales is None else scales.data_ptr() & 3
        if scales is not None:
            tensors.append(scales)


def _addresses(call: AttentionCall) -> list[int]:
    return [data_of(x).data_ptr() for x in (call.q, call.k, call.v)]


def _viewed(call: AttentionCall, view: FrontView) -> AttentionCall:
    return with_qkv(call, *view.function(call.q, call.k, call.v, *view.arguments))


def _checking_indices(plan: Plan, spec: AttentionSpec) -> Plan:
    def run(call: AttentionCall, *out: Tensor) -> Result:
        return plan._run(checked_attention(call, spec), *out)

    # The checks are for this number of keys, so the plan cannot grow.
    return dataclasses.replace(plan, _run=run, _grow=None)


TRITON = TritonBackend()
ATTENTION = Dispatcher([TRITON, NativeBackend(), IpexBackend(), SDPA, REFERENCE])
