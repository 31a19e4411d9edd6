"""The backward pass from a given output and LSE, which may cover more keys than the call has."""

from typing import Any

import torch
from torch import Tensor

import accel
from accel._calls.attention import AttentionCall
from accel._calls.schema import SCHEMA, flatten, unflatten
from accel._quant.cache import data_of
from accel.kernels.runtime import workspace
from ._bias import Axes, Sequences
from ._forward import refuse_dropout
from ._lowering import lse_shape, options_of, views
from ._merge import share_of
from ._validate import Bias
from .common import Inputs

Gradients = tuple[Tensor, Tensor, Tensor]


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
) -> Gradients:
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

    options = options_of(Inputs(query, key, value, attn_bias, scale=scale), None)
    q_axes: Axes = tuple(query.shape[:2])
    k_axes: Axes = tuple(key.shape[:2])
    shares_keys = False
    if isinstance(attn_bias, Sequences):
        q_axes = attn_bias._lower_queries(query.shape[1], query.device, options)
        k_axes = attn_bias._lower_keys(key.shape[1], query.device, options)
        shares_keys = attn_bias._SHARES_KEYS
    call = AttentionCall(query, key, value, return_lse=True, **options)
    return gradients(grad, output, lse, q_axes, k_axes, shares_keys, call)


def gradients(
    grad: Tensor, output: Tensor, lse: Tensor, q_axes: Axes, k_axes: Axes, shares_keys: bool,
    call: AttentionCall,
) -> Gradients:  # fmt: skip
    """`_gradients`, eager or compiled."""
    if not torch.compiler.is_compiling():
        return _gradients(grad, output, lse, q_axes, k_axes, shares_keys, call)
    with torch.no_grad():
        dq, dk, dv = _gradients_op(grad, output, lse, q_axes, k_axes, shares_keys, *flatten(call))
    return dq, dk, dv


def _gradients(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    q_axes: Axes,
    k_axes: Axes,
    shares_keys: bool,
    call: AttentionCall,
) -> Gradients:
    """`call` has accel's options, but its q, k and v are still in xformers' layout."""
    inputs = call.q, data_of(call.k), data_of(call.v)
    # Leaving inference mode also turns autograd back on inside a custom op.
    with torch.inference_mode(False), torch.enable_grad():
        q, k, v = ((x.clone() if x.is_inference() else x.detach()).requires_grad_() for x in inputs)
        with torch.autocast(q.device.type, enabled=False):
            lowered = views(q, k, v, q_axes, k_axes, shares_keys)
            own, own_lse = accel.attention(*lowered, **call.options)
        with torch.no_grad():
            # Backpropagate through the merge by hand, to this part's output and to its LSE.
            grad, output, wide = grad.reshape(own.shape), output.reshape(own.shape), own_lse.dtype
            whole_lse = lse.movedim(-1, 1).reshape(own.shape[:-1])
            share = share_of(own_lse.mT, whole_lse).to(wide)[..., None]
            d_own = (grad * share).to(own.dtype)
            # Use the rounded `d_own`, so that the backward kernel's rowsum(d_own * own) cancels.
            d_lse = (d_own.to(wide) * own - share * grad * output).sum(-1).mT.to(wide)
        dq, dk, dv = torch.autograd.grad((own, own_lse), (q, k, v), (d_own, d_lse))
    return dq, dk, dv


# torch.compile cannot trace `autograd.grad`, so there it runs inside a custom op.
@torch.library.custom_op(
    "accel::xformers_backward",
    mutates_args=(),
    schema="(Tensor grad, Tensor output, Tensor lse, SymInt[] q_axes, SymInt[] k_axes, "
    f"bool shares_keys, {SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
def _gradients_op(*arguments: Any) -> Gradients:
    grad, output, lse, q_axes, k_axes, shares_keys, *flat = arguments
    with workspace.keeping_nothing():
        dq, dk, dv = _gradients(
            grad, output, lse, tuple(q_axes), tuple(k_axes), shares_keys, unflatten(flat)
        )
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


@_gradients_op.register_fake
def _gradient_shapes(*arguments: Any) -> Gradients:
    dq, dk, dv = (x.new_empty(x.shape) for x in arguments[6:9])
    return dq, dk, dv
