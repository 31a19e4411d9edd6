"""One launch that applies rotary embeddings to Q and K, then quantises K and V into the cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.memory import Place, offset, token_offsets
from ..quant.encode import fit_scales, saturate, to_codes


class AppendPointers(NamedTuple):
    """The kernel's tensors. A second instance holds each tensor's tuple of strides."""

    k_cache: Any
    k_scales: Any
    v_cache: Any
    v_scales: Any
    k: Any
    v: Any
    q: Any
    kv_lens: Any
    block_table: Any
    cu_seqlens: Any
    slot_mapping: Any
    positions: Any
    rotary_cos: Any
    rotary_sin: Any
    rotated_q: Any


class AppendSizes(NamedTuple):
    batch: Any
    tokens: Any
    """New tokens, summed over all sequences."""
    kv_heads: Any
    q_heads: Any
    capacity: Any
    pages: Any
    page_size: Any
    positions: Any


@dataclass(frozen=True)
class Encoder:
    """How one tensor's heads are written, passed as `E`. The defaults mean no quantisation."""

    rows: int
    """Head vectors per tile. A tile is `[rows, block_groups, block_size]`."""
    groups: int
    block_groups: int
    size: int
    """Elements per quantisation group."""
    block_size: int
    source_vector: int
    target_vector: int
    rotary_pairs: int
    rotary_interleaved: bool
    bits: int = 0
    mantissa: int = 0
    bias: int = 0
    nan: int = 0
    least: float = 0.0
    largest: float = 0.0
    """Code values lie in [least, largest]."""
    top_exponent: int = 0
    scales: str | None = None
    per_head: bool = False
    per_token: bool = False
    has_shift: bool = False
    largest_input: float = 0.0
    least_scale: float = 0.0


class Tile(NamedTuple):
    source: Any
    target: Any
    position: Any
    exists: Any
    fits: Any
    """Whether the token has a slot in the cache."""


@triton.jit
def _sequence_of(offsets: tl.tensor, stride: tl.tensor, token: tl.tensor, batch: tl.tensor) -> Any:
    """Binary search for the last sequence that starts at or before each token. May give `batch`."""
    low, width = tl.zeros_like(token), batch + 1
    while width > 1:
        middle = low + width // 2
        low = tl.where(tl.load(offsets + offset(middle, stride)) <= token, middle, low)
        width -= width // 2
    return low


@triton.jit
def _find_tile(
    ptr: AppendPointers,
    stride: AppendPointers,
    size: AppendSizes,
    start: tl.tensor,
    row: tl.tensor,
    heads: tl.tensor,
) -> Tile:
    exists = row // heads < size.tokens
    token = tl.minimum(row // heads, size.tokens - 1).to(tl.int32)
    head = (row % heads).to(tl.int32)
    if ptr.slot_mapping is not None:
        b, step = token, token * 0
        source, fits = Place(step, token, head), exists
    elif ptr.cu_seqlens is None:
        b, step = token // (size.tokens // size.batch), token % (size.tokens // size.batch)
        source, fits = Place(b, step, head), exists
    else:
        b = _sequence_of(ptr.cu_seqlens, stride.cu_seqlens[0], token, size.batch)
        step = token - tl.load(ptr.cu_seqlens + offset(b, stride.cu_seqlens[0]))
        source, fits = Place(b * 0, token, head), exists & (b < size.batch) & (step >= 0)

    first = tl.zeros_like(b).to(tl.int64) + start
    if ptr.kv_lens is not None:
        first += tl.load(ptr.kv_lens + offset(b, stride.kv_lens[0]), fits, other=0)
    if ptr.slot_mapping is not None:
        first += tl.load(ptr.slot_mapping + offset(token, stride.slot_mapping[0]))
    slot = tl.where(fits, first + step, 0)
    fits &= (first >= 0) & (first < size.capacity) & (slot < size.capacity)
    position = slot
    if ptr.positions is not None:
        entry = offset(source.outer, stride.positions[0])
        entry += offset(source.token, stride.positions[1])
        position = tl.load(ptr.positions + entry)
    if ptr.rotary_cos is not None:
        fits &= (position >= 0) & (position < size.positions)
        position = tl.minimum(tl.maximum(position, 0), size.positions - 1)

    outer, slot = b, tl.where(fits, slot, 0).to(tl.int32)
    if ptr.block_table is not None:
        entry = offset(b, stride.block_table[0])
        entry += offset(slot // size.page_size, stride.block_table[1])
        outer = tl.load(ptr.block_table + entry, fits, other=0)
        fits &= (outer >= 0) & (outer < size.pages)
        slot %= size.page_size
    if ptr.slot_mapping is not None:
        outer, slot = slot // size.page_size, slot % size.page_size
    return Tile(source, Place(outer, slot, head), position, exists, fits)


@triton.jit
def _elements(PER_BYTE: tl.constexpr, E: tl.constexpr) -> Any:
    """Each element's index in its head (each pair's, if `PER_BYTE` is 2), and a padding mask."""
    group = tl.arange(0, E.block_groups)[None, :, None]
    within = tl.arange(0, E.block_size // PER_BYTE)[None, None, :]
    live = (group < E.groups) & (within < E.size // PER_BYTE)
    return group * (E.size // PER_BYTE) + within, live


@triton.jit
def _load_rotated(
    source: tl.tensor,
    source_stride: tl.tuple,
    ptr: AppendPointers,
    stride: AppendPointers,
    tile: Tile,
    E: tl.constexpr,
) -> tl.tensor:
    element, live = _elements(1, E)
    head = source + (token_offsets(source_stride, tile.source) * E.source_vector)[:, None, None]
    step = 1 if E.source_vector > 1 else source_stride[3]
    x = tl.load(head + offset(element, step), live, other=0.0)
    if E.rotary_pairs:
        pairs = tl.full([], E.rotary_pairs, tl.int32)
        if E.rotary_interleaved:
            pair, is_first, partner = element >> 1, (element & 1) == 0, element ^ 1
        else:
            is_first = element < pairs
            pair = tl.where(is_first, element, element - pairs)
            partner = tl.where(is_first, element + pairs, element - pairs)
        rotates, position = live & (element < 2 * pairs), tile.position[:, None, None]
        other = tl.load(head + offset(partner, step), rotates, other=0.0).to(tl.float32)
        entry = offset(position, stride.rotary_cos[0]) + offset(pair, stride.rotary_cos[1])
        cos = tl.load(ptr.rotary_cos + entry, rotates, other=1.0).to(tl.float32)
        entry = offset(position, stride.rotary_sin[0]) + offset(pair, stride.rotary_sin[1])
        sin = tl.load(ptr.rotary_sin + entry, rotates, other=0.0).to(tl.float32)
        x = x.to(tl.float32) * cos + other * tl.where(is_first, -sin, sin)
    return x


@triton.jit
def _encode(
    x: tl.tensor, scales: tl.tensor, stride: tl.tuple, tile: Tile, E: tl.constexpr
) -> tl.tensor:
    """Returns `x` as the cache stores it, and writes per-token scales if the format has them."""
    if E.bits:
        x = saturate(x.to(tl.float32), -E.largest_input, E.largest_input)
        if E.per_head:
            x = tl.div_rn(x, tl.load(scales + offset(tile.target.head, stride[2]))[:, None, None])
        elif E.per_token:
            x, word = fit_scales(x, _elements(1, E)[1], E)
            group = tl.arange(0, E.block_groups)[None, :]
            address = scales + token_offsets(stride, tile.target)[:, None]
            address += offset(group, stride[3])
            tl.store(address, word, tile.fits[:, None] & (group < E.groups))
        x = to_codes(x, E)
    if E.bits == 4:
        low, high = tl.split(tl.reshape(x, [E.rows, E.block_groups, E.block_size // 2, 2]))
        x = low | (high << 4)
    return x


@triton.jit
def _store(
    x: tl.tensor, base: tl.tensor, stride: tl.tuple, place: Place, mask: tl.tensor, E: tl.constexpr
) -> None:
    element, live = _elements(2 if E.bits == 4 else 1, E)
    head = base + (token_offsets(stride, place) * E.target_vector)[:, None, None]
    step = 1 if E.target_vector > 1 else stride[3]
    tl.store(head + offset(element, step), x, mask[:, None, None] & live)


@triton.jit
def append_tokens(
    ptr: AppendPointers,
    stride: AppendPointers,
    size: AppendSizes,
    K: tl.constexpr,
    V: tl.constexpr,
    Q: tl.constexpr,
    start: tl.tensor,
) -> None:
    """The first `cache_programs` programs write K and V, and the rest write the rotated Q."""
    program, within = tl.program_id(0).to(tl.int64), tl.arange(0, K.rows)
    cache_programs = tl.cdiv(offset(size.tokens, size.kv_heads), K.rows)
    if program < cache_programs:
        tile = _find_tile(ptr, stride, size, start, program * K.rows + within, size.kv_heads)
        k = _load_rotated(ptr.k, stride.k, ptr, stride, tile, K)
        if ptr.v is not None:
            v = _load_rotated(ptr.v, stride.v, ptr, stride, tile, V)
            v = _encode(v, ptr.v_scales, stride.v_scales, tile, V)
            _store(v, ptr.v_cache, stride.v_cache, tile.target, tile.fits, V)
        k = _encode(k, ptr.k_scales, stride.k_scales, tile, K)
        _store(k, ptr.k_cache, stride.k_cache, tile.target, tile.fits, K)
    elif ptr.q is not None:
        row = (program - cache_programs) * K.rows + within
        queries = _find_tile(ptr, stride, size, start, row, size.q_heads)
        q = _load_rotated(ptr.q, stride.q, ptr, stride, queries, Q)
        _store(q, ptr.rotated_q, stride.rotated_q, queries.source, queries.exists, Q)
