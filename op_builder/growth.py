"""Recognises a call that differs from an earlier one only in the length of a dense cache.

A cache that is concatenated at each step has a new shape and new strides every time, and planning
that afresh would take as long as twenty calls.
"""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

from accel._problem import Problem
from accel.op_builder.plan_cache import layout


def outline(problem: Problem) -> Hashable | None:
    """The tensors' layouts, less the number of keys and the strides that follow from it."""
    k, v, bias = problem.k, problem.v, problem.bias
    is_dense = problem.block_table is problem.cu_seqlens_q is problem.cu_seqlens_k is None
    if (
        not is_dense
        or type(k) is not Tensor
        or type(v) is not Tensor
        or not k.dim() == v.dim() == 4
    ):
        return None
    keys = k.shape[1]
    if type(keys) is not int:  # As under torch.jit.trace, which no kernel can serve.
        return None
    others = problem.kv_lens, problem.kv_starts, problem.draft_mask, problem.alibi_slopes
    return (
        *[layout(x) for x in (problem.q, *others, problem.sinks) if x is not None],
        _less_keys(k, 1, keys), _less_keys(v, 1, keys),
        bias if bias is None else _less_keys(bias, -1, keys),
    )  # fmt: skip


def _less_keys(x: Tensor, axis: int, keys: int) -> Hashable:
    shape: list[int | None] = [*x.shape]
    if shape and shape[axis] == keys:
        shape[axis] = None
    return type(x), x.dtype, x.device, x.requires_grad, x.is_neg(), *shape
