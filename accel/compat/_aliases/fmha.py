"""Where the `xformers.ops` alias follows xformers more closely than the public front does."""

import torch
from torch import Tensor

from accel.compat import xformers as front
from accel.compat.xformers._forward import ForwardOp
from accel.compat.xformers._validate import Bias
from accel.compat.xformers.attn_bias import VARLEN_BIASES
from .fmha_op import BwOp, FwOp

__all__ = [
    "VARLEN_BIASES",
    "AttentionMask",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "memory_efficient_attention_partial",
]

AttentionMask = front.AttentionBias
MemoryEfficientAttentionCutlassOp = FwOp, BwOp
MemoryEfficientAttentionCutlassFwdFlashBwOp = FwOp, BwOp
MemoryEfficientAttentionFlashAttentionOp = FwOp, BwOp


def memory_efficient_attention_partial(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Bias = None, p: float = 0.0,
    scale: float | None = None, *, op: front.AttentionOp | ForwardOp = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A part for `merge_attentions`. The output has the query's dtype, unless `op` is split-K."""
    if output_dtype is None and op in (None, FwOp, (None, None), (FwOp, BwOp)):
        output_dtype = getattr(query, "dtype", None)
    return front.memory_efficient_attention_partial(
        query, key, value, attn_bias, p, scale, op=op, output_dtype=output_dtype
    )
