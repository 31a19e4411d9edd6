"""The op builders, by class name and by `NAME`."""

from __future__ import annotations

from accel.op_builder.builder import OpBuilder
from accel.op_builder.flash_attn import FlashAttentionBuilder
from accel.op_builder.kv_cache import KVCacheBuilder
from accel.op_builder.splitk_attn import SplitKAttentionBuilder

BUILDERS: tuple[type[OpBuilder], ...] = (
    SplitKAttentionBuilder,
    FlashAttentionBuilder,
    KVCacheBuilder,
)


def find_builder(name: str) -> type[OpBuilder]:
    for builder in BUILDERS:
        if name in (builder.__name__, builder.NAME):
            return builder
    known = ", ".join(f"{builder.__name__} ({builder.NAME})" for builder in BUILDERS)
    raise ValueError(f"op builder: expected one of {known}, got {name!r}")
