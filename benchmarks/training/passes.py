"""The passes that are timed through an attention function, and the tables that report them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes and returns `[batch, length, heads, dim]`."""
Thunk = Callable[[], Sequence[Tensor]]


def heads_first(attend: Attend) -> Attend:
    return lambda *tensors: attend(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)


def forward(attend: Attend, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return [attend(*tensors)]


def gradients(attend: Attend, tensors: Sequence[Tensor], upstream: Tensor) -> Sequence[Tensor]:
    return torch.autograd.grad(attend(*tensors), tensors, upstream)


def dual(attend: Attend, primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> Sequence[Any]:
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(attend(*map(forward_ad.make_dual, primals, tangents))))


def penalty(attend: Attend, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The gradients of the squared norm of a loss's gradients."""
    first = torch.autograd.grad(attend(*tensors).square().sum(), tensors, create_graph=True)
    return torch.autograd.grad([x.square().sum() for x in first], tensors)


def check(name: str, found: Sequence[Tensor], expected: Sequence[Tensor], limit: float) -> None:
    for a, b in zip(found, expected, strict=True):
        if not (error := float((a - b).norm() / b.norm())) < limit:
            raise ArithmeticError(f"{name} is off by {error:.2g}")


def line(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*titles: str) -> None:
    print()
    line(*titles)
    print("|---" * len(titles) + "|")
