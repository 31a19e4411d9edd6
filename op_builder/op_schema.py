"""An attention call as the flat arguments of a custom op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from accel._problem import TENSOR_NAMES, Problem, from_tensors, tensors_of
from accel._quantized import parts_of
from accel._validate import window_sides

TENSORS = (*TENSOR_NAMES, "k_scales", "v_scales")
SCHEMA = ", ".join(f"Tensor{'?' * (name not in ('q', 'k', 'v'))} {name}" for name in TENSORS) + (
    ", str? k_format, str? v_format, float? scale, bool causal, SymInt? left, SymInt? right, "
    "str align, SymInt? max_seqlen_q, SymInt? max_seqlen_k, float? softcap, float dropout_p, "
    "bool return_lse, SymInt? num_splits, bool batch_invariant, str? backend, "
    "ScalarType? out_dtype"
)


def flatten(problem: Problem) -> tuple[Any, ...]:
    return (
        *tensors_of(problem), parts_of(problem.k)[2], parts_of(problem.v)[2], problem.scale,
        problem.causal, *window_sides(problem.window), problem.align, problem.max_seqlen_q,
        problem.max_seqlen_k, problem.softcap, problem.dropout_p, problem.return_lse,
        problem.num_splits, problem.batch_invariant, problem.backend, problem.out_dtype,
    )  # fmt: skip


def unflatten(arguments: Sequence[Any]) -> Problem:
    k_format, v_format, scale, causal, left, right, *others = arguments[len(TENSORS) :]
    window = None if left is None and right is None else (left, right)
    tensors = arguments[: len(TENSORS)]
    return from_tensors(tensors, (k_format, v_format), (scale, causal, window, *others))
