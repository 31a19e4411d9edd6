"""A step's shared prefixes. The search is some sixty launches, so the host skips it if it can."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import accel
from accel._calls.prefixes import COLUMNS

# `find_prefixes` needs about 50 bytes for each block-table entry, so it gets at most this many.
_MOST_ENTRIES = 1 << 20


class _Batch(NamedTuple):
    """A step as the host knows it, with an entry for each request."""

    requests: list[int]
    """Indices into the runner's table of requests, which reuses them."""
    has_prompt: list[bool]
    cached: list[int]
    """The lengths before the step."""
    lengths: list[int]


def _on_host(step: Any) -> _Batch | None:
    known = step.req_idx, step.is_prefilling, step.seq_lens_cpu_upper_bound
    if any(x is None for x in known):
        return None
    requests, has_prompt, lengths = (x.tolist()[: len(step.req_idx)] for x in known)
    starts = step.query_start_loc_cpu.tolist()
    cached = [n - (starts[i + 1] - starts[i]) for i, n in enumerate(lengths)]
    return _Batch(requests, has_prompt, cached, lengths)


class _Hits:
    """The requests that began with a hit in the prefix cache. Of two that share a page, one did.

    A hit that goes unnoticed costs only speed, as each request then reads its own prefix.
    """

    def __init__(self) -> None:
        self._hits: set[int] = set()
        self._prompt_lengths: dict[int, int] = {}

    def has_any(self, batch: _Batch) -> bool:
        for request, has_prompt, cached, length in zip(*batch, strict=True):
            if has_prompt:
                if not cached:
                    self._hits.discard(request)
                elif cached != self._prompt_lengths.get(request):  # Not the prompt's next chunk.
                    self._hits.add(request)
                self._prompt_lengths[request] = length
            else:
                self._prompt_lengths.pop(request, None)
        return not self._hits.isdisjoint(batch.requests)


class Prefixes:
    """Keeps the prefixes at one address, which a CUDA graph can hold."""

    def __init__(self, most_rows: int, page_size: int, device: torch.device) -> None:
        self._buffer = torch.zeros(most_rows, COLUMNS, dtype=torch.int32, device=device)
        self._page_size, self._hits = page_size, _Hits()
        self._rows = 0  # The rows of the buffer that are in use. The others are zero.
        self._last: _Batch | None = None

    def for_graph(self, rows: int) -> Tensor | None:
        """Prefixes for a capture. They are empty, as those of the last step suit no other batch."""
        self._clear()
        return self._view(rows)

    def _view(self, rows: int) -> Tensor | None:
        return self._buffer[:rows] if 1 < rows <= len(self._buffer) else None

    def _clear(self) -> None:
        if self._rows:
            self._buffer.zero_()
        self._rows = 0

    def of(self, step: Any) -> Tensor | None:
        """`step` is vLLM's `CommonAttentionMetadata`. None means that nothing is shared."""
        rows, batch = len(step.seq_lens), _on_host(step)
        prefixes = self._view(rows) if batch is None or self._hits.has_any(batch) else None
        is_unchanged = rows == self._rows and _goes_on_decoding(self._last, batch)
        self._last = batch
        if is_unchanged:
            return prefixes
        self._clear()  # A graph reads the buffer even if nothing is shared.
        if prefixes is not None:
            self._rows = rows
            width = min(step.max_seq_len // self._page_size, _MOST_ENTRIES // rows)
            pages = step.block_table_tensor[:, :width]
            cached = step.seq_lens - step.query_start_loc.diff()
            prefixes.copy_(accel.find_prefixes(pages, cached, self._page_size))
        return prefixes


def _goes_on_decoding(last: _Batch | None, batch: _Batch | None) -> bool:
    """Decoding never changes a full page, and a new request in an old one's place has a prompt."""
    if last is None or batch is None or any(last.has_prompt) or any(batch.has_prompt):
        return False
    return (batch.requests, batch.cached) == (last.requests, last.lengths)
