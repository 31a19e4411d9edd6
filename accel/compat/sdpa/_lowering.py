"""Translates a call in torch's layout, `[..., heads, tokens, dim]`, to `accel.attention`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel._calls.attention import AttentionCall
from accel._common.checks import FLOATS
from accel.op_builder.attention import traced
from accel.op_builder.attention.op import HEADS_FIRST, attend_view

Shape = tuple[int, ...]


class Call(NamedTuple):
    """torch's arguments, in torch's order."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in self[:4] if x is not None]


class Axes(NamedTuple):
    """The sizes that q, k and v have once they are broadcast."""

    batch: Shape
    q_heads: int
    kv_heads: int


def is_well_typed(call: Call) -> bool:
    """Whether torch takes these dtypes, devices and ranks."""
    q, mask = call.q, call.mask
    if q.dtype not in FLOATS or any(x.dtype != q.dtype for x in (call.k, call.v)):
        return False
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        return False
    return all(
        x.dim() >= 2 and x.device == q.device and x.layout == torch.strided for x in call.tensors
    )


def axes_of(call: Call) -> Axes | None:
    """None if the call is bad, or has no equivalent in accel. torch then gives its own answer."""
    if not is_well_typed(call) or not 0 <= call.dropout_p < 1:
        return None
    if call.scale is not None and not math.isfinite(call.scale):
        return None
    if call.enable_gqa and min(call.q.dim(), call.k.dim(), call.v.dim()) < 3:
        return None
    rank = max(call.q.dim(), call.k.dim(), call.v.dim())
    q, k, v = (_padded(x.shape, max(rank, 4)) for x in (call.q, call.k, call.v))
    if 0 in (*q, *k, *v) or q[-1] != k[-1] or k[-2] != v[-2]:
        return None

    kv_heads = max(k[-3], v[-3])
    if call.enable_gqa:
        if q[-3] % kv_heads or min(k[-3], v[-3]) not in (1, kv_heads):
            return None
        k, v = ((*x[:-3], q[-3], *x[-2:]) for x in (k, v))
    scores = _broadcast(q[:-2], k[:-2])
    outer = scores and _broadcast(scores, v[:-2])
    if not scores or not outer:
        return None

    if call.mask is not None:
        full = (*scores, q[-2], k[-2])
        if call.is_causal or call.mask.dim() > max(call.q.dim(), call.k.dim()):
            return None
        if _broadcast(full, _padded(call.mask.shape, len(full))) != full:
            return None
    return Axes(outer[:-1], outer[-1], kv_heads)


def attend(call: Call, axes: Axes, is_traced: bool) -> Tensor:
    """The result in torch's shape. Its memory is in accel's order, with tokens before heads."""
    q = _one_batch_axis(call.q, axes.batch, axes.q_heads)
    k, v = (_one_batch_axis(x, axes.batch, axes.kv_heads) for x in (call.k, call.v))
    options: dict[str, Any] = {"causal": True, "align": "top_left"} if call.is_causal else {}
    if (mask := call.mask) is not None:
        is_broadcast_by_accel = len(axes.batch) == 1 or mask.dim() <= 3
        options["bias"] = mask if is_broadcast_by_accel else _one_batch_axis(mask, axes.batch, -1)
    if call.scale is not None:
        options["scale"] = call.scale
    if call.dropout_p:
        options["dropout_p"] = call.dropout_p

    if is_traced:
        out = traced.attention(AttentionCall(*HEADS_FIRST.function(q, k, v), **options))[0]
    else:
        out = attend_view(q, k, v, options, HEADS_FIRST)
    out = out.transpose(1, 2)
    rank = max(call.q.dim(), call.k.dim(), call.v.dim())
    return out if rank == 4 else out.view((*axes.batch, *out.shape[1:])[-rank:])


def _padded(shape: Sequence[int], rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _broadcast(a: Shape, b: Shape) -> Shape | None:
    """`torch.broadcast_shapes` for equal ranks, which would take longer than a short decode."""
    pairs = list(zip(a, b, strict=True))
    fits = all(m == n or m == 1 or n == 1 for m, n in pairs)
    return tuple(n if m == 1 else m for m, n in pairs) if fits else None


def _one_batch_axis(x: Tensor, batch: Shape, heads: int) -> Tensor:
    if x.shape[:-2] != (*batch, heads):
        x = x.expand(*batch, heads, -1, -1)
    return x.flatten(0, -4)
