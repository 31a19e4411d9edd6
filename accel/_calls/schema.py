"""An attention call as the flat arguments of a custom op."""

from collections.abc import Sequence
from typing import Any

import torch

from accel._quant.cache import format_of, from_parts
from .attention import INPUTS, SCALAR_TYPES, AttentionCall, tensors_of
from .validate import window_sides

_SCHEMA_TYPES = {
    bool: "bool", float: "float", str: "str", float | None: "float?", int | None: "SymInt?",
    str | None: "str?", torch.dtype | None: "ScalarType?",
}  # fmt: skip
# A schema has no type for a window, so its two sides are separate arguments.
_SCALARS = tuple(name for name in SCALAR_TYPES if name != "window")
SCHEMA = ", ".join([
    *(f"Tensor{'?' * (name not in ('q', 'k', 'v'))} {name}" for name in INPUTS),
    "str? k_format, str? v_format, SymInt? left, SymInt? right",
    *(f"{_SCHEMA_TYPES[SCALAR_TYPES[name]]} {name}" for name in _SCALARS),
])  # fmt: skip


def flatten(call: AttentionCall) -> tuple[Any, ...]:
    formats, scalars = (format_of(call.k), format_of(call.v)), [getattr(call, x) for x in _SCALARS]
    return *tensors_of(call), *formats, *window_sides(call.window), *scalars


def unflatten(flat: Sequence[Any]) -> AttentionCall:
    q, k, v, *others, k_scales, v_scales = flat[: len(INPUTS)]
    k_format, v_format, left, right, *scalars = flat[len(INPUTS) :]
    k, v = from_parts(k, k_scales, k_format), from_parts(v, v_scales, v_format)
    window = None if left is None and right is None else (left, right)
    fields: Any = dict(zip(_SCALARS, scalars, strict=True), window=window)
    return AttentionCall(q, k, v, *others, **fields)
