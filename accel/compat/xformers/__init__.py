"""Stands in for `xformers.ops.fmha`: `from accel.compat import xformers as fmha`."""

import sys as _sys

from accel.compat.xformers import attn_bias, common, triton_splitk
from accel.compat.xformers._backward import memory_efficient_attention_backward
from accel.compat.xformers._forward import (
    _memory_efficient_attention_forward as _memory_efficient_attention_forward,
)
from accel.compat.xformers._forward import (
    _memory_efficient_attention_forward_requires_grad as _memory_efficient_attention_forward_requires_grad,  # noqa: E501
)
from accel.compat.xformers._forward import (
    memory_efficient_attention,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
)
from accel.compat.xformers._merge import merge_attentions
from accel.compat.xformers.attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask
from accel.compat.xformers.common import (
    AttentionFwOpBase,
    AttentionOp,
    AttentionOpBase,
    Context,
    Inputs,
)

fmha = _sys.modules[__name__]  # For code that imported `xformers.ops`.

__all__ = [
    "AttentionBias",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "Context",
    "Inputs",
    "LowerTriangularMask",
    "attn_bias",
    "common",
    "fmha",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
    "triton_splitk",
]
