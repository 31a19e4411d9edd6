"""Appending in plain torch, a bounded number of tokens at a time and with no sync."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from accel._calls.append import AppendCall, batch_of, capacity_of, is_packed
from accel._quant import codec
from accel._quant.cache import Cache, encoding_of, parts_of
from .blockwise import accumulator

_ELEMENTS = 1 << 22  # Maximum elements of K written at a time.


class _Tokens(NamedTuple):
    """Each field has an entry for each new token."""

    row: Tensor
    column: Tensor
    """A token's index in the new K and V is [row, column], and in the cache [outer, slot]."""
    outer: Tensor
    slot: Tensor
    position: Tensor
    fits: Tensor


def append(call: AppendCall) -> Tensor | None:
    tokens, k = _find_tokens(call), call.k
    rotated = call.q
    if call.q is not None:
        flat = _rotate(call.q.flatten(0, -3), tokens.position, call)
        rotated = flat.to(k.dtype).reshape(call.q.shape).contiguous()
    if call.k_cache.shape[0] == 0 or call.k_cache.shape[1] == 0 or tokens.fits.shape[0] == 0:
        return rotated

    pieces = [tokens]
    if not torch.compiler.is_compiling():  # A loop would specialise the graph on the sizes.
        step = max(1, _ELEMENTS // max(k.shape[-2] * k.shape[-1], 1))
        pieces = [_Tokens(*x) for x in zip(*(field.split(step) for field in tokens), strict=True)]
    for piece in pieces:
        _write(call, piece)
    return rotated


def _find_tokens(call: AppendCall) -> _Tokens:
    k, batch, capacity = call.k, batch_of(call), capacity_of(call)
    if call.slot_mapping is not None:  # Each token is a sequence, whose length is its slot.
        column = b = torch.arange(batch, device=k.device)
        row = step = torch.zeros_like(b)
    elif call.cu_seqlens is None:
        token = torch.arange(k.shape[0] * k.shape[1], device=k.device)
        row = b = token // max(k.shape[1], 1)
        column = step = token - b * k.shape[1]
    else:
        column, offsets = torch.arange(k.shape[0], device=k.device), call.cu_seqlens.long()
        b = torch.searchsorted(offsets[1:].contiguous(), column, right=True)
        row, step = torch.zeros_like(b), column - offsets[b]
    fits = (b < batch) & (step >= 0)

    first = torch.full_like(b, call.start)
    lengths = call.kv_lens if call.slot_mapping is None else call.slot_mapping
    if lengths is not None:  # Pad one length, for tokens after the last sequence.
        first = torch.nn.functional.pad(lengths, (0, 1))[b].long()
    position = slot = torch.where(fits, first + step, 0)
    fits = fits & (first >= 0) & (first < capacity) & (slot < capacity)
    if call.positions is not None:
        position = call.positions.flatten()
    if call.rotary_cos is not None:
        fits = fits & (position >= 0) & (position < call.rotary_cos.shape[0])

    outer, slot = torch.where(fits, b, 0), torch.where(fits, slot, 0)
    pages, page_size = call.k_cache.shape[:2]
    if call.slot_mapping is not None and capacity:
        outer, slot = slot // page_size, slot % page_size
    if call.block_table is not None and capacity and batch:
        outer, slot = call.block_table[outer, slot // page_size].long(), slot % page_size
        fits = fits & (outer >= 0) & (outer < pages)
    return _Tokens(row, column, torch.where(fits, outer, 0), slot, position, fits)


def _rotate(x: Tensor, position: Tensor, call: AppendCall) -> Tensor:
    if call.rotary_cos is None or call.rotary_sin is None:
        return x
    x, (positions, pairs) = x.to(accumulator(x.dtype)), call.rotary_cos.shape
    position = position.clamp(0, positions - 1)
    cos, sin = (table[position, None].to(x.dtype) for table in (call.rotary_cos, call.rotary_sin))
    axis = -1 if call.rotary_interleaved else -2
    paired = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if axis == -1 else (2, pairs))
    first, second = paired.unbind(axis)
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([rotated.flatten(-2), x[..., 2 * pairs :]], -1)


def _write(call: AppendCall, tokens: _Tokens) -> None:
    # Filtering tokens would force a sync, so a token that does not fit repeats one that does.
    own = torch.arange(tokens.fits.shape[0], device=tokens.fits.device)
    chosen = torch.where(tokens.fits, own, tokens.fits.int().argmax())
    fits, tokens = tokens.fits, _Tokens(*[field[chosen] for field in tokens])

    def gather(new: Tensor) -> Tensor:
        new = (new[None] if is_packed(call) else new)[tokens.row, tokens.column]
        return torch.where(fits[:, None, None], new, new.detach()) if new.requires_grad else new

    _put(call.k_cache, _rotate(gather(call.k), tokens.position, call), tokens)
    if call.v is not None and call.v_cache is not None:
        _put(call.v_cache, gather(call.v), tokens)


def _put(cache: Cache, new: Tensor, tokens: _Tokens) -> None:
    (data, scales, _), encoding = parts_of(cache), encoding_of(cache)
    writes = [(data, new)]
    if encoding is not None:
        codes, new_scales = codec.encode(new, encoding, scales)
        writes = [(data.view(torch.uint8), codes.view(torch.uint8))]
        if scales is not None and new_scales is not None and encoding.per_token:
            writes.append((scales, new_scales))
    for target, values in writes:
        # If no token fits, they all rewrite one slot with its old contents.
        old, index = target[tokens.outer[:1], tokens.slot[:1]], (tokens.outer, tokens.slot)
        target[index] = torch.where(tokens.fits[:, None, None], values.to(target.dtype), old)
