"""The small helpers of `xformers.ops` that programs import beside attention, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["RMSNorm", "index_select_cat", "scaled_index_add", "unbind"]


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unbind(dim)


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Adds `alpha * scaling * source[i]` to `input[index[i]]` in place, and returns `input`."""
    addend = source if scaling is None else source * scaling
    return input.index_add_(0, index, addend.to(input.dtype), alpha=alpha)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The chosen rows of every source, end to end in one axis."""
    pairs = zip(sources, indices, strict=True)
    return torch.cat([x.index_select(0, rows).reshape(-1) for x, rows in pairs])


class RMSNorm(torch.nn.RMSNorm):
    def __init__(self, dim: int, include_weight: bool = True, eps: float = 1e-6) -> None:
        super().__init__(dim, eps, elementwise_affine=include_weight)

    def increment_and_forward_(self, x: Tensor, y: Tensor) -> Tensor:
        """Adds y to x in place, and returns the normalised sum."""
        return self.forward(x.add_(y))
