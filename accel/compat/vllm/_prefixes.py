"""A step's shared prefixes, kept while the same requests are known to go on decoding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import accel
from accel._calls.prefixes import COLUMNS

# `find_prefixes` needs about 50 bytes for each block-table entry, so it gets at most this many.
_MOST_ENTRIES = 1 << 20


class _Decodes(NamedTuple):
    """A batch in which no request is still reading its prompt, as the host knows it."""

    rows: int
    """The batch size, with a CUDA graph's padding."""
    requests: list[int]
    lengths: list[int]


class Prefixes:
    """Keeps the prefixes at one address, which a CUDA graph can hold."""

    def __init__(self, most_rows: int, page_size: int, device: torch.device) -> None:
        self._buffer = torch.zeros(most_rows, COLUMNS, dtype=torch.int32, device=device)
        self._page_size = page_size
        self._last: _Decodes | None = None

    def of(self, step: Any) -> Tensor | None:
        """`step` is vLLM's `CommonAttentionMetadata`."""
        rows, (before, after) = len(step.seq_lens), _before_and_after(step)
        # Decoding never changes a full page, and a new request in an old one's row has a prompt.
        is_unchanged = before is not None and before == self._last
        self._last = after
        if not is_unchanged:
            self._buffer.zero_()  # A drafter's graph may read more rows than this step has.
        if not 1 < rows <= len(self._buffer):
            return None
        if not is_unchanged:
            width = min(step.max_seq_len // self._page_size, _MOST_ENTRIES // rows)
            pages = step.block_table_tensor[:, :width]
            cached = step.seq_lens - step.query_start_loc.diff()
            self._buffer[:rows] = accel.find_prefixes(pages, cached, self._page_size)
        return self._buffer[:rows]


def _before_and_after(step: Any) -> tuple[_Decodes, _Decodes] | tuple[None, None]:
    """The batch before and after this step's tokens, if the step is known to hold only decodes."""
    requests, lengths, has_prompt = step.req_idx, step.seq_lens_cpu_upper_bound, step.is_prefilling
    if requests is None or lengths is None or has_prompt is None or has_prompt.any():
        return None, None
    count = len(requests)
    after = _Decodes(len(step.seq_lens), requests.tolist(), lengths[:count].tolist())
    cached = lengths[:count] - step.query_start_loc_cpu.diff()[:count]
    return after._replace(lengths=cached.tolist()), after
