"""What the attention kernels' launchers share: from a call to constants and arguments."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from accel._calls.attention import INPUTS, AttentionCall, AttentionSpec
from accel._platform.device import Device
from accel._quant.kv import parts_of
from accel._tuning.config import MIN_TILE, Config
from ..quant import storage
from ..runtime.layout import element_layout
from ..runtime.operands import Layouts
from ..runtime.sizes import MAX_LENGTH
from .arguments import FLOAT_TERMS, OPEN_WINDOW, Sizes, Terms, Tiles, row_copies

SIZE_TYPES = Sizes._make(["i32"] * len(Sizes._fields))


def layouts_of(call: AttentionCall, spec: AttentionSpec) -> dict[str, Any]:
    (k, k_scales, _), (v, v_scales, _) = parts_of(call.k), parts_of(call.v)
    return {
        "q": element_layout(call.q),
        "k": storage.cache_layout(k, spec.k_encoding),
        "v": storage.cache_layout(v, spec.v_encoding),
        "k_scales": storage.scale_layout(k_scales, spec.k_encoding),
        "v_scales": storage.scale_layout(v_scales, spec.v_encoding),
    }


def inputs_of(call: AttentionCall) -> dict[str, Tensor | None]:
    return dict(zip(INPUTS, call.tensors, strict=True))


def tiles_of(
    call: AttentionCall,
    spec: AttentionSpec,
    layouts: Mapping[str, Any],
    rows: int,
    config: Config,
    device: Device,
) -> Tiles:
    """For a kernel that reads V by itself."""
    k, v = (
        storage.describe_cache(
            dim, encoding, layouts[name], layouts[f"{name}_scales"], spec.dtype, device
        )
        for name, dim, encoding in (
            ("k", spec.head_dim, spec.k_encoding),
            ("v", spec.value_dim, spec.v_encoding),
        )
    )
    starts_at_zero, copies = spec.left is None and not spec.uses("kv_starts"), row_copies(spec)
    return Tiles(
        group=spec.group,
        k=k,
        v=v,
        v_in_k=False,
        block_k=0 if config.block_k >= spec.head_dim else max(config.block_k, MIN_TILE * k.planes),
        rows=rows,
        copies=copies,
        block_m=max(MIN_TILE, rows * copies),
        block_n=config.block_n,
        page_size=spec.page_size,
        page_run=math.gcd(spec.page_size, config.block_n // 2) if starts_at_zero else 1,
        q_vector=layouts["q"].vector,
    )


def sharing_v(tiles: Tiles, call: AttentionCall, layouts: Layouts) -> Tiles:
    """If V is the start of K, makes it K's block. K's tail must then be no wider."""
    k, v = tiles.k, tiles.v
    can_share = not tiles.block_k and layouts["k"] == layouts["v"] and 2 * v.block >= k.dim
    if not can_share or not storage.starts_with(call.k, call.v):
        return tiles
    k = replace(k, block=v.block, tail=storage.tail_of(k.dim, v.block, k.planes))
    return replace(tiles, k=k, v_in_k=True)


def sizes_of(spec: AttentionSpec) -> Sizes:
    return Sizes(
        batch=spec.batch,
        queries=spec.queries,
        slots=spec.slots if spec.max_keys and spec.max_queries else 0,
        pages=spec.pages,
        kv_heads=spec.kv_heads,
        max_queries=min(max(spec.max_queries, 1), MAX_LENGTH),
        max_keys=min(max(spec.max_keys, 1), MAX_LENGTH),
    )


def terms_of(call: AttentionCall, spec: AttentionSpec) -> Terms:
    left, right = (
        OPEN_WINDOW if s is None else min(s, OPEN_WINDOW) for s in (spec.left, spec.right)
    )
    bottom_right = int(call.align == "bottom_right")
    given = {name: getattr(call, name) for name in FLOAT_TERMS} | {"scale": spec.scale}
    return Terms(*(x if x is None else float(x) for x in given.values()), left, right, bottom_right)


def scalar_types(scalars: Any) -> Any:
    """The declared types of a named tuple of numbers, some of which may be absent."""
    return scalars._make(
        x if x is None else "fp32" if isinstance(x, float) else "i32" for x in scalars
    )
