"""Stands in for `xformers.ops.fmha`: `from accel.compat import xformers as fmha`."""

import sys as _sys

from . import attn_bias, common, triton_splitk
from ._backward import memory_efficient_attention_backward
from ._forward import (
    _memory_efficient_attention_forward,
    _memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
)
from ._merge import merge_attentions
from .attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask
from .common import AttentionFwOpBase, AttentionOp, AttentionOpBase, Context, Inputs

fmha = _sys.modules[__name__]  # Lets this package replace `xformers.ops` too, which has `.fmha`.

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
