"""Finds the packed sequences that `position_ids` mark, which the mask hook is never shown."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from accel._common.torch_state import transforms_active

_UNREADABLE = (
    "position_ids mark packed sequences, which a compiled model cannot separate if it is given an "
    "attention_mask; leave the mask out, or pass cu_seq_lens_q and cu_seq_lens_k"
)


class Packed(NamedTuple):
    """The `cu_seqlens` and `max_seqlen` of a batch whose rows are laid end to end."""

    offsets: Tensor
    longest: int


class Packing:
    """The packed sequences of one forward pass. The first layer finds them for all the others.

    As under flash-attn, a batch with padding is not packed. `keep` is the padding mask, if the host
    could not read it.
    """

    def __init__(self, keep: Tensor | None) -> None:
        self._keep = keep
        self._positions: Tensor | None = None
        self._found: Packed | None = None

    def find(self, positions: Tensor, query: Tensor, wants_mask: bool) -> Packed | Tensor | None:
        """None if each row is one sequence. Else offsets, or a mask if wanted or while tracing."""
        batch, _, tokens, _ = query.shape
        if positions.shape not in ((1, tokens), (batch, tokens)):
            return None  # Such as an image's positions, which have several axes.
        if self._keep is not None:  # A dense mask would make every long, compiled prompt quadratic.
            is_packed = _starts(positions)[:, 1:].any() & self._keep.all().to(positions.device)
            torch._assert_async(~is_packed, _UNREADABLE)
            return None
        if is_tracing(positions) or positions.is_meta or transforms_active():
            return self._same_sequence(positions.to(query.device))
        # A layer on another device is given a copy of the same positions.
        seen = self._positions
        if seen is None or (positions is not seen and positions.device == seen.device):
            self._positions, self._found = positions, _read(positions, batch)
        if self._found is None:
            return None
        if wants_mask:
            return self._same_sequence(positions.to(query.device))
        return Packed(self._found.offsets.to(query.device), self._found.longest)

    def _same_sequence(self, positions: Tensor) -> Tensor:
        """A boolean `[B, 1, S, S]` mask that keeps the sequences apart."""
        sequence = _starts(positions).cumsum(-1)
        return sequence[:, None, :, None] == sequence[:, None, None, :]


def _starts(positions: Tensor) -> Tensor:
    """Where each row is at its lowest position. A row of one repeated position is one sequence."""
    is_lowest = positions == positions.amin(-1, keepdim=True)
    return is_lowest & ~is_lowest.all(-1, keepdim=True)


def _read(positions: Tensor, batch: int) -> Packed | None:
    starts = _starts(positions.cpu())
    if not starts[:, 1:].any():
        return None
    starts[:, 0] = True
    edges = torch.cat([starts.expand(batch, -1).flatten(), starts.new_ones(1)])
    offsets = edges.nonzero()[:, 0].int()
    return Packed(offsets.to(positions.device), int(offsets.diff().max()))
