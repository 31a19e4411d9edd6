"""Checks the arguments of `merge`, and sends it to Triton or to torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel._common.checks import FLOATS, check_shape, check_tensor
from accel._common.torch_state import (
    GRADIENTS,
    are_plain,
    context_needs,
    is_watched,
    refuse_tangents,
)
from accel._platform.device import describe
from accel.kernels.fallback import reference
from ..common.choice import KernelOption, bind_kernel, choose_while_tracing, unsupported

Pair = tuple[Tensor, Tensor]
Partials = Tensor | Sequence[Tensor]

_MAX_DIM = 4096


def merge(outs: Partials, lses: Partials, backend: str | None) -> tuple[Tensor, Tensor]:
    outs, lses = _stacked("outs", outs), _stacked("lses", lses)
    check_tensor("outs", outs, FLOATS, outs)
    check_tensor("lses", lses, (torch.float32, torch.float64), outs)
    if outs.dim() not in (4, 5) or outs.shape[0] == 0:
        raise ValueError(
            "outs: expected one or more parts of [batch, queries, heads, dim] or "
            f"[total_queries, heads, dim], got {list(outs.shape)} when stacked"
        )
    batch = [("batch", outs.shape[1])] if outs.dim() == 5 else []
    rows = ("heads", outs.shape[-2]), ("queries", outs.shape[-3])
    check_shape("lses", lses, ("parts", outs.shape[0]), *batch, *rows)
    if torch.compiler.is_compiling() or is_watched():
        limits = {"triton": _limits(outs, lses)}
        name = choose_while_tracing(backend, outs, limits, slower=["triton"])
        return _merge_op(outs, lses) if name == "triton" else reference.merge(outs, lses)

    device = describe(outs.device)
    kernel = KernelOption(lambda: _limits(outs, lses), lambda: _bind(outs, lses))
    run = bind_kernel(backend, device, triton=kernel)
    if run is None:
        return reference.merge(outs, lses)
    merged: Pair = _merge_op(outs, lses) if context_needs((outs, lses)) else run((outs, lses))
    return merged


@torch.library.custom_op("accel::merge", mutates_args=())
def _merge_op(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    refuse_tangents()
    return _bind(outs, lses)((outs, lses))


@_merge_op.register_fake
def _merged_shapes(outs: Tensor, lses: Tensor) -> Pair:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])


def _gradients(ctx: Any, *gradients: Tensor) -> Any:
    outs, lses, *merged = ctx.saved_tensors
    if not are_plain(gradients):  # For example in a second derivative, which torch can compute.
        return torch.func.vjp(reference.merge, outs, lses)[1](gradients)
    return _bind(outs, lses, backward=True)((outs, lses, *merged, *gradients))


_merge_op.register_autograd(
    _gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output)
)


def _bind(
    outs: Tensor, lses: Tensor, *, backward: bool = False
) -> Callable[[Sequence[Tensor]], Pair]:
    from accel.kernels.attention import merge as kernel

    return kernel.bind(outs, lses, backward=backward)


def _limits(outs: Tensor, lses: Tensor) -> list[str]:
    needs = [need for need in context_needs((outs, lses)) if need != GRADIENTS]
    reasons = unsupported(needs, (outs.dtype, lses.dtype))
    if outs.shape[-1] > _MAX_DIM:
        reasons.append(f"does not support head sizes over {_MAX_DIM}")
    return reasons


def _stacked(name: str, parts: Partials) -> Tensor:
    if isinstance(parts, Tensor):
        return parts
    if not isinstance(parts, (list, tuple)):
        raise TypeError(f"{name}: expected a tensor or a list of them, got {type(parts).__name__}")
    if not parts:
        raise ValueError(f"{name}: expected at least one part, got none")
    first = parts[0]
    check_tensor(f"{name}[0]", first, FLOATS, first)
    for index, part in enumerate(parts):
        check_tensor(f"{name}[{index}]", part, (first.dtype,), first)
        if part.shape != first.shape:
            expected, found = list(first.shape), list(part.shape)
            raise ValueError(f"{name}[{index}]: expected shape {expected}, got {found}")
    return torch.stack(parts)
