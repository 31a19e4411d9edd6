"""Makes a kernel's gradients and tangents differentiable, by blockwise torch operations.

The kernel's values are kept. The fall-back runs only if one of their derivatives is asked for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from accel._calls.attention import INPUTS, AttentionCall, AttentionSpec, with_qkv
from accel._calls.validate import validate
from accel._common.torch_state import GRADIENTS, in_dual_level, may_record_as_one
from accel.kernels.fallback import reference
from accel.kernels.fallback.attention import as_blockwise
from accel.kernels.fallback.blockwise import Blockwise
from accel.kernels.fallback.steps import Tensors
from accel.kernels.fallback.tiles import knows_lengths


def notes(spec: AttentionSpec) -> list[str]:
    return ["second derivatives use blockwise torch operations"] * spec.uses(GRADIENTS)


def is_possible() -> bool:
    """Whether the gradients of the running backward pass may be differentiated."""
    return torch.is_grad_enabled() or in_dual_level()


def gradients(
    call: AttentionCall, seed: Tensor | None, cotangents: Tensors, known: Tensors
) -> Tensors:
    """`known` has a gradient or None for each of `call.tensors`, given those of (out, lse)."""
    inputs, known = (*call.tensors, seed), (*known, None)
    gradient = _in_blocks(call).gradient(inputs, [x is not None for x in known])
    return gradient.apply((*inputs, *cotangents), known)[:-1]


def tangents(
    call: AttentionCall, seed: Tensor | None, of_qkv: Tensors, known: Sequence[Tensor]
) -> Tensors:
    """`known` are the tangents of the output and the LSE."""
    inputs = (*call.tensors, seed)
    given = (*inputs, *of_qkv, *[None] * (len(inputs) - len(of_qkv)))
    return _in_blocks(call).tangent().apply(given, known) if may_record_as_one(given) else known


def _in_blocks(call: AttentionCall) -> Blockwise:
    call = call._replace(return_lse=True)
    spec = validate(call)
    return as_blockwise(call, spec, reference.attend, on_host=knows_lengths(spec, call.q.is_cpu))


def through(kernel: Callable[[AttentionCall], Tensor], call: AttentionCall) -> Tensor:
    """Runs one of torch's kernels, whose own backward pass has no derivatives.

    The call's only tensors are q, k and v. A node before the kernel's makes their gradients
    differentiable. That takes the output's cotangent, which a node after the kernel's sends back
    as the gradient of an unused tensor, the `courier`.
    """
    q, k, v, courier = _Before.apply(call.options, call.q, call.k, call.v)  # type: ignore[no-untyped-call]
    out: Tensor = _After.apply(kernel(with_qkv(call, q, k, v)), courier)  # type: ignore[no-untyped-call]
    return out


class _Before(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor) -> Any:
        ctx.options = options
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(q, k, v)
        courier = q.new_empty(()).expand(*q.shape[:-1], v.shape[-1])
        return q.detach(), k.detach(), v.detach(), courier

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        *found, d_out = given
        if d_out is None:
            return None, *found
        known = [
            x if is_wanted else None
            for x, is_wanted in zip(found, ctx.needs_input_grad[1:], strict=True)
        ]
        known += [None] * (len(INPUTS) - len(known))
        call = AttentionCall(*ctx.saved_tensors, **ctx.options)
        return None, *gradients(call, None, (d_out, None), known)[:3]


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, _courier: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        return (forward_ad.unpack_dual(d_out).primal, d_out) if is_possible() else (d_out, None)
