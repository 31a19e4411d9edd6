"""What a call needs beyond its options, which a kernel on raw memory would silently drop."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

GRADIENTS = "gradients"
TRANSFORMS = "torch.func transforms and forward-mode AD"
SUBCLASSES = "tensor subclasses, lazy negation and torch.jit.trace"


def transforms_active() -> bool:
    # Torch has no public way to ask. The tests hold these names to each supported release.
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def context_needs(tensors: Sequence[torch.Tensor | None]) -> tuple[str, ...]:
    given = [t for t in tensors if t is not None]
    needs = []
    if torch.is_grad_enabled() and any(t.requires_grad for t in given):
        needs.append(GRADIENTS)
    if transforms_active():
        needs.append(TRANSFORMS)
    if not torch.compiler.is_compiling() and (
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or any(type(t) not in (torch.Tensor, torch.nn.Parameter) or t.is_neg() for t in given)
    ):
        needs.append(SUBCLASSES)
    return tuple(needs)
