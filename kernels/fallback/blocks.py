"""Turns a tile of a call into a `Block`: dense tensors, with every option reduced to a few terms.

A fall-back backend then only has to attend to one `Block`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from accel._calls.attention import QUANTIZED, AttentionCall, AttentionSpec, Result
from accel._quant.cache import Cache, normalised, rearranged
from . import dropout
from .blockwise import accumulator
from .tiles import Tile


class Terms(NamedTuple):
    """A block's differentiable tensors, or their tangents. None is an absent or a zero term."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    addend: Tensor | None
    sinks: Tensor | None


class Block(NamedTuple):
    """The optional tensors broadcast to `[sequences, kv_heads, group, queries, keys]`."""

    q: Tensor
    """`[sequences, kv_heads, group, queries, dim]`"""
    k: Tensor
    v: Tensor
    """`k` and `v` are `[sequences, kv_heads, keys, dim]`."""
    addend: Tensor | None
    sinks: Tensor | None
    keep: Tensor | None
    dropout: Tensor | None
    """Multiplies the softmax weights: 0 where one is dropped, and 1 / (1 - p) elsewhere."""
    scale: float
    softcap: float | None
    splits: int


Attend = Callable[[Block], Result]
"""An `Attend` returns the output shaped like `q`, and the LSE shaped like `q[..., 0]`."""


class Parts(NamedTuple):
    """A tile's regions of a call's tensors, or of their tangents. Tokens precede heads."""

    q: Tensor | None
    k: Cache | None
    v: Cache | None
    bias: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None


def block_of(
    call: AttentionCall, spec: AttentionSpec, tile: Tile, parts: Parts, seed: Tensor | None
) -> Block:
    q, k, v, addend, sinks = terms_of(call, spec, tile, parts)
    assert q is not None
    assert k is not None
    assert v is not None
    if call.batch_invariant:  # A library's summation order can depend on alignment.
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    keep = _keep(call, spec, tile, parts.bias)
    factors = None if seed is None else _dropout(call, spec, tile, seed)
    return Block(
        q, k, v, addend, sinks, keep, factors, spec.scale, call.softcap, call.num_splits or 1
    )


def terms_of(call: AttentionCall, spec: AttentionSpec, tile: Tile, parts: Parts) -> Terms:
    """The terms are linear in unquantised `parts`, so this maps tangents to tangents too."""
    heads, addend = (spec.kv_heads, spec.group), None
    if parts.alibi_slopes is not None:
        slopes = parts.alibi_slopes.to(accumulator(spec.dtype)).unflatten(1, heads)
        query, key = _positions(call, tile, call.draft_depths)
        addend = -slopes[..., None, None] * (query - key).abs()
    if parts.bias is not None and parts.bias.is_floating_point():
        bias = _by_group(parts.bias, spec, tile)
        addend = bias if addend is None else addend + bias

    is_widened = spec.uses(QUANTIZED) or spec.out_dtype != spec.dtype
    dtype = accumulator(spec.dtype) if is_widened else spec.dtype
    q, k, v = (None if x is None else _heads_first(x, dtype) for x in (parts.q, parts.k, parts.v))
    sinks = None if parts.sinks is None else parts.sinks.view(*heads, 1, 1)
    return Terms(None if q is None else q.unflatten(1, heads), k, v, addend, sinks)


def narrowed(tile: Tile, parts: Parts, first: int, count: int) -> tuple[Tile, Parts]:
    """`count` of a tile's keys, after the `first`."""
    k, v = (x if x is None else rearranged(x, torch.narrow, 1, first, count) for x in parts[1:3])
    live, bias = (
        x if x is None or x.shape[-1] == 1 else x.narrow(-1, first, count)
        for x in (tile.live, parts.bias)
    )
    keys = slice(tile.keys.start + first, tile.keys.start + first + count)
    return tile._replace(keys=keys, live=live), parts._replace(k=k, v=v, bias=bias)


def _heads_first(x: Cache, dtype: torch.dtype) -> Tensor:
    x = normalised(x)
    return (x.to(dtype) if isinstance(x, Tensor) else x.dequantize(dtype)).transpose(1, 2)


def _by_group(bias: Tensor, spec: AttentionSpec, tile: Tile) -> Tensor:
    bias = bias.expand(-1, -1, -1, tile.keys.stop - tile.keys.start)
    return bias.unsqueeze(1) if bias.shape[1] == 1 else bias.unflatten(1, (spec.kv_heads, -1))


def _keep(
    call: AttentionCall, spec: AttentionSpec, tile: Tile, bias: Tensor | None
) -> Tensor | None:
    left, right = tile.window
    conditions = [] if tile.live is None else [tile.live[:, None, None, None]]
    if right is not None:
        query, key = _positions(call, tile, None)
        conditions.append(key <= query + right)
    if left is not None:
        query, key = _positions(call, tile, call.draft_depths)
        conditions.append(key >= query - left)
    if bias is not None and bias.dtype == torch.bool:
        conditions.append(_by_group(bias, spec, tile))
    if call.draft_mask is not None:
        mask = call.draft_mask[tile.sequences.rows, None, None, tile.queries]
        column = _draft_columns(call, tile).expand(*mask.shape[:-1], -1)
        conditions.append(mask.gather(-1, column.clamp(0, mask.shape[-1] - 1)) | (column < 0))
    return functools.reduce(torch.logical_and, conditions) if conditions else None


def _dropout(call: AttentionCall, spec: AttentionSpec, tile: Tile, seed: Tensor) -> Tensor:
    sequence, query = _along(0, call, tile.sequences.rows), _along(3, call, tile.queries)
    head = _along(1, call, slice(0, spec.q_heads)).view(1, spec.kv_heads, spec.group, 1, 1)
    key = _along(4, call, tile.keys) - _per_sequence(tile.sequences.first_key)
    is_kept = dropout.is_kept(seed, call.dropout_p, sequence, head, query, key)
    return is_kept.to(accumulator(spec.dtype)) / (1 - call.dropout_p)


def _positions(call: AttentionCall, tile: Tile, depths: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where the queries and the keys sit in the text. `depths` places a tree of draft tokens."""
    if depths is None:
        query = _along(3, call, tile.queries) + _per_sequence(tile.sequences.diagonal)
        return query, _along(4, call, tile.keys)
    depths = depths[tile.sequences.rows, None, None, None].long()
    column = _draft_columns(call, tile).expand(*depths.shape[:-1], -1)
    key_depths = depths.gather(-1, column.clamp(0, depths.shape[-1] - 1))
    return depths.mT[..., tile.queries, :], torch.where(column < 0, column, key_depths)


def _draft_columns(call: AttentionCall, tile: Tile) -> Tensor:
    """Each key's index among the draft tokens, which is negative for the keys before them."""
    return _along(4, call, tile.keys) - _per_sequence(tile.sequences.first_draft)


def _along(axis: int, call: AttentionCall, span: slice) -> Tensor:
    """The indices in `span`, on one of the scores' five axes."""
    shape = [span.stop - span.start if i == axis else 1 for i in range(5)]
    return torch.arange(span.start, span.stop, device=call.q.device).view(shape)


def _per_sequence(x: int | Tensor) -> int | Tensor:
    return x.view(-1, 1, 1, 1, 1) if isinstance(x, Tensor) else x
