"""Allocates a kernel's results at little host cost."""

import functools
import math
from collections.abc import Callable, Sequence

import torch


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def allocator(
    device: torch.device, shape: Sequence[int], dtype: torch.dtype
) -> Callable[[], torch.Tensor]:
    """A function that makes an empty contiguous tensor. The device must be current."""
    # torch.compile's private allocator skips the dispatcher, and takes a third of the time.
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    if direct := getattr(guards, f"_empty_strided_{device.type}", None):
        return functools.partial(direct, tuple(shape), contiguous_strides(shape), dtype)
    return functools.partial(torch.empty, shape, dtype=dtype, device=device)
