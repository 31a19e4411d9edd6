"""The attention op: where a call enters, from `accel.attention` or from a front."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from accel._calls.attention import AttentionCall
from accel._common.torch_state import autocast, is_any_autocast_enabled, transforms_active
from accel._quant.cache import Cache
from . import destination, traced
from . import merge as merging
from .backends.base import Plan
from .dispatch import ATTENTION, FrontView, as_call

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from accel._calls.attention import Options


class AttentionOp:
    """Each call runs on its tensors' device. `accel.attention` documents the options."""

    @overload
    def attention(
        self,
        q: Tensor,
        k: Cache,
        v: Cache,
        *,
        return_lse: Literal[False] = ...,
        **options: Unpack[Options],
    ) -> Tensor: ...
    @overload
    def attention(
        self,
        q: Tensor,
        k: Cache,
        v: Cache,
        *,
        return_lse: Literal[True],
        **options: Unpack[Options],
    ) -> tuple[Tensor, Tensor]: ...
    def attention(self, q: Tensor, k: Cache, v: Cache, **options: Any) -> Any:
        return self._attend(q, k, v, options)

    def _attend(self, q: Tensor, k: Cache, v: Cache, options: Mapping[str, Any]) -> Any:
        if is_any_autocast_enabled():
            q, k, v = autocast(q, k, v)
        if "out" in options:
            out, lse = destination.attend(q, k, v, **options)
        elif torch.compiler.is_compiling():
            out, lse = traced.attention(as_call(q, k, v, options))
        else:
            out, lse = ATTENTION.plan(q, k, v, options)._run(AttentionCall(q, k, v, **options))
        return out if lse is None else (out, lse)

    def explain(self, q: Tensor, k: Cache, v: Cache, **options: Any) -> Plan:
        return destination.explain(*autocast(q, k, v), **options)

    def merge(
        self, outs: merging.Partials, lses: merging.Partials, *, backend: str | None = None
    ) -> tuple[Tensor, Tensor]:
        return merging.merge(outs, lses, backend)


def attend_view(
    q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any], view: FrontView
) -> Any:
    """`accel.attention` for a front whose q, k and v `view` converts to accel's layout."""
    if torch.compiler.is_compiling() or is_any_autocast_enabled() or transforms_active():
        q, k, v = view.function(q, k, v, *view.arguments)
        return AttentionOp()._attend(q, k, v, options)
    out, lse = ATTENTION.plan(q, k, v, options, view)._run(AttentionCall(q, k, v, **options))
    return out if lse is None else (out, lse)


def _transposed(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


HEADS_FIRST = FrontView(_transposed, key_axis=2)
