"""flash-attn 2's separate forward and backward passes, from which ring attention is built.

They are private in flash-attn, but diffusers refuses a flash-attn that lacks them. A forward pass
runs outside autograd, and returns the output, the LSE, and placeholders for dropout's mask and
state. A backward pass writes these keys' share of the gradients, always summed in a fixed order,
and returns rowsum(dO O).
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel._calls.attention import AttentionCall
from accel.compat.flash_attn import _as_int, _terms, flash_attn_func, flash_attn_varlen_func
from accel.compat.xformers._backward import gradients

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]

_Optional = Tensor | None


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float | None, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: _Optional,
    return_softmax: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    _refuse_dropout(dropout_p or return_softmax)
    terms = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    return _forward(flash_attn_func, q, k, v, 0.0, *terms)


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float | None, causal: bool,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    alibi_slopes: _Optional = None, return_softmax: bool = False, block_table: _Optional = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    _refuse_dropout(dropout_p or return_softmax)
    layout = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    terms = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    return _forward(flash_attn_varlen_func, q, k, v, *layout, 0.0, *terms, block_table=block_table)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: _Optional,
    dk: _Optional, dv: _Optional, dropout_p: float, softmax_scale: float | None, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: _Optional,
    deterministic: bool, rng_state: _Optional = None,
) -> Tensor:  # fmt: skip
    _refuse_dropout(dropout_p)
    window = window_size_left, window_size_right
    options = _terms(softmax_scale, causal, window, softcap, alibi_slopes)
    return _backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options)


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: _Optional,
    dk: _Optional, dv: _Optional, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float | None, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: _Optional,
    deterministic: bool, rng_state: _Optional = None,
) -> Tensor:  # fmt: skip
    _refuse_dropout(dropout_p)
    window = window_size_left, window_size_right
    options = _terms(softmax_scale, causal, window, softcap, alibi_slopes)
    options.update(cu_seqlens_q=cu_seqlens_q, max_seqlen_q=_as_int(max_seqlen_q))
    options.update(cu_seqlens_k=cu_seqlens_k, max_seqlen_k=_as_int(max_seqlen_k))
    return _backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _forward(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    with torch.no_grad():
        out, lse, mask = function(*arguments, return_attn_probs=True, **options)
    return out, lse, mask, out.new_zeros(2, dtype=torch.int64)


def _backward(
    dout: Tensor, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, targets: Sequence[_Optional],
    options: dict[str, Any],
) -> Tensor:  # fmt: skip
    q_axes, k_axes = (tuple(x.shape[:-2]) for x in inputs[:2])
    if "cu_seqlens_q" in options:  # `gradients` takes packed tokens as a batch of one.
        inputs, lse = [x[None] for x in inputs], lse[None]
    q, k, v = inputs
    call = AttentionCall(q, k, v, return_lse=True, **options)
    found = gradients(dout, out, lse, q_axes, k_axes, False, call)
    with torch.no_grad():
        for target, gradient in zip(targets, found, strict=True):
            if target is not None:
                target.copy_(gradient.flatten(0, 1) if target.dim() == 3 else gradient)
        return (dout.float() * out.float()).sum(-1).mT


def _refuse_dropout(is_asked: float) -> None:
    if is_asked:
        raise NotImplementedError(
            "dropout_p, return_softmax: the separate passes have no dropout; flash_attn_func has"
        )
