"""Chooses a backend for each kind of call, once, and remembers it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel import _env
from accel._context import transforms_active
from accel._device import describe
from accel._problem import Problem, Result, Spec
from accel._validate import check_host_values, validate
from accel.op_builder.backend import (
    Backend,
    BackendError,
    Plan,
    announce_fallback,
    refusal,
    requested_backend,
)
from accel.op_builder.torch_backends import can_read_values

_MOST_PLANS = 4096  # A growing cache has a new shape at every step.


def as_problem(q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> Problem:
    for name in options:
        if name not in Problem._fields:
            known = ", ".join(Problem._fields[3:])
            raise TypeError(f"{name}: unknown option; expected any of {known}")
    return Problem(q, k, v, **options)


class _Entry(NamedTuple):
    plan: Plan
    has_layout: Callable[..., bool]


class Dispatcher:
    def __init__(self, backends: Sequence[Backend]) -> None:
        """`backends` are in order of preference."""
        self.backends = backends
        self._plans: dict[Hashable, _Entry] = {}
        self._latest: dict[Hashable, _Entry] = {}

    def plan(self, q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> Plan:
        """This is much of a call's time on the host, so the usual way through it is short."""
        try:
            misalignment = q.data_ptr() & 15, k.data_ptr() & 15, v.data_ptr() & 15
            context = _env.dispatch_settings(), torch.is_grad_enabled(), transforms_active()
            tensors = [q, k, v]
            scalars: list[object] = [misalignment, context, *options]
            for x in options.values():
                if isinstance(x, Tensor):
                    tensors.append(x)
                    scalars.append(Tensor)
                elif isinstance(x, (tuple, list)):
                    scalars.append((*map(type, x), *x))
                else:
                    scalars.append((type(x), x))
            kind = tuple(scalars)
            entry = self._latest.get(kind)
            if entry is not None and entry.has_layout(*tensors):
                return entry.plan
            key = kind, *map(_layout, tensors)
        except (AttributeError, TypeError, RuntimeError):
            key = None  # Bad input, which planning will name, or tensors with no storage.

        entry = self._plans.get(key)
        if entry is None:
            plan = self._choose(as_problem(q, k, v, options))
            if key is None:
                return plan
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
                self._latest.clear()
            entry = self._plans[key] = _Entry(plan, _layout_test(tensors))
        self._latest[kind] = entry
        return entry.plan

    def _choose(self, problem: Problem) -> Plan:
        spec, device = validate(problem), describe(problem.q.device)
        requested = requested_backend(problem.backend)
        _env.strict()  # A misspelt value is reported before the day that it matters.
        rejected: dict[str, Sequence[str]] = {}
        plan = None
        for backend in self.backends:
            reasons = backend.why_not(spec, device)
            if requested is not None and backend.name != requested:
                reasons = reasons or [f"{requested} was requested"]
            elif plan is not None:
                reasons = reasons or [f"{plan.backend} is preferred"]
            elif requested is None and backend.name == "triton" and device.vendor == "cpu":
                reasons = reasons or ["the interpreter runs only when it is requested"]
            if not reasons:
                try:
                    plan = backend.plan(problem, spec, device)
                    continue
                except BackendError as error:
                    if requested is not None:
                        raise refusal({requested: [str(error)]}) from error
                    reasons = [str(error)]
            rejected[backend.name] = reasons

        if plan is None:
            raise refusal(rejected if requested is None else {requested: rejected[requested]})
        if requested is None and plan.backend != "triton":
            announce_fallback(device, plan.backend, rejected["triton"])
        plan = dataclasses.replace(plan, rejected=rejected)
        return _with_host_checks(plan, spec) if can_read_values(spec, device) else plan


def _with_host_checks(plan: Plan, spec: Spec) -> Plan:
    def run(problem: Problem) -> Result:
        check_host_values(problem, spec)
        return plan._run(problem)

    return dataclasses.replace(plan, _run=run)


def _layout(t: Tensor) -> Hashable:
    return type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg()


def _layout_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Whether other tensors have the `_layout` of these, in a fifth of the time that it takes."""
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        test: Callable[..., bool] = guards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
    except (AttributeError, TypeError, RuntimeError):  # It is private, and only a short cut.
        return lambda *tensors: False
    return test
