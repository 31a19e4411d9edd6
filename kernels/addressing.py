"""Where a sequence's queries, keys and results are, in every layout.

Each length, offset and page number is clamped as it is loaded, so that no value in device memory
can lead outside a tensor.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from accel.kernels.arguments import Call
from accel.kernels.softmax import State, fold_sink, normalise


class Sequence(NamedTuple):
    number: Any
    q_start: Any
    q_len: Any
    row_start: Any
    """Where the sequence's slots begin among packed keys."""
    k_start: Any
    k_len: Any
    diagonal: Any
    """The position of the first query among the keys."""


class Rows(NamedTuple):
    """The rows of a tile. Query heads that share a KV head are adjacent, and read its keys once."""

    query: Any
    head: Any
    live: Any


class Place(NamedTuple):
    """Head vectors in a tensor."""

    outer: Any
    """The sequence or the page."""
    token: Any
    head: Any


@triton.jit
def offset(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """A 64-bit product. Neither factor is negative, and unsigned it is a single instruction."""
    return tl.cast(index, tl.uint32).to(tl.int64) * stride


@triton.jit
def _clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high).to(tl.int32)


@triton.jit
def _packed_range(
    offsets: tl.tensor, stride: tl.tensor, b: tl.tensor, batch: tl.tensor, total: tl.tensor
) -> Any:
    """Start and length. Sequence `batch` is whatever follows the last offset."""
    start = _clamp(tl.load(offsets + offset(b, stride), (b > 0) & (b <= batch), other=0), 0, total)
    end = tl.load(offsets + offset(b + 1, stride), b < batch, other=0)
    return start, _clamp(tl.where(b == batch, total, end), start, total) - start


@triton.jit
def load_sequence(call: Call, b: tl.tensor) -> Sequence:
    """Sequence `b`, or a vector of them. One past the batch has no keys."""
    ptr, stride, size = call.ptr, call.stride, call.size
    zero = tl.zeros_like(b)
    exists = b < size.batch

    q_start, q_len = zero, tl.where(exists, size.queries, 0)
    if call.ptr.cu_seqlens_q is not None:
        q_start, q_len = _packed_range(
            ptr.cu_seqlens_q, stride.cu_seqlens_q[0], b, size.batch, size.queries
        )

    row_start, room = zero, size.slots
    if call.ptr.cu_seqlens_k is not None:
        row_start, room = _packed_range(
            ptr.cu_seqlens_k, stride.cu_seqlens_k[0], b, size.batch, size.slots
        )
    k_start = zero
    if call.ptr.kv_starts is not None:
        k_start = _clamp(
            tl.load(ptr.kv_starts + offset(b, stride.kv_starts[0]), exists, other=0), 0, room
        )
    k_len = tl.where(exists, room - k_start, 0)
    if call.ptr.kv_lens is not None:
        k_len = _clamp(
            tl.load(ptr.kv_lens + offset(b, stride.kv_lens[0]), exists, other=0), 0, k_len
        )

    diagonal = (k_len - q_len) * call.term.bottom_right
    return Sequence(b, q_start, q_len, row_start, k_start, k_len, diagonal)


@triton.jit
def tile_rows(
    seq: Sequence,
    kv_head: tl.tensor,
    q_tile: tl.tensor,
    COUNT: tl.constexpr,
    C: tl.constexpr,
    COPIES: tl.constexpr = 1,
) -> Rows:
    within = tl.arange(0, COUNT)
    if COPIES > 1:
        within %= tl.full([], COUNT // COPIES, tl.int32)
    return rows_from(seq, kv_head, q_tile * C.rows, within, True, C)


@triton.jit
def rows_from(
    seq: Sequence,
    kv_head: tl.tensor,
    first: tl.tensor,
    within: tl.tensor,
    MAY_END: tl.constexpr,
    C: tl.constexpr,
) -> Rows:
    """A row past the last query repeats that query, and is not live."""
    row = (first + within).to(tl.uint32)
    query = (row // C.group).to(tl.int32)
    head = kv_head * C.group + (row % C.group).to(tl.int32)
    live = (within < C.rows) & (query < seq.q_len)
    return Rows(tl.minimum(query, seq.q_len - 1) if MAY_END else query, head, live)


@triton.jit
def token_offsets(stride: tl.tuple, place: Place) -> tl.tensor:
    start = offset(place.head, stride[2]) + offset(place.outer, stride[0])
    return start + offset(place.token, stride[1])


@triton.jit
def head_starts(stride: tl.tuple, place: Place, VECTOR: tl.constexpr) -> tl.tensor:
    return (token_offsets(stride, place) * VECTOR)[:, None]


@triton.jit
def query_place(seq: Sequence, rows: Rows) -> Place:
    return Place(seq.number, seq.q_start + rows.query, rows.head)


@triton.jit
def query_offsets(call: Call, seq: Sequence, rows: Rows, C: tl.constexpr) -> tl.tensor:
    return head_starts(call.stride.q, query_place(seq, rows), C.q_vector)


@triton.jit
def find_keys(
    call: Call,
    seq: Sequence,
    kv_head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
    MAY_END: tl.constexpr = True,
) -> Place:
    """A tile of keys, counted from the sequence's first.

    From `end` on, the last key is found again, to be hidden. That is cheaper than a masked load.
    """
    ptr, stride, start = call.ptr, call.stride, seq.row_start + seq.k_start
    outer, keys = seq.number, first + tl.arange(0, C.block_n)
    slot = (start + (tl.minimum(keys, end - 1) if MAY_END else keys)).to(tl.uint32)
    if call.ptr.block_table is not None:
        RUNS: tl.constexpr = C.block_n // C.page_run
        leader = start + tl.minimum(first + tl.arange(0, RUNS) * C.page_run, end - 1)
        table = ptr.block_table + offset(seq.number, stride.block_table[0])
        page = tl.load(table + offset(leader.to(tl.uint32) // C.page_size, stride.block_table[1]))
        outer, slot = _clamp(page, 0, call.size.pages - 1), slot % C.page_size
        if C.page_run > 1:
            outer = tl.reshape(tl.broadcast_to(outer[:, None], [RUNS, C.page_run]), [C.block_n])
    return Place(outer, slot, kv_head)


@triton.jit
def load_heads(
    base: tl.tensor,
    starts: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    first: tl.tensor = 0,
    wanted: tl.tensor = None,
) -> tl.tensor:
    """`BLOCK` elements of the head vector at each of `starts`, padded with zeros."""
    element = first + tl.arange(0, BLOCK)[None, :]
    address = base + offset(element, stride) + starts
    if WIDTH % BLOCK != 0:
        wanted = element < WIDTH if wanted is None else wanted & (element < WIDTH)
    return tl.load(address) if wanted is None else tl.load(address, wanted, other=0)


@triton.jit
def load_words(
    cache: tl.tensor,
    stride: tl.tuple,
    place: Place,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    S: tl.constexpr,
    wanted: tl.tensor = None,
) -> tl.tensor:
    """The words that hold `COUNT` elements of each head, from `FIRST`."""
    END: tl.constexpr = FIRST + COUNT if S.dim > FIRST + COUNT else S.dim
    starts, first = head_starts(stride, place, S.vector), FIRST // S.planes
    return load_heads(cache, starts, stride[3], END // S.planes, COUNT // S.planes, first, wanted)


@triton.jit
def load_tile(
    base: tl.tensor,
    stride: tl.tuple,
    place: Place,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    return load_heads(base, head_starts(stride, place, VECTOR), stride[3], WIDTH, BLOCK)


@triton.jit
def store_tile(
    base: tl.tensor,
    stride: tl.tuple,
    place: Place,
    tile: tl.tensor,
    live: tl.tensor,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    element = tl.arange(0, tile.shape[1])[None, :]
    address = base + offset(element, stride[3]) + head_starts(stride, place, VECTOR)
    tl.store(address, tile, live[:, None] & (element < WIDTH))


@triton.jit
def outer_of(call: Call, seq: Sequence) -> tl.tensor:
    return seq.number.to(tl.int64) * (call.ptr.cu_seqlens_q is None)


@triton.jit
def out_offsets(call: Call, seq: Sequence, rows: Rows, C: tl.constexpr) -> tl.tensor:
    token = outer_of(call, seq) * call.size.queries + (seq.q_start + rows.query)
    return (token * (call.size.kv_heads * C.group) + rows.head) * C.v.dim


@triton.jit
def lse_offsets(call: Call, seq: Sequence, rows: Rows, C: tl.constexpr) -> tl.tensor:
    head = outer_of(call, seq) * (call.size.kv_heads * C.group) + rows.head
    return head * call.size.queries + (seq.q_start + rows.query)


@triton.jit
def with_sinks(call: Call, rows: Rows, state: State) -> State:
    if call.ptr.sinks is not None:
        sink = tl.load(call.ptr.sinks + offset(rows.head, call.stride.sinks[0]))
        state = fold_sink(state, sink.to(tl.float32))
    return state


@triton.jit
def store_result(call: Call, seq: Sequence, rows: Rows, state: State, C: tl.constexpr) -> None:
    out, lse = normalise(with_sinks(call, rows, state))
    if C.v.has_shift and call.ptr.out.dtype.element_ty == tl.float16:
        # A scale that was rounded up must not carry the largest value to infinity.
        out = tl.where(out > 65504.0, 65504.0, tl.where(out < -65504.0, -65504.0, out))
    element = tl.arange(0, C.v.block)[None, :]
    address = call.ptr.out + out_offsets(call, seq, rows, C)[:, None] + element
    tl.store(address, out, rows.live[:, None] & (element < C.v.dim))
    if call.ptr.lse is not None:
        tl.store(call.ptr.lse + lse_offsets(call, seq, rows, C), lse, rows.live)
