"""`memory_efficient_attention` and its forward forms."""

import torch
from torch import Tensor

from ._errors import FailedCheck
from ._lowering import attend
from ._validate import Bias
from .attn_bias import LowerTriangularMaskWithTensorBias
from .common import AttentionFwOpBase, AttentionOp, Context, Inputs

ForwardOp = type[AttentionFwOpBase] | None


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention with gradients, on `[B, M, K]`, `[B, M, H, K]` or `[B, M, G, H, K]`.

    Args:
        key, value: must have as many heads as `query`. For GQA, expand them on H.
        attn_bias: a mask from the `attn_bias` module, or an additive `[B, (G, H,) Mq, Mkv]`.
        p: the probability of dropout.
        scale: defaults to `K ** -0.5`.
        op: None, or `(forward, None)` with `triton_splitk.FwOp` or a subclass.
        output_dtype: defaults to the query's dtype.
    """
    inp = Inputs(query, key, value, attn_bias, p, scale, output_dtype)
    return _run(inp, None if op is None else _forward_of(op), False)[0]


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: ForwardOp = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """`memory_efficient_attention`, outside autograd."""
    inp = Inputs(query, key, value, attn_bias, p, scale, output_dtype)
    return _run_detached(inp, op, False)[0]


def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: ForwardOp = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and LSE that `memory_efficient_attention_backward` takes, outside autograd."""
    refuse_dropout(p)
    inp = Inputs(query, key, value, attn_bias, p, scale, output_dtype)
    out, context = _memory_efficient_attention_forward_requires_grad(inp, op)
    return out, context.lse


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | ForwardOp = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """A part for `merge_attentions`: the output, by default in fp32, and a `[B, (G,) H, M]` LSE."""
    refuse_dropout(p)
    inp = Inputs(query, key, value, attn_bias, p, scale, output_dtype, is_partial=True)
    out, context = _run(inp, _forward_of(op) if isinstance(op, tuple) else op, True)
    assert context is not None
    return out, context.lse


def _memory_efficient_attention_forward(inp: Inputs, op: ForwardOp) -> Tensor:
    """Private in xformers too, but callers need this entry point to pass `InputsFp8`."""
    return _run_detached(inp, op, False)[0]


def _memory_efficient_attention_forward_requires_grad(
    inp: Inputs, op: ForwardOp
) -> tuple[Tensor, Context]:
    out, context = _run_detached(inp, op, True)
    assert context is not None
    return out, context


def refuse_dropout(p: float) -> None:
    if p != 0:
        raise NotImplementedError(f"p: expected 0, got {p}; memory_efficient_attention has dropout")


def _forward_of(op: AttentionOp) -> ForwardOp:
    if not isinstance(op, (tuple, list)) or len(op) != 2 or op[1] is not None:
        raise ValueError(f"op: expected None or (forward, None), got {op!r}")
    return op[0]


def _run_detached(inp: Inputs, op: ForwardOp, wants_lse: bool) -> tuple[Tensor, Context | None]:
    if torch.is_grad_enabled() and _requires_grad(inp):  # Cheaper than entering `no_grad`.
        with torch.no_grad():
            return _run(inp, op, wants_lse)
    return _run(inp, op, wants_lse)


def _requires_grad(inp: Inputs) -> bool:
    if inp.query.requires_grad or inp.key.requires_grad or inp.value.requires_grad:
        return True
    bias = inp.attn_bias
    bias = bias._bias if isinstance(bias, LowerTriangularMaskWithTensorBias) else bias
    return isinstance(bias, Tensor) and bias.requires_grad


def _run(inp: Inputs, op: ForwardOp, wants_lse: bool) -> tuple[Tensor, Context | None]:
    if op is None:
        return attend(inp, wants_lse)
    if not (isinstance(op, type) and issubclass(op, AttentionFwOpBase)):
        raise ValueError(
            f"op: expected accel.compat.xformers.triton_splitk.FwOp or a subclass, got {op!r}. "
            "With None, accel chooses the kernel"
        )
    if inp.p or not op._takes_every_call:
        _check_supported(inp, op)
    try:
        return op.apply(inp, wants_lse)
    except (ValueError, NotImplementedError):
        _check_supported(inp, op)  # Prefer the op's own reasons, raised as a ValueError.
        raise


def _check_supported(inp: Inputs, op: type[AttentionFwOpBase]) -> None:
    if reasons := op.not_supported_reasons(inp):
        raise FailedCheck(f"op: {op.__name__} cannot serve this call. " + "; ".join(reasons))
