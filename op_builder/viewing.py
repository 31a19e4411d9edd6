"""Attention on tensors in another library's layout.

Three views would be a third of a decode call's time on the host. Split-K takes only addresses, so
it needs them only while it is planned.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel._context import is_any_autocast_enabled, transforms_active
from accel._problem import Problem
from accel.op_builder.backends import ATTENTION
from accel.op_builder.splitk_attn import AttentionOp

Tensors = tuple[Tensor, Tensor, Tensor]


class _View(NamedTuple):
    """As a partial, but equal to another of the same."""

    function: Callable[..., Tensors]
    arguments: tuple[Hashable, ...]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensors:
        return self.function(q, k, v, *self.arguments)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Mapping[str, Any],
    view: Callable[..., Tensors],
    *arguments: Hashable,
) -> Any:
    """`accel.attention(*view(q, k, v, *arguments), **options)`."""
    if torch.compiler.is_compiling() or is_any_autocast_enabled() or transforms_active():
        q, k, v = view(q, k, v, *arguments)
        return AttentionOp()._attend(q, k, v, options)
    bound: Any = _View(view, arguments)  # The type checker takes no tuple for a callable.
    plan = ATTENTION.plan(q, k, v, options, bound)
    out, lse = plan._run(Problem(q, k, v, **options))
    return out if lse is None else (out, lse)


def from_heads_first(q: Tensor, k: Tensor, v: Tensor) -> Tensors:
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
