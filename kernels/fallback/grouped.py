"""The grouped matmul in plain torch: the dense fall-back, applied to each expert's rows.

With `on_host`, Python reads the offsets. Otherwise nothing does, as that would sync a GPU and
fail under a transform.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from accel._calls.matmul import MatmulCall, MatmulSpec
from ..runtime.sizes import cdiv, most_tiles
from . import matmul
from .blockwise import accumulator
from .matmul import Dequantizer

Expert = int | Tensor
"""An expert's number: an int, or a tensor of shape `[1]`."""
Product = Callable[[Tensor, Expert], Tensor]
"""Multiplies rows that all belong to one expert."""


def multiply(call: MatmulCall, spec: MatmulSpec, dequantizer: Dequantizer, on_host: bool) -> Tensor:
    def product(x: Tensor, expert: Expert) -> Tensor:
        return matmul.multiply(*_dense(call, spec, x, expert), dequantizer)

    assert call.offsets is not None
    return (_by_expert if on_host else _by_tile)(call.x, call.offsets, product, spec.n)


def gradient_of_x(
    d_out: Tensor, call: MatmulCall, spec: MatmulSpec, dequantizer: Dequantizer, on_host: bool
) -> Tensor:
    def product(d_out: Tensor, expert: Expert) -> Tensor:
        return matmul.gradient_of_x(d_out, *_dense(call, spec, d_out, expert), dequantizer)

    assert call.offsets is not None
    return (_by_expert if on_host else _by_tile)(d_out, call.offsets, product, spec.k)


def sum_by_expert(x: Tensor, offsets: Tensor) -> Tensor:
    """The sum of each expert's rows, in fp32 or wider."""
    dtype = accumulator(x.dtype)
    sums = x.new_zeros((offsets.shape[0] + 1, x.shape[1]), dtype=dtype)
    return sums.index_add(0, _expert_of_each(x.shape[0], offsets), x.to(dtype))[:-1]


def _expert_of_each(rows: int, ends: Tensor) -> Tensor:
    """A row after the last end gets the number after the last expert's."""
    return torch.searchsorted(ends.contiguous(), torch.arange(rows, device=ends.device), right=True)


def _dense(
    call: MatmulCall, spec: MatmulSpec, x: Tensor, expert: Expert
) -> tuple[MatmulCall, MatmulSpec]:
    def own(parts: Tensor) -> Tensor:
        return parts[expert] if isinstance(expert, int) else parts.index_select(0, expert)[0]

    bias = None if call.bias is None else own(call.bias)
    options = call.x_format, call.w_format, call.out_dtype, call.backend
    dense = MatmulCall(x, None, own(call.w), own(call.w_scales), bias, None, *options)
    return dense, replace(spec, rows=(x.shape[0],), experts=0, offsets_dtype=None)


def _by_expert(x: Tensor, offsets: Tensor, product: Product, width: int) -> Tensor:
    out = x.new_zeros((len(x), width))
    for expert, (start, end) in enumerate(pairwise([0, *offsets.tolist()])):
        if start < end:
            out[start:end] = product(x[start:end], expert)
    return out


def _by_tile(x: Tensor, offsets: Tensor, product: Product, width: int) -> Tensor:
    """Pads each expert's rows to whole tiles of the mean size, which about doubles the work."""
    rows, experts = x.shape[0], offsets.shape[0]
    height = max(cdiv(rows, experts), 1)
    tiles = most_tiles(rows, experts, height)
    bounds = torch.nn.functional.pad(offsets.long().clamp(0, rows).cummax(0).values, (1, 0))
    tile_bounds = torch.nn.functional.pad(
        ((bounds.diff() + height - 1) // height).cumsum(0), (1, 0)
    )

    # The rows that have no expert share one slot after the last tile.
    expert, spare = _expert_of_each(rows, bounds[1:]), tiles * height
    slot = torch.arange(rows, device=x.device) + (tile_bounds * height - bounds)[expert]
    slot = torch.where(expert < experts, slot, spare)
    padded = x.new_zeros((spare + 1, x.shape[1])).index_copy(0, slot, x).split(height)

    # A tile that is left over repeats the last expert in use, so no other's weights are read.
    owner = _expert_of_each(tiles, tile_bounds[1:])
    owner = owner.minimum((tile_bounds[1:] < tile_bounds[-1]).sum())
    products = [product(padded[tile], owner[tile : tile + 1]) for tile in range(tiles)]
    return torch.cat([*products, x.new_zeros((1, width))])[slot]
