"""FlashAttention's derivatives, for autograd, forward-mode AD and the tracers.

Where `torch.compile` or `torch.func.linearize` must see a launch, it is inside a custom op. That is
slow on the host, and drops tangents silently, so they are taken off the inputs here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from accel._context import are_plain, in_dual_level, is_watched, refuse_tangents
from accel._problem import Problem, Result
from accel.op_builder import flash_kernels
from accel.op_builder.op_schema import SCHEMA, TENSORS, flatten, unflatten

_DIFFERENTIABLE = tuple(TENSORS.index(name) for name in ("q", "k", "v", "bias", "sinks"))


def new_seed(problem: Problem) -> Tensor | None:
    """Drawn on the device from torch's generator: with no sync, and anew at each replay."""
    return torch.randint(1 << 62, (), device=problem.q.device) if problem.dropout_p else None


def attend(problem: Problem) -> Result:
    out, lse = _forward(new_seed(problem), *flatten(problem))
    return out, lse if problem.return_lse else None


def attend_eagerly(problem: Problem) -> Result:
    if is_watched():
        return attend(problem)
    out, lse = _Eager.apply(new_seed(problem), *flatten(problem))  # type: ignore[no-untyped-call]
    return out, lse if problem.return_lse else None


def attend_duals(problem: Problem) -> Result:
    """For a call in which any of q, k and v may have a tangent."""
    (q, d_q), (k, d_k), (v, d_v) = (
        forward_ad.unpack_dual(x) if isinstance(x, Tensor) else (x, None) for x in problem[:3]
    )
    primal = Problem._make([q, k, v, *problem[3:]])
    results = _Dual.apply(d_q, d_k, d_v, new_seed(problem), *flatten(primal))  # type: ignore[no-untyped-call]
    out, lse = results[:2]
    if any(x is not None for x in (d_q, d_k, d_v)):
        out, lse = map(forward_ad.make_dual, results[:2], results[2:])
    return out, lse if problem.return_lse else None


@torch.library.custom_op(
    "accel::flash_forward", mutates_args=(), schema=f"(Tensor? seed, {SCHEMA}) -> (Tensor, Tensor)"
)
def _forward(seed: Tensor | None, *call: Any) -> tuple[Tensor, Tensor]:
    refuse_tangents()
    return flash_kernels.forward(unflatten(call), seed)


@_forward.register_fake
def _forward_shapes(seed: Tensor | None, *call: Any) -> tuple[Tensor, Tensor]:
    return flash_kernels.new_results(unflatten(call))


@torch.library.custom_op(
    "accel::flash_jvp",
    mutates_args=(),
    schema=f"(Tensor? d_q, Tensor? d_k, Tensor? d_v, Tensor? seed, {SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)
def _jvp(*arguments: Any) -> tuple[Tensor, ...]:
    return _launch_jvp(*arguments)


def _launch_jvp(*arguments: Any) -> tuple[Tensor, ...]:
    problem = unflatten(arguments[4:])
    tangents = [x if x is None else x.to(problem.q.dtype) for x in arguments[:3]]
    return flash_kernels.jvp(problem, arguments[3], tangents)


@_jvp.register_fake
def _jvp_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return *_forward_shapes(*arguments[3:]), *_forward_shapes(*arguments[3:])


@torch.library.custom_op(
    "accel::flash_backward",
    mutates_args=(),
    schema="(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool wants_bias, Tensor? seed, "
    f"{SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    return _launch_backward(*arguments)


def _launch_backward(*arguments: Any) -> tuple[Tensor, ...]:
    out, lse, d_out, d_lse, wants_bias, seed, *call = arguments
    gradients = flash_kernels.backward(
        unflatten(call), seed, (out, lse), d_out, d_lse, wants_bias=wants_bias
    )
    return tuple(out.new_empty(0) if x is None else x for x in gradients)


@_backward.register_fake
def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    out, wants_bias, problem = arguments[0], arguments[4], unflatten(arguments[6:])
    terms = problem.bias if wants_bias else None, problem.sinks
    others = (out.new_empty(0) if x is None else x.new_empty(x.shape) for x in terms)
    return *map(torch.empty_like, arguments[6:9]), *others


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> Any:
    raise RuntimeError(
        "accel's Triton attention has no second derivative. Detach its tangent or gradient, or "
        "pass backend='reference'"
    )


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    """`inputs` are the seed and the call."""
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[:2], *inputs[: 1 + len(TENSORS)])
    ctx.options, ctx.has_tangents = inputs[1 + len(TENSORS) :], len(output) > 2


def _gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    """For the seed and the call."""
    out, lse, seed, *tensors = ctx.saved_tensors
    wanted = ctx.needs_input_grad[-len(TENSORS) - len(ctx.options) :]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    has_tangents = in_dual_level() and (
        ctx.has_tangents
        or any(x is not None and forward_ad.unpack_dual(x)[1] is not None for x in (d_out, d_lse))
    )
    wants_bias = wanted[TENSORS.index("bias")]
    backward = _launch_backward if are_plain((d_out, d_lse)) else _backward
    found = backward(out, lse, d_out, d_lse, wants_bias, seed, *tensors, *ctx.options)
    if has_tangents:  # Those of the gradients are second derivatives, and must not pass for zero.
        found = tuple(forward_ad.make_dual(x, torch.full_like(x, torch.nan)) for x in found)
    by_position = dict(zip(_DIFFERENTIABLE, found, strict=True))
    return None, *(by_position.get(i) if is_wanted else None for i, is_wanted in enumerate(wanted))


_forward.register_autograd(_gradients, setup_context=_save)
_backward.register_autograd(_refuse_second_derivative)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, seed: Tensor | None, *call: Any) -> tuple[Tensor, Tensor]:
        results = flash_kernels.forward(unflatten(call), seed)
        _save(ctx, (seed, *call), results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return _gradients(ctx, *gradients)


class _Dual(torch.autograd.Function):
    """Unlike a custom op's own autograd, this can be applied under `torch.func.jvp`."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        if is_watched():
            return _jvp(*arguments)
        if any(x is not None for x in arguments[:3]):
            return _launch_jvp(*arguments)
        return flash_kernels.forward(unflatten(arguments[4:]), arguments[3])

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs[3:], output)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if any(x is not None for x in gradients[2:]):
            _refuse_second_derivative(ctx)
        return None, None, None, *_gradients(ctx, *gradients[:2])
