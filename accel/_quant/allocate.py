"""Makes empty caches, laid out as the kernels read them fastest."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accel._common.checks import check_count
from .formats import check_groups, check_head_size, find_format, scales_per_group
from .kv import QuantizedKV, assemble

Scale = str | float | Tensor
DeviceLike = torch.device | str | int | None


def check_cache_shape(name: str, shape: Sequence[int]) -> None:
    if not isinstance(shape, (tuple, list)) or len(shape) not in (3, 4):
        raise ValueError(
            f"{name}: expected [batch or pages, slots, heads, dim] or [tokens, heads, dim], "
            f"got {shape}"
        )
    for size in shape:
        check_count(name, size, 0)


def allocate(
    name: str,
    shape: Sequence[int],
    format: str,
    groups: int,
    scale: Scale,
    device: DeviceLike,
    make: Callable[..., Tensor],
) -> QuantizedKV:
    """`make` is `torch.zeros` or `torch.empty`. Errors in `shape` name the argument `name`."""
    found = find_format(format)
    check_cache_shape(name, shape)
    check_groups(found, groups)
    *outer, tokens, heads, dim = shape
    check_head_size(name, found, dim, groups)

    def rows(width: int, dtype: torch.dtype) -> Tensor:
        # Store head-major, since a program reads one head: a token's codes are a short row, and
        # its scales are far smaller than a memory sector.
        return make((*outer, heads, tokens, width), dtype=dtype, device=device).transpose(-2, -3)

    is_per_token = isinstance(scale, str) and scale == "token"
    if torch.float32 not in found.scale_dtypes and not is_per_token:
        raise ValueError(f"scale: expected 'token' for {format}, whose groups have their own")
    has_many_axes = isinstance(scale, Tensor) and scale.dim() > 1
    if not is_per_token and (isinstance(scale, str) or scale is None or has_many_axes):
        raise ValueError(f"scale: expected 'token', a number or one for each head, got {scale!r}")
    data = rows(dim // found.per_byte, found.dtype)
    if not isinstance(scale, str):
        cache = QuantizedKV(data, scale, format)
        if isinstance(scale, Tensor) and scale.is_cpu and not torch.compiler.is_compiling():
            values = scale.flatten().tolist()
            if not all(0 < x < torch.inf for x in values):
                raise ValueError(f"scale: expected positive, finite numbers, got {scale}")
        return cache
    dtype, count = found.scale_dtypes[0], dim // found.group_size if found.group_size else groups
    return assemble(data, rows(count * scales_per_group(dtype), dtype), format)


def measured_scale(x: Tensor, format: str, per: str) -> Tensor:
    """max(|finite x|) / the format's largest code, per "head" or over the whole "tensor"."""
    sizes = x.detach().abs().nan_to_num(0.0, 0.0).movedim(-2, 0)
    if sizes.numel() == 0:
        return x.new_ones((), dtype=torch.float32)
    largest = sizes.amax(tuple(range(int(per == "head"), x.dim()))).float()
    return (largest.clamp(max=2.0**126) / find_format(format).largest).clamp(min=2.0**-126)
