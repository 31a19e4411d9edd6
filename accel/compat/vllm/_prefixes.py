"""A step's shared prefixes, found again only when its requests change."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import accel
from accel._calls.prefixes import COLUMNS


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
        rows = len(step.seq_lens)
        if not 1 < rows <= len(self._buffer):
            return None
        found = self._buffer[:rows]
        before, after = _before_and_after(step)
        # Decoding never changes a full page, and a new request in an old one's row has a prompt.
        if before is None or before != self._last:
            pages = step.block_table_tensor[:, : step.max_seq_len // self._page_size]
            cached = step.seq_lens - step.query_start_loc.diff()
            found.copy_(accel.find_prefixes(pages, cached, self._page_size))
        self._last = after
        return found


def _before_and_after(step: Any) -> tuple[_Decodes, _Decodes] | tuple[None, None]:
    """The batch before and after this step's tokens, if the step is known to hold only decodes."""
    requests, lengths, has_prompt = step.req_idx, step.seq_lens_cpu_upper_bound, step.is_prefilling
    if requests is None or lengths is None or has_prompt is None or has_prompt.any():
        return None, None
    count = len(requests)
    after = _Decodes(len(step.seq_lens), requests.tolist(), lengths[:count].tolist())
    cached = lengths[:count] - step.query_start_loc_cpu.diff()[:count]
    return after._replace(lengths=cached.tolist()), after
