"""Checks the values of lengths, offsets, pages and positions, only on a CPU, to avoid a sync.

A tracer or a `torch.func` transform hides the values, so there the check runs inside a custom op.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from accel._common.torch_state import SUBCLASSES, context_needs, is_watched, transforms_active
from . import append
from .append import AppendCall, batch_of, capacity_of, is_packed
from .attention import AttentionCall, AttentionSpec
from .matmul import MatmulCall
from .prefixes import check_prefixes

Call = TypeVar("Call", AttentionCall, AppendCall, MatmulCall)
Indices = Sequence[Tensor | None]

INDICES = (
    "kv_lens", "kv_starts", "block_table", "cu_seqlens_q", "cu_seqlens_k", "prefixes",
    "draft_depths",
)  # fmt: skip
# torch 2.8 cannot trace a named tuple's `_fields`.
_FIELDS = {
    "attention": AttentionCall._fields, "append": AppendCall._fields, "matmul": MatmulCall._fields,
}  # fmt: skip
_PADDING = -1
"""The length of a sequence that only pads an append's batch, and the number of a freed page."""
_OPEN = 1 << 41  # A window's side that hides nothing.


def checked_attention(call: AttentionCall, spec: AttentionSpec) -> AttentionCall:
    sizes = [spec.batch, spec.queries, spec.slots, spec.max_queries, spec.max_keys]
    sizes += [spec.pages, spec.page_size, int(call.align == "bottom_right")]
    sizes += [_OPEN if side is None else side for side in (spec.left, spec.right)]
    return _checked(call, "attention", INDICES, sizes)


def checked_append(call: AppendCall) -> AppendCall:
    sizes = [batch_of(call), call.k.shape[-3], call.start, *call.k_cache.shape[:2]]
    sizes += [capacity_of(call), _rotary_positions(call)]
    return _checked(call, "append", append.INDICES, sizes)


def checked_matmul(call: MatmulCall) -> MatmulCall:
    if call.offsets is None:
        return call
    return _checked(call, "matmul", ["offsets"], [call.x.shape[0]])


def check_start(call: AppendCall) -> None:
    """Checks a `kv_lens` that was given as an int, which needs no sync on any device."""
    count = call.k.shape[1] if not is_packed(call) and batch_of(call) > 0 else 0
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
        zero, pairs = _check_op(kind, indices, sizes), zip(_FIELDS[kind], tuple(call), strict=True)
        fields: Any = [x + zero if name in names and x is not None else x for name, x in pairs]
        return type(call)(*fields)
    if SUBCLASSES not in context_needs(given):  # A fake or a sharded tensor has no values to read.
        (_check_op if transforms_active() or is_watched() else _check)(kind, indices, sizes)
    return call


def _check(kind: str, indices: Indices, sizes: Sequence[int]) -> None:
    checks = {"attention": _check_attention, "append": _check_append, "matmul": _check_matmul}
    checks[kind](indices, sizes)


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
    kv_lens, kv_starts, table, q_offsets, k_offsets, prefixes, depths = indices
    batch, queries, slots, max_queries, max_keys, pages, page_size, bottom_right, left, right = (
        sizes
    )
    counts = [queries] * batch
    if q_offsets is not None:
        counts = _packed_lengths("_q", q_offsets, queries, max_queries)
    if depths is not None:  # A token's ancestors come before it, so token i has at most i.
        for b, count in enumerate(counts):
            _check_range(f"draft_depths[{b}]", depths[b, :count], range(count))
    room = [slots] * batch
    if k_offsets is not None:
        room = _packed_lengths("_k", k_offsets, slots, max_keys)
    starts = _check_range("kv_starts", kv_starts, room) or [0] * batch
    room = [size - start for size, start in zip(room, starts, strict=True)]
    lengths = _check_range("kv_lens", kv_lens, room) or room
    if table is not None and not _has_only_valid_pages(table, pages):
        start, length, count = torch.tensor([starts, lengths, counts], device=table.device)
        diagonal = start + (length - count) * bottom_right
        is_seen = _holds(table, page_size, diagonal - left, diagonal + count + right)
        is_used = _holds(table, page_size, start, start + length)
        _check_pages(table, is_used & (is_seen | (table != _PADDING)), pages)
    if prefixes is not None and table is not None:
        check_prefixes(prefixes, table)


def _check_append(indices: Indices, sizes: Sequence[int]) -> None:
    kv_lens, table, offsets, slots, positions = indices
    batch, tokens, start, pages, page_size, capacity, rotary_len = sizes
    if slots is not None:
        for token in (slots >= capacity).nonzero()[:1, 0].tolist():
            found = int(slots[token])
            raise ValueError(f"slot_mapping[{token}]: expected less than {capacity}, got {found}")
        return _check_positions(positions, slots >= 0, rotary_len)

    counts = [tokens] * batch if offsets is None else _packed_lengths("", offsets, tokens, tokens)
    starts = [start] * batch if kv_lens is None else kv_lens.tolist()
    slot_limit = rotary_len if positions is None else 0  # By default, position = slot.
    for b, (first, count) in enumerate(zip(starts, counts, strict=True)):
        if first != _PADDING:
            _check_room(f"kv_lens[{b}]", first, count, capacity, slot_limit)
    if table is not None and not _has_only_valid_pages(table, pages):
        begin, length = torch.tensor([starts, counts], device=table.device)
        is_used = _holds(table, page_size, begin, begin + length * (begin != _PADDING))
        _check_pages(table, is_used & (table != _PADDING), pages)
    if positions is not None:
        begin, length = torch.tensor([starts, counts], dtype=torch.int64, device=positions.device)
        given = positions.flatten()[0 if offsets is None else int(offsets[0]) :][: sum(counts)]
        _check_positions(given, (begin != _PADDING).repeat_interleave(length), rotary_len)


def _check_matmul(indices: Indices, sizes: Sequence[int]) -> None:
    (offsets,), (rows,) = indices, sizes
    assert offsets is not None
    for expert, (start, end) in enumerate(pairwise([0, *offsets.tolist()])):
        if not start <= end <= rows:
            raise ValueError(
                f"offsets[{expert}]: expected {start} to {rows}, as offsets rise within the rows "
                f"of x, got {end}"
            )


def _check_positions(positions: Tensor | None, is_written: Tensor, rotary_len: int) -> None:
    if positions is not None:
        is_bad = is_written & ((positions < 0) | (positions >= rotary_len))
        for position in positions[is_bad][:1].tolist():
            raise ValueError(f"positions: expected 0 to {rotary_len - 1}, got {position}")


def _check_room(name: str, start: int, count: int, capacity: int, positions: int) -> None:
    if not 0 <= start <= capacity - count:
        raise ValueError(f"{name}: expected room for {count} more in {capacity} slots, got {start}")
    end = start + count
    if positions and count and end > positions:
        raise ValueError(f"rotary_cos: expected at least {end} positions, got {positions}")


def _has_only_valid_pages(table: Tensor, pages: int) -> bool:
    """The usual case, found in a tenth of the time that finding the pages in use takes."""
    if table.numel() == 0:
        return True
    lowest, highest = table.aminmax()
    return lowest.item() >= 0 and highest.item() < pages


def _holds(table: Tensor, page_size: int, start: Tensor, end: Tensor) -> Tensor:
    """Whether each entry of row b holds any of the slots from `start[b]` to `end[b]`."""
    first_slot = torch.arange(table.shape[1], device=table.device) * page_size
    return first_slot.maximum(start[:, None]) < (first_slot + page_size).minimum(end[:, None])


def _check_pages(table: Tensor, must_exist: Tensor, pages: int) -> None:
    for row, column in (must_exist & ((table < 0) | (table >= pages))).nonzero()[:1].tolist():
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
