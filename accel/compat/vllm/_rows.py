"""K and V as views of vLLM's cache, which is `[pages, kv_heads, page_size, row]`.

A row holds one head of one token: K and then V. In accel's own formats, K's scales and V's scales
follow, and the row is padded so that every row's codes are aligned for the kernels' widest loads.
Such rows straddle cache lines. So where a token's rows are adjacent, they can be regrouped: the K
of all its heads, then their V, and then the scales.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import accel
from accel._quant.cache import Cache
from accel._quant.formats import Format, check_head_size, find_format, scales_per_group

_ALIGNMENT = 16


class QuantizedRows(NamedTuple):
    """The rows of one of accel's formats, whose scales belong to each token."""

    format: Format
    groups: int

    def _widths(self, k_dim: int, v_dim: int) -> list[int]:
        """The bytes of K's codes, V's codes, K's scales, V's scales and the padding."""
        for dim in (k_dim, v_dim):
            check_head_size("--kv-cache-dtype", self.format, dim, self.groups)
        dtype = self.format.scale_dtypes[0]
        scales = self.groups * scales_per_group(dtype) * dtype.itemsize
        widths = [k_dim // self.format.per_byte, v_dim // self.format.per_byte, scales, scales]
        return [*widths, -sum(widths) % _ALIGNMENT]

    def row_bytes(self, k_dim: int, v_dim: int) -> int:
        return sum(self._widths(k_dim, v_dim))

    def views(
        self, cache: Tensor, k_dim: int, v_dim: int, may_regroup: bool
    ) -> tuple[Cache, Cache]:
        rows, widths = cache.transpose(1, 2).view(torch.uint8), self._widths(k_dim, v_dim)
        heads, parts = rows.shape[2], rows.split(widths, -1)
        if may_regroup and rows.stride(2) == sum(widths):
            runs = rows.flatten(2).split([heads * width for width in widths], -1)
            parts = tuple(x.view(part.shape) for x, part in zip(runs, parts, strict=True))
        k, v, k_scales, v_scales, _ = parts
        dtype, name = self.format.scale_dtypes[0], self.format.name
        return (
            accel.QuantizedKV(k, k_scales.view(dtype), name),
            accel.QuantizedKV(v, v_scales.view(dtype), name),
        )


# With four groups, int4 has about half the error of one group, for a sixth more bytes.
OWN_ROWS = QuantizedRows(find_format("int8"), 1), QuantizedRows(find_format("int4"), 4)


def plain_views(cache: Tensor, k_dim: int, v_dim: int) -> tuple[Tensor, Tensor]:
    k, v = cache.transpose(1, 2).split([k_dim, v_dim], -1)
    return k, v
