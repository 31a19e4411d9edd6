"""FlashAttention's derivatives, for autograd, forward-mode AD and the tracers.

`torch.compile` and `torch.func.linearize` see a launch only inside a custom op. A custom op is slow
on the host and silently drops tangents, so eager calls bypass it and tangents become arguments.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from accel._calls.attention import INPUTS, AttentionCall, Result, with_qkv
from accel._calls.schema import SCHEMA, flatten, unflatten
from accel._common.torch_state import are_plain, is_watched, refuse_tangents
from accel._quant.cache import data_of
from accel.kernels.fallback.dropout import new_seed
from accel.kernels.fallback.steps import Tensors
from . import flash_run, second_order

_DIFFERENTIABLE = tuple(INPUTS.index(name) for name in ("q", "k", "v", "bias", "sinks"))


def attend(call: AttentionCall) -> Result:
    out, lse = _forward(new_seed(call), *flatten(call))
    return out, lse if call.return_lse else None


def attend_eagerly(forward: Callable[..., tuple[Tensor, Tensor]], call: AttentionCall) -> Result:
    """`forward` is the plan's own launch, which takes the call and the seed."""
    if is_watched():
        return attend(call)
    run = functools.partial(forward, call)
    out, lse = _Eager.apply(run, new_seed(call), *flatten(call))  # type: ignore[no-untyped-call]
    return out, lse if call.return_lse else None


def attend_duals(call: AttentionCall) -> Result:
    """Attention under forward-mode AD, where any of q, k and v may have a tangent."""
    (q, d_q), (k, d_k), (v, d_v) = (
        forward_ad.unpack_dual(x) if isinstance(x, Tensor) else (x, None)
        for x in (call.q, call.k, call.v)
    )
    primal, seed, moving = with_qkv(call, cast(Tensor, q), k, v), new_seed(call), (d_q, d_k, d_v)
    out, lse, *tangents = _Dual.apply(call.tensors[:3], *moving, seed, *flatten(primal))  # type: ignore[no-untyped-call]
    if any(x is not None for x in moving):
        found = second_order.tangents(primal, seed, moving, tangents)
        out, lse = map(forward_ad.make_dual, (out, lse), found)
    return out, lse if call.return_lse else None


@torch.library.custom_op(
    "accel::flash_forward", mutates_args=(), schema=f"(Tensor? seed, {SCHEMA}) -> (Tensor, Tensor)"
)
def _forward(seed: Tensor | None, *flat: Any) -> tuple[Tensor, Tensor]:
    refuse_tangents()
    return flash_run.forward(unflatten(flat), seed)


@_forward.register_fake
def _forward_shapes(seed: Tensor | None, *flat: Any) -> tuple[Tensor, Tensor]:
    return flash_run.new_results(unflatten(flat))


def _launch_jvp(d_q: Any, d_k: Any, d_v: Any, seed: Any, *flat: Any) -> tuple[Tensor, ...]:
    call = unflatten(flat)
    tangents = [x if x is None else x.to(call.q.dtype) for x in (d_q, d_k, d_v)]
    return flash_run.jvp(call, seed, tangents)


_jvp = torch.library.custom_op(
    "accel::flash_jvp",
    _launch_jvp,
    mutates_args=(),
    schema=f"(Tensor? d_q, Tensor? d_k, Tensor? d_v, Tensor? seed, {SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)


@_jvp.register_fake
def _jvp_shapes(d_q: Any, d_k: Any, d_v: Any, seed: Any, *flat: Any) -> tuple[Tensor, ...]:
    return *_forward_shapes(seed, *flat), *_forward_shapes(seed, *flat)


def _launch_backward(*arguments: Any) -> tuple[Tensor, ...]:
    out, lse, d_out, d_lse, wants_bias, seed, *flat = arguments
    call = unflatten(flat)
    gradients = flash_run.backward(call, seed, (out, lse), d_out, d_lse, wants_bias=wants_bias)
    return tuple(out.new_empty(0) if x is None else x for x in gradients)


_backward = torch.library.custom_op(
    "accel::flash_backward",
    _launch_backward,
    mutates_args=(),
    schema="(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool wants_bias, Tensor? seed, "
    f"{SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)


@_backward.register_fake
def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    out, _lse, _d_out, _d_lse, wants_bias, _seed, *flat = arguments
    call = unflatten(flat)
    terms = call.bias if wants_bias else None, call.sinks
    others = (out.new_empty(0) if x is None else x.new_empty(x.shape) for x in terms)
    return *(torch.empty_like(data_of(x)) for x in (call.q, call.k, call.v)), *others


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    """`inputs` are the seed, then the flattened call."""
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[:2], *inputs[: 1 + len(INPUTS)])
    ctx.options = inputs[1 + len(INPUTS) :]


def _gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    """One gradient, or None, for the seed and for each argument of the flattened call."""
    out, lse, seed, *tensors = ctx.saved_tensors
    flat = (*tensors, *ctx.options)
    wanted = ctx.needs_input_grad[-len(flat) :][: len(INPUTS)]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    backward = _launch_backward if are_plain((d_out, d_lse)) else _backward
    with torch.no_grad():
        values = backward(out, lse, d_out, d_lse, wanted[INPUTS.index("bias")], seed, *flat)
    by_position = dict(zip(_DIFFERENTIABLE, values, strict=True))
    found: Tensors = [by_position.get(i) if wanted[i] else None for i in range(len(INPUTS))]
    if second_order.is_possible():
        found = second_order.gradients(unflatten(flat), seed, (d_out, d_lse), found)
    return None, *found, *[None] * len(ctx.options)


_forward.register_autograd(_gradients, setup_context=_save)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], seed: Tensor | None, *flat: Any) -> Any:
        results = run(seed)
        _save(ctx, (seed, *flat), results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, *_gradients(ctx, *gradients)


class _Dual(torch.autograd.Function):
    """Attention with explicit tangents. Unlike a custom op, it works under `torch.func.jvp`.

    The results' tangents get their own node, so that detaching them frees the inputs' tangents.
    """

    @staticmethod
    def forward(_duals: Any, d_q: Any, d_k: Any, d_v: Any, seed: Tensor | None, *flat: Any) -> Any:
        if is_watched():
            return _jvp(d_q, d_k, d_v, seed, *flat)
        if any(x is not None for x in (d_q, d_k, d_v)):
            return _launch_jvp(d_q, d_k, d_v, seed, *flat)
        return flash_run.forward(unflatten(flat), seed)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        duals, _d_q, _d_k, _d_v, seed, *flat = inputs
        # A gradient's tangent needs those of q, k and v. Saved duals lose them with their level.
        _save(ctx, (seed, *duals, *flat[3:]), output)
        ctx.mark_non_differentiable(*output[2:])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, None, None, None, *_gradients(ctx, *gradients[:2])
