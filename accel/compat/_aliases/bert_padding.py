"""`flash_attn.bert_padding`: between padded batches and packed tokens, in plain torch.

As in flash-attn, unpadding syncs, because the number of tokens decides the result's shape.
"""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` in the rows `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return torch.unflatten(rows, 0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `[B, S, ...]` that either `[B, S]` mask keeps.

    Returns those tokens, their flat indices, the sequences' offsets, the longest length, and the
    number of each sequence's tokens that `attention_mask` keeps.
    """
    is_used = attention_mask != 0
    keep = is_used if unused_mask is None else is_used | (unused_mask != 0)
    return *_packed(hidden_states, keep, keep.sum(1)), is_used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of the `[B, S]` argument lists the lengths of that row's sequences, then zeros."""
    lengths = attention_mask_in_length
    slots = torch.arange(lengths.shape[1], device=lengths.device)
    return _packed(hidden_states, slots < lengths.sum(1, keepdim=True), lengths[lengths != 0])


def _packed(x: Tensor, keep: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if keep.shape != x.shape[:2]:
        raise RuntimeError(f"expected a mask of shape {list(x.shape[:2])}, got {list(keep.shape)}")
    indices = keep.reshape(-1).nonzero()[:, 0]
    lengths = torch.cat([lengths.new_zeros(1), lengths])
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(x.flatten(0, 1), indices), indices, offsets, int(lengths.max())
