"""Attention on `[B, H, S, D]`, for callers whose three transposes would be a third of a call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accel._context import transforms_active
from accel._problem import Problem
from accel.op_builder.backends import ATTENTION
from accel.op_builder.splitk_attn import AttentionOp

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def attend(q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> Tensor:
    """Returns `[B, S, H, D]`. The keys are dense, and no LSE is wanted."""
    if torch.compiler.is_compiling() or _is_any_autocast_enabled() or transforms_active():
        views = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out: Tensor = AttentionOp()._attend(*views, options)
        return out
    return ATTENTION.plan(q, k, v, options, True)._run(Problem(q, k, v, **options))[0]
