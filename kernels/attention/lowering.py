"""Turns an attention call into kernel constants and arguments, for split-K and FlashAttention."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from accel._calls.attention import INPUTS, AttentionCall, AttentionSpec
from accel._platform.device import Device
from accel._quant.cache import parts_of
from accel._tuning.config import MIN_TILE, Config
from ..quant import storage
from ..runtime.layout import element_layout
from ..runtime.operands import Layouts
from ..runtime.sizes import MAX_LENGTH
from .arguments import FLOAT_TERMS, OPEN_WINDOW, Part, Sizes, Terms, Tiles, row_copies

SIZE_TYPES = Sizes._make(["i32"] * len(Sizes._fields))


def layouts_of(call: AttentionCall, spec: AttentionSpec) -> Layouts:
    layouts = {"q": element_layout(call.q)}
    for name, cache, encoding in ("k", call.k, spec.k_encoding), ("v", call.v, spec.v_encoding):
        data, scales, _ = parts_of(cache)
        layouts[name] = storage.cache_layout(data, encoding)
        if scales is not None and encoding is not None:
            layouts[f"{name}_scales"] = storage.scale_layout(scales, encoding)
    return layouts


def inputs_of(call: AttentionCall) -> dict[str, Tensor | None]:
    return dict(zip(INPUTS, call.tensors, strict=True))


def tiles_of(
    call: AttentionCall,
    spec: AttentionSpec,
    layouts: Layouts,
    rows: int,
    config: Config,
    device: Device,
) -> Tiles:
    """The constants for a kernel that loads V separately from K. See also `sharing_v`."""
    describe = partial(storage.describe_cache, dtype=spec.dtype, device=device)
    k = describe(spec.head_dim, spec.k_encoding, layouts["k"], layouts.get("k_scales"))
    v = describe(spec.value_dim, spec.v_encoding, layouts["v"], layouts.get("v_scales"))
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
        transposed=False,
        block_n=config.block_n,
        page_size=spec.page_size,
        page_run=math.gcd(spec.page_size, config.block_n // 2) if starts_at_zero else 1,
        q_vector=layouts["q"].vector,
    )


def shortest_sum(tiles: Tiles) -> int:
    """The fewest terms in a dot product of a forward pass."""
    k = tiles.k
    return min(tiles.block_n, min(filter(None, (k.block, k.tail, tiles.block_k))) // k.planes)


def sharing_v(tiles: Tiles, call: AttentionCall, layouts: Layouts) -> Tiles:
    """If V is a prefix of K, loads it once, as K's block. K's tail must not exceed that block."""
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


def terms_of(call: AttentionCall, spec: AttentionSpec, part: Part) -> Terms:
    window = (OPEN_WINDOW if s is None else min(s, OPEN_WINDOW) for s in (spec.left, spec.right))
    bottom_right = int(call.align == "bottom_right")
    given = {name: getattr(call, name) for name in FLOAT_TERMS} | {"scale": spec.scale}
    floats = (x if x is None else float(x) for x in given.values())
    return Terms(*floats, *window, bottom_right, *part)


def scalar_types(scalars: Any) -> Any:
    """The declared types of a named tuple of numbers, some of which may be absent."""
    types = (x if x is None else "fp32" if isinstance(x, float) else "i32" for x in scalars)
    return scalars._make(types)
