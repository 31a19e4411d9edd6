"""The op builders, accel's own and those of plug-ins, by class name and by `NAME`."""

import inspect
from typing import Any

from accel._platform.plugins import EntryPoints, Plugin, check_subclass
from .builder import OpBuilder

# The same as pyproject.toml's entry points, which a bare checkout does not have installed.
BUILT_IN = {
    "splitk_attn": "accel.op_builder.splitk_attn:SplitKAttentionBuilder",
    "flash_attn": "accel.op_builder.flash_attn:FlashAttentionBuilder",
    "kv_cache": "accel.op_builder.kv_cache:KVCacheBuilder",
    "scaled_matmul": "accel.op_builder.scaled_matmul:ScaledMatmulBuilder",
}


def _check(name: str, found: Any) -> None:
    check_subclass(found, "OpBuilder")
    if inspect.isabstract(found):
        raise TypeError(f"it does not define {', '.join(sorted(found.__abstractmethods__))}")
    if not name.isidentifier() or not isinstance(getattr(found, "BUILD_VAR", ""), str):
        raise ValueError("expected an identifier for its name, and a str for BUILD_VAR")
    if (own := getattr(found, "NAME", None)) != name:
        raise ValueError(f"NAME: expected the entry point's name {name!r}, got {own!r}")


OP_BUILDERS = EntryPoints("accel.op_builders", _check, BUILT_IN, has_class_names=True)


def find_plugin(name: str) -> Plugin:
    """Finds a builder's entry without importing it. A built-in op needs no package metadata."""

    def named(plugins: list[Plugin]) -> list[Plugin]:
        return [plugin for plugin in plugins if name in (plugin.name, plugin.class_name)]

    if found := named(OP_BUILDERS.built_in) or named(OP_BUILDERS.plugins):
        return min(found, key=lambda plugin: plugin.fault is not None)
    known = ", ".join(f"{x.class_name} ({x.name})" for x in OP_BUILDERS.plugins if not x.fault)
    raise ValueError(f"op builder: expected one of {known}, got {name!r}")


def find_builder(name: str) -> type[OpBuilder]:
    builder: type[OpBuilder] = find_plugin(name).load()
    return builder
