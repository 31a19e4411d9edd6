"""Where a layer keeps its tokens: token p is in slot `p % slots` of a `[B, slots, H, D]` buffer.

A buffer with fewer slots than tokens is therefore a ring, which holds only the newest tokens.
"""

import torch
from torch import Tensor

import accel
from accel._quant.cache import Cache, rearranged
from accel.kernels.runtime.sizes import cdiv

Pair = tuple[Cache, Cache]  # Keys and values.


def round_up(count: int, step: int) -> int:
    return cdiv(count, step) * step


def ring_table(buffer: Cache, positions: int) -> Tensor | None:
    """A `block_table` over `positions` tokens, or None if each has a slot of its own.

    A sequence's ring is one page, which its row of the table repeats. The kernels and the masks
    then count tokens from the start of the sequence, as if none had been forgotten.
    """
    batch, slots = buffer.shape[:2]
    if positions <= slots:
        return None
    rows = torch.arange(batch, dtype=torch.int32, device=buffer.device)
    return rows[:, None].repeat(1, cdiv(positions, slots))


def write(buffers: Pair, k: Tensor, v: Tensor, start: int | Tensor, positions: int) -> None:
    """Writes tokens from position `start`, but for any that the later ones would overwrite."""
    skipped = max(k.shape[1] - buffers[0].shape[1], 0)
    if skipped:
        k, v, start = k[:, skipped:], v[:, skipped:], start + skipped
    if k.dtype != v.dtype:  # Under autocast, RoPE can promote the keys to a wider dtype.
        k, v = (x.to(torch.promote_types(k.dtype, v.dtype)) for x in (k, v))
    starts = start.repeat(len(k)) if isinstance(start, Tensor) else start
    accel.append_kv(*buffers, k, v, starts, block_table=ring_table(buffers[0], positions))


def resized(buffers: Pair, slots: int, end: int | Tensor) -> Pair:
    """Buffers of `slots` slots, with as many of the tokens before position `end` as both hold."""
    keys, values = buffers
    positions = (torch.arange(slots, device=keys.device) - end) % slots + (end - slots)
    sources = positions % keys.shape[1]
    return gathered(keys, sources), gathered(values, sources)


def gathered(buffer: Cache, slots: Tensor) -> Cache:
    return rearranged(buffer, _select, 2, slots)


def with_rows(buffer: Cache, rows: Tensor) -> Cache:
    return rearranged(buffer, _select, 0, rows)


def dequantized(buffer: Cache, dtype: torch.dtype) -> Tensor:
    return buffer.to(dtype) if isinstance(buffer, Tensor) else buffer.dequantize(dtype)


def _select(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Indexes `[B, H, slots, D]`, which keeps each head's tokens adjacent as `empty_kv` does."""
    return x.transpose(1, 2).index_select(axis, index).transpose(1, 2)
