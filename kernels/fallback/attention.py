"""Attention in plain torch, as a sum over bounded tiles, with derivatives of every order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from accel._calls.attention import (
    INPUTS,
    QUANTIZED,
    TENSOR_NAMES,
    AttentionCall,
    AttentionSpec,
    Result,
    tensors_of,
)
from accel._calls.indices import INDICES
from accel._calls.schema import flatten, unflatten
from accel._common.torch_state import are_legacy_batched, context_needs, may_record_as_one
from accel._quant.cache import format_of, from_parts, rearranged
from . import reference
from .blocks import Attend, Parts, block_of, narrowed, terms_of
from .blockwise import Blockwise, Piece, Total, accumulator, sum_pieces
from .dropout import new_seed
from .regions import WHOLE, Box, Masked, Region, Transposed
from .steps import Step, Tensors
from .tiles import Tile, are_lengths_unwrapped, masked_tiles, sliced_tiles

_DEQUANTISED_ELEMENTS = 1 << 22  # Maximum elements of K, or of V, dequantised at a time.


def attend_in_blocks(
    call: AttentionCall, spec: AttentionSpec, attend: Attend, *, on_host: bool
) -> Result:
    """`on_host` allows reading lengths on the host, which on a GPU would force a sync."""
    seed = new_seed(call)
    if may_record_as_one(tensors_of(call)):
        call, spec = _snapshot(call, spec, is_explicit=attend is reference.attend)
        function = as_blockwise(call, spec, attend, on_host=on_host)
        out, lse = function.apply((*tensors_of(call), seed))
    else:
        pieces = _pieces(call, spec, attend, seed, on_host)
        out, lse = sum_pieces(pieces, (*tensors_of(call), seed), _totals(call, spec))
    assert out is not None
    return out, lse


def _snapshot(
    call: AttentionCall, spec: AttentionSpec, *, is_explicit: bool
) -> tuple[AttentionCall, AttentionSpec]:
    """Copies what a later step may write before the backward pass: indices, masks and caches.

    As with torch's SDPA, q and a dense cache must stay as they are, unless scores are explicit.
    """
    copies: dict[str, Any] = {x: t.clone() for x in INDICES if (t := getattr(call, x)) is not None}
    for name in set(TENSOR_NAMES) - {"q", "k", "v", *INDICES}:
        if (term := getattr(call, name)) is not None and not context_needs([term]):
            unexpanded = term[tuple(slice(None if stride else 1) for stride in term.stride())]
            copies[name] = unexpanded.clone().expand_as(term)
    table, caches = call.block_table, {"k": call.k, "v": call.v}
    if table is not None and table.numel() < spec.pages:  # The call uses a part of the pool.
        used = table.flatten().clamp(0, spec.pages - 1)
        copies |= {name: rearranged(x, torch.index_select, 0, used) for name, x in caches.items()}
        copies["block_table"] = torch.arange(len(used), device=table.device).view(table.shape)
        spec = replace(spec, pages=len(used))
    elif table is not None or spec.uses(QUANTIZED) or is_explicit:
        copies |= {name: x.clone() for name, x in caches.items()}
    return call._replace(q=call.q.clone() if is_explicit else call.q, **copies), spec


def as_blockwise(
    call: AttentionCall, spec: AttentionSpec, attend: Attend, *, on_host: bool
) -> Blockwise:
    """Maps the tensors of such a call, followed by dropout's seed, to the output and the LSE."""
    options = flatten(call)[len(INPUTS) :]

    def pieces(inputs: Tensors) -> Iterator[Piece]:
        *tensors, seed = inputs
        given = unflatten([*tensors, *options])
        return _pieces(given, spec, attend, seed, on_host or are_lengths_unwrapped(given, spec))

    return Blockwise(pieces, _totals(call, spec))


def _totals(call: AttentionCall, spec: AttentionSpec) -> list[Total | None]:
    lse = Total(spec.lse_shape, accumulator(spec.dtype)) if call.return_lse else None
    return [Total(spec.out_shape, spec.out_dtype), lse]


def _pieces(
    call: AttentionCall, spec: AttentionSpec, attend: Attend, seed: Tensor | None, on_host: bool
) -> Iterator[Piece]:
    for tile in sliced_tiles(call, spec) if on_host else masked_tiles(call, spec):
        step = _TileStep(call, spec, tile, attend, seed)
        yield Piece(step, _in_order(_reads(call, tile)), (tile.q, Transposed(tile.q)))
    if call.cu_seqlens_q is not None and call.return_lse:
        token, offsets = torch.arange(spec.queries, device=call.q.device), call.cu_seqlens_q
        strays = Masked(Box((), 1), ((token < offsets[0]) | (token >= offsets[-1]))[None])
        reads = _in_order({"sinks": WHOLE})
        yield Piece(_StrayStep(spec, call.q.device), reads, (None, Transposed(strays)))


def _in_order(regions: dict[str, Region]) -> list[Region | None]:
    return [regions.get(name) for name in (*INPUTS, "seed")]


def _reads(call: AttentionCall, tile: Tile) -> dict[str, Region]:
    regions, rows = {"q": tile.q, "k": tile.kv, "v": tile.kv, "sinks": WHOLE}, tile.sequences.rows
    for name, scales in zip(("k_scales", "v_scales"), tensors_of(call)[-2:], strict=True):
        regions[name] = tile.kv if scales is not None and scales.dim() > 1 else WHOLE
    if call.bias is not None:
        regions["bias"] = _broadcast(call.bias, (rows, None, tile.queries, tile.keys))
    if call.alibi_slopes is not None:
        regions["alibi_slopes"] = _broadcast(call.alibi_slopes, (rows, None))
    return regions


def _broadcast(x: Tensor, spans: Sequence[slice | None]) -> Region:
    """The `spans` of `x`, which keeps whole each axis that it broadcasts or whose span is None."""
    new_axes = len(spans) - x.dim()
    pairs = zip(spans, (*[1] * new_axes, *x.shape), strict=True)
    return Box([slice(0, n) if span is None or n == 1 else span for span, n in pairs], new_axes)


@dataclass(frozen=True)
class _TileStep(Step):
    call: AttentionCall
    spec: AttentionSpec
    tile: Tile
    attend: Attend
    seed: Tensor | None

    def run(self, inputs: Tensors) -> Tensors:
        parts, spec = self._parts(inputs), self.spec
        if spec.uses(QUANTIZED) and not torch.compiler.is_compiling():
            out, lse = self._attend_quantised(parts)
        else:
            out, lse = self.attend(block_of(self.call, spec, self.tile, parts, self.seed))
        if spec.v_encoding is not None and spec.v_encoding.has_shift:  # Saturate like dequantize().
            largest = min(torch.finfo(spec.out_dtype).max, torch.finfo(out.dtype).max)
            out = out.clamp(-largest, largest)
        return self._tokens_first(out, lse)

    def gradients(self, inputs: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        # A fused kernel's gradients have no derivatives of their own.
        step = replace(self, attend=reference.attend) if torch.is_grad_enabled() else self
        return Step.gradients(step, inputs, cotangents, wanted)

    def tangents(self, inputs: Tensors, tangents: Tensors) -> Tensors:
        call, spec, tile = self.call, self.spec, self.tile
        if spec.uses(QUANTIZED) or are_legacy_batched(tangents):
            return super().tangents(inputs, tangents)
        block = block_of(call, spec, tile, self._parts(inputs), self.seed)
        moving = terms_of(call, spec, tile, self._parts(tangents))
        return self._tokens_first(*reference.tangents(block, moving))

    def _parts(self, inputs: Tensors) -> Parts:
        named = dict(zip(INPUTS, inputs[: len(INPUTS)], strict=True))
        k, v = named["k"], named["v"]
        return Parts(
            named["q"],
            None if k is None else from_parts(k, named["k_scales"], format_of(self.call.k)),
            None if v is None else from_parts(v, named["v_scales"], format_of(self.call.v)),
            named["bias"],
            named["alibi_slopes"],
            named["sinks"],
        )

    def _attend_quantised(self, parts: Parts) -> Result:
        """Dequantises a few keys at a time, so `attend` must return the LSE to merge by."""
        spec, rows, keys = self.spec, self.tile.sequences.rows, self.tile.keys
        width = (rows.stop - rows.start) * spec.kv_heads * max(spec.head_dim, spec.value_dim)
        count, step = keys.stop - keys.start, max(1, _DEQUANTISED_ELEMENTS // width)
        merged: Result | None = None
        for first in range(0, max(count, 1), step):
            few = narrowed(self.tile, parts, first, min(step, count - first))
            block = block_of(self.call, spec, *few, self.seed)
            part = self.attend(block if merged is None else block._replace(sinks=None))
            merged = part if merged is None else _merge(merged, part)
        assert merged is not None
        return merged

    def _tokens_first(self, out: Tensor, lse: Tensor | None) -> Tensors:
        out = out.flatten(1, 2).transpose(1, 2).to(self.spec.out_dtype)
        if lse is None or not self.call.return_lse:
            return out, None
        return out, lse.flatten(1, 2).transpose(1, 2)


def _merge(*parts: Result) -> Result:
    lses = torch.stack([lse for _, lse in parts if lse is not None])
    weights, lse = reference.softmax_with_lse(lses, 0)
    return (torch.stack([out for out, _ in parts]) * weights[..., None]).sum(0), lse


@dataclass(frozen=True)
class _StrayStep(Step):
    """The LSE of packed queries that are in no sequence, and so see no key."""

    spec: AttentionSpec
    device: torch.device

    def run(self, inputs: Tensors) -> Tensors:
        spec, sinks = self.spec, inputs[INPUTS.index("sinks")]
        if sinks is None:
            sinks = torch.full((spec.q_heads,), -torch.inf, device=self.device)
        return None, sinks.to(accumulator(spec.dtype)).expand(1, spec.queries, -1)
