"""Checks the values of lengths, offsets, pages and positions, only on a CPU, to avoid a sync.

A tracer or a `torch.func` transform hides the values, so there the check runs inside a custom op.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from accel._common.torch_state import SUBCLASSES, context_needs, is_watched, transforms_active
from .append import AppendCall, batch_of, capacity_of
from .attention import AttentionCall, AttentionSpec
from .prefixes import check_prefixes

Call = TypeVar("Call", AttentionCall, AppendCall)
Indices = Sequence[Tensor | None]

INDICES = ("kv_lens", "kv_starts", "block_table", "cu_seqlens_q", "cu_seqlens_k", "prefixes")
_APPEND_INDICES = ("kv_lens", "block_table", "cu_seqlens", "positions")


def checked_attention(call: AttentionCall, spec: AttentionSpec) -> AttentionCall:
    sizes = [spec.batch, spec.queries, spec.slots, spec.max_queries, spec.max_keys]
    return _checked(call, "attention", INDICES, [*sizes, spec.pages, spec.page_size])


def checked_append(call: AppendCall) -> AppendCall:
    sizes = [batch_of(call), call.k.shape[-3], call.start, *call.k_cache.shape[:2]]
    sizes += [capacity_of(call), _rotary_positions(call)]
    return _checked(call, "append", _APPEND_INDICES, sizes)


def check_start(call: AppendCall) -> None:
    """Checks a `kv_lens` that was given as an int, which needs no sync on any device."""
    count = call.k.shape[1] if call.cu_seqlens is None and batch_of(call) > 0 else 0
    rotary_len = _rotary_positions(call) if call.positions is None else 0
    _check_room("kv_lens", call.start, count, capacity_of(call), rotary_len)


def _rotary_positions(call: AppendCall) -> int:
    return 0 if call.rotary_cos is None else call.rotary_cos.shape[0]


def _checked(call: Call, kind: str, names: Sequence[str], sizes: list[int]) -> Call:
    indices = [getattr(call, name) for name in names]
    given = [x for x in indices if x is not None]
    if not given or not given[0].is_cpu:
        return call
    if torch.compiler.is_compiling():
        # The compiler would drop an op whose result is unused, so add its 0 to each index.
        zero, pairs = _check_op(kind, indices, sizes), zip(call._fields, tuple(call), strict=True)
        fields: Any = [x + zero if name in names and x is not None else x for name, x in pairs]
        return type(call)(*fields)
    if SUBCLASSES not in context_needs(given):  # A fake or a sharded tensor has no values to read.
        (_check_op if transforms_active() or is_watched() else _check)(kind, indices, sizes)
    return call


def _check(kind: str, indices: Indices, sizes: Sequence[int]) -> None:
    {"attention": _check_attention, "append": _check_append}[kind](indices, sizes)


@torch.library.custom_op("accel::check_indices", mutates_args=())
def _check_op(kind: str, indices: list[Tensor | None], sizes: list[int]) -> Tensor:
    _check(kind, indices, sizes)
    return torch.zeros((), dtype=torch.int32, device="cpu")


@_check_op.register_fake
def _zero(*arguments: Any) -> Tensor:
    return torch.zeros((), dtype=torch.int32, device="cpu")


@_check_op.register_vmap
def _check_each(info: Any, axes: Any, kind: str, indices: Any, sizes: list[int]) -> Any:
    for sample in range(info.batch_size):
        pairs = zip(indices, axes[1], strict=True)
        _check_op(kind, [x if axis is None else x.select(axis, sample) for x, axis in pairs], sizes)
    return _zero(), None


def _check_attention(indices: Indices, sizes: Sequence[int]) -> None:
    kv_lens, kv_starts, table, q_offsets, k_offsets, prefixes = indices
    batch, queries, slots, max_queries, max_keys, pages, page_size = sizes
    if q_offsets is not None:
        _packed_lengths("_q", q_offsets, queries, max_queries)
    room = [slots] * batch
    if k_offsets is not None:
        room = _packed_lengths("_k", k_offsets, slots, max_keys)
    starts = _check_range("kv_starts", kv_starts, room) or [0] * batch
    room = [size - start for size, start in zip(room, starts, strict=True)]
    lengths = _check_range("kv_lens", kv_lens, room) or room
    _check_pages(table, starts, lengths, pages, page_size)
    if prefixes is not None and table is not None:
        check_prefixes(prefixes, table)


def _check_append(indices: Indices, sizes: Sequence[int]) -> None:
    kv_lens, table, offsets, positions = indices
    batch, tokens, start, pages, page_size, capacity, rotary_len = sizes
    counts = [tokens] * batch if offsets is None else _packed_lengths("", offsets, tokens, tokens)
    starts = [start] * batch if kv_lens is None else kv_lens.tolist()
    slot_limit = rotary_len if positions is None else 0  # By default, position = slot.
    for b, (first, count) in enumerate(zip(starts, counts, strict=True)):
        _check_room(f"kv_lens[{b}]", first, count, capacity, slot_limit)
    _check_pages(table, starts, counts, pages, page_size)
    if positions is not None:
        given = positions.flatten()[0 if offsets is None else int(offsets[0]) :][: sum(counts)]
        for position in given[torch.logical_or(given < 0, given >= rotary_len)][:1].tolist():
            raise ValueError(f"positions: expected 0 to {rotary_len - 1}, got {position}")


def _check_room(name: str, start: int, count: int, capacity: int, positions: int) -> None:
    if not 0 <= start <= capacity - count:
        raise ValueError(f"{name}: expected room for {count} more in {capacity} slots, got {start}")
    end = start + count
    if positions and count and end > positions:
        raise ValueError(f"rotary_cos: expected at least {end} positions, got {positions}")


def _check_pages(
    table: Tensor | None, starts: list[int], lengths: list[int], pages: int, page_size: int
) -> None:
    """Only the pages that hold a sequence's `lengths[b]` slots from `starts[b]` must exist."""
    if table is None or table.numel() == 0:
        return
    lowest, highest = table.aminmax()
    if (
        lowest.item() >= 0 and highest.item() < pages
    ):  # This takes a tenth of the full check's time.
        return
    start, length = torch.tensor([starts, lengths], device=table.device)[..., None]
    first_slot = torch.arange(table.shape[1], device=table.device) * page_size
    live = (first_slot < start + length) & (first_slot + page_size > start) & (length > 0)
    for row, column in (live & ((table < 0) | (table >= pages))).nonzero()[:1].tolist():
        raise ValueError(
            f"block_table[{row}, {column}]: expected a page from 0 to {pages - 1}, "
            f"got {int(table[row, column])}"
        )


def _check_range(name: str, tensor: Tensor | None, limits: Sequence[int]) -> list[int]:
    values = [] if tensor is None else tensor.tolist()
    for index, (value, limit) in enumerate(zip(values, limits, strict=False)):
        if not 0 <= value <= limit:
            raise ValueError(f"{name}[{index}]: expected 0 to {limit}, got {value}")
    return values


def _packed_lengths(side: str, tensor: Tensor, total: int, longest: int) -> list[int]:
    offsets = tensor.tolist()
    lengths = [end - start for start, end in pairwise(offsets)]
    if offsets[0] < 0 or offsets[-1] > total or min(lengths, default=0) < 0:
        shown = offsets if len(offsets) <= 16 else f"{offsets[:8]} ... {offsets[-8:]}"
        raise ValueError(
            f"cu_seqlens{side}: expected offsets that rise within 0 to {total}, got {shown}"
        )
    if max(lengths, default=0) > longest:
        raise ValueError(f"max_seqlen{side}: expected at least {max(lengths)}, got {longest}")
    return lengths
