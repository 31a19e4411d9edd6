"""The backward pass from a given output and LSE, which may cover more keys than the call has."""

import torch
from torch import Tensor

from ._forward import refuse_dropout
from ._lowering import attend, lse_shape
from ._merge import share_of
from ._validate import Bias
from .common import Inputs


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value, each in its own shape.

    If `output` and `lse` were merged from several sets of keys, returns this set's contribution.
    """
    refuse_dropout(p)
    if op is not None:
        raise ValueError(f"op: expected None, got {op!r}. accel chooses the backward kernel")
    Inputs(query, key, value, attn_bias).validate_inputs()
    if key.dtype == torch.int32:
        raise NotImplementedError("key, value: a packed cache has no gradient")
    out_shape = (*query.shape[:-1], value.shape[-1])
    shapes = {"grad": out_shape, "output": out_shape, "lse": lse_shape(tuple(query.shape))}
    for (name, shape), x in zip(shapes.items(), (grad, output, lse), strict=True):
        if x.shape != shape:
            raise ValueError(f"{name}: expected shape {list(shape)}, got {list(x.shape)}")

    with torch.inference_mode(False), torch.enable_grad():
        leaves = (x.clone() if x.is_inference() else x.detach() for x in (query, key, value))
        q, k, v = (x.requires_grad_() for x in leaves)
        own, context = attend(Inputs(q, k, v, attn_bias, scale=scale), True)
    assert context is not None
    with torch.no_grad():
        # Backpropagate through the merge by hand, to this part's output and to its LSE.
        wide = context.lse.dtype
        share = share_of(context.lse, lse).to(wide).movedim(-1, 1).reshape(*out_shape[:-1], 1)
        d_own = (grad * share).to(own.dtype)
        # Use the rounded `d_own`, so that the backward kernel's rowsum(d_own * own) cancels.
        d_lse = (d_own.to(wide) * own - share * grad * output).sum(-1)
        d_lse = d_lse.movedim(1, -1).reshape(context.lse.shape).to(wide)
    dq, dk, dv = torch.autograd.grad((own, context.lse), (q, k, v), (d_own, d_lse))
    return dq, dk, dv
