"""The split-K attention op and its builder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from accel._context import autocast, is_any_autocast_enabled
from accel._problem import Problem
from accel._quantized import Cache
from accel._workload import Workload
from accel.op_builder import merging, splitk_checks, splitk_jobs, traced
from accel.op_builder.backend import Plan
from accel.op_builder.backends import ATTENTION
from accel.op_builder.builder import Check, Job, OpBuilder, kernel_files
from accel.op_builder.dispatch import as_problem

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from accel._problem import Options


class AttentionOp:
    """Each call runs on its tensors' device. `accel.attention` documents the options."""

    @overload
    def attention(
        self,
        q: Tensor,
        k: Cache,
        v: Cache,
        *,
        return_lse: Literal[False] = ...,
        **options: Unpack[Options],
    ) -> Tensor: ...
    @overload
    def attention(
        self,
        q: Tensor,
        k: Cache,
        v: Cache,
        *,
        return_lse: Literal[True],
        **options: Unpack[Options],
    ) -> tuple[Tensor, Tensor]: ...
    def attention(self, q: Tensor, k: Cache, v: Cache, **options: Any) -> Any:
        return self._attend(q, k, v, options)

    def _attend(self, q: Tensor, k: Cache, v: Cache, options: Mapping[str, Any]) -> Any:
        if is_any_autocast_enabled():
            q, k, v = autocast(q, k, v)
        if torch.compiler.is_compiling():
            out, lse = traced.attention(as_problem(q, k, v, options))
        else:
            out, lse = ATTENTION.plan(q, k, v, options)._run(Problem(q, k, v, **options))
        return out if lse is None else (out, lse)

    def explain(self, q: Tensor, k: Cache, v: Cache, **options: Any) -> Plan:
        return ATTENTION.plan(*autocast(q, k, v), options)

    def merge(
        self, outs: merging.Partials, lses: merging.Partials, *, backend: str | None = None
    ) -> tuple[Tensor, Tensor]:
        return merging.merge(outs, lses, backend)


class SplitKAttentionBuilder(OpBuilder):
    NAME = "splitk_attn"
    BUILD_VAR = "ACCEL_BUILD_SPLITK_ATTN"

    def sources(self) -> list[str]:
        return kernel_files(
            "splitk.py", "schedule.py", "addressing.py", "scores.py", "softmax.py", "partials.py",
            "keys.py", "values.py", "codes.py", "scales.py", "hints.py", "merge.py",
        )  # fmt: skip

    def create(self) -> AttentionOp:
        return AttentionOp()

    def backends(self) -> Mapping[str, Sequence[str]]:
        return {backend.name: backend.unavailable(self.device) for backend in ATTENTION.backends}

    def jobs(self) -> list[Job]:
        return splitk_jobs.for_models(())

    def _model_jobs(self, model: Workload) -> list[Job]:
        return splitk_jobs.for_models([model])

    def _coverage_jobs(self) -> list[Job]:
        return splitk_jobs.for_coverage()

    def checks(self) -> list[Check]:
        return splitk_checks.checks()
