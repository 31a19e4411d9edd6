"""Chooses a backend for each kind of call, once, and remembers it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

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


class Dispatcher:
    def __init__(self, backends: Sequence[Backend]) -> None:
        """`backends` are in order of preference."""
        self.backends = backends
        self._plans: dict[Hashable, Plan] = {}

    def plan(self, q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> Plan:
        try:
            key = _call_key(q, k, v, options)
            plan = self._plans.get(key)
        except (AttributeError, TypeError, RuntimeError):
            key = plan = None  # Bad input, which planning will name, or tensors with no storage.
        if plan is None:
            plan = self._choose(as_problem(q, k, v, options))
            if key is not None:
                if len(self._plans) >= _MOST_PLANS:
                    self._plans.clear()
                self._plans[key] = plan
        return plan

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


def _call_key(q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> Hashable:
    """Everything that a plan depends on. This is most of a call's cost on the host."""
    key: list[Any] = [_env.dispatch_settings(), torch.is_grad_enabled(), transforms_active()]
    for t in (q, k, v):
        key += type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.data_ptr() & 15
    for name, x in options.items():
        if isinstance(x, Tensor):
            key += name, type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad
        else:
            key += name, type(x), tuple(x) if type(x) is list else x
    return tuple(key)
