"""Addresses of a sequence's queries, keys and results, in dense, packed and paged layouts.

Each length, offset and page number is clamped as it is loaded, so that no value in device memory
can lead outside a tensor.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.memory import Place, head_starts, load_heads, offset
from .arguments import Args
from .softmax import State, fold_sink, normalise


class SeqInfo(NamedTuple):
    number: Any
    q_start: Any
    q_len: Any
    row_start: Any
    """The sequence's first slot in packed K and V."""
    k_start: Any
    k_len: Any
    diagonal: Any
    """The position of the first query among the keys."""


class Rows(NamedTuple):
    """The rows of a tile. Query heads that share a KV head are adjacent, so keys are read once."""

    query: Any
    head: Any
    live: Any


@triton.jit
def _clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high).to(tl.int32)


@triton.jit
def _seq_range(
    offsets: tl.tensor, stride: tl.tuple, b: tl.tensor, batch: tl.tensor, total: tl.tensor
) -> Any:
    """Packed sequence `b`'s start and length. `b == batch` is the tokens after the last offset."""
    start = tl.load(offsets + offset(b, stride[0]), (b > 0) & (b <= batch), other=0)
    start = _clamp(start, 0, total)
    end = tl.load(offsets + offset(b + 1, stride[0]), b < batch, other=0)
    return start, _clamp(tl.where(b == batch, total, end), start, total) - start


@triton.jit
def load_sequence(args: Args, b: tl.tensor) -> SeqInfo:
    """Loads the bounds of sequence `b`, a scalar or a vector. Sequence `batch` has no keys."""
    ptr, stride, size, batch = args.ptr, args.stride, args.size, args.size.batch
    zero, exists = tl.zeros_like(b), b < batch

    q_start, q_len = zero, tl.where(exists, size.queries, 0)
    if args.ptr.cu_seqlens_q is not None:
        q_start, q_len = _seq_range(ptr.cu_seqlens_q, stride.cu_seqlens_q, b, batch, size.queries)

    row_start, room = zero, size.slots
    if args.ptr.cu_seqlens_k is not None:
        row_start, room = _seq_range(ptr.cu_seqlens_k, stride.cu_seqlens_k, b, batch, size.slots)
    k_start = zero
    if args.ptr.kv_starts is not None:
        given_start = tl.load(ptr.kv_starts + offset(b, stride.kv_starts[0]), exists, other=0)
        k_start = _clamp(given_start, 0, room)
    k_len = tl.where(exists, room - k_start, 0)
    if args.ptr.kv_lens is not None:
        given_len = tl.load(ptr.kv_lens + offset(b, stride.kv_lens[0]), exists, other=0)
        k_len = _clamp(given_len, 0, k_len)

    diagonal = (k_len - q_len) * args.term.bottom_right
    return SeqInfo(b, q_start, q_len, row_start, k_start, k_len, diagonal)


@triton.jit
def tile_rows(
    seq: SeqInfo,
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
    seq: SeqInfo,
    kv_head: tl.tensor,
    first: tl.tensor,
    within: tl.tensor,
    MAY_END: tl.constexpr,
    C: tl.constexpr,
) -> Rows:
    """Rows `first + within`. A row past the last query is not live; `MAY_END` clamps its query."""
    row = (first + within).to(tl.uint32)
    query = (row // C.group).to(tl.int32)
    head = kv_head * C.group + (row % C.group).to(tl.int32)
    live = (within < C.rows) & (query < seq.q_len)
    return Rows(tl.minimum(query, seq.q_len - 1) if MAY_END else query, head, live)


@triton.jit
def query_place(seq: SeqInfo, rows: Rows) -> Place:
    return Place(seq.number, seq.q_start + rows.query, rows.head)


@triton.jit
def query_offsets(args: Args, seq: SeqInfo, rows: Rows, C: tl.constexpr) -> tl.tensor:
    return head_starts(args.stride.q, query_place(seq, rows), C.q_vector)


@triton.jit
def find_keys(
    args: Args,
    seq: SeqInfo,
    kv_head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
    MAY_END: tl.constexpr = True,
) -> Place:
    """Locates the tile that starts at the sequence's key `first`.

    Keys from `end` on repeat the last key. Masking their scores is cheaper than a masked load.
    """
    ptr, stride, start = args.ptr, args.stride, seq.row_start + seq.k_start
    outer, keys = seq.number, first + tl.arange(0, C.block_n)
    slot = (start + (tl.minimum(keys, end - 1) if MAY_END else keys)).to(tl.uint32)
    if args.ptr.block_table is not None:
        RUNS: tl.constexpr = C.block_n // C.page_run
        leader = start + tl.minimum(first + tl.arange(0, RUNS) * C.page_run, end - 1)
        table = ptr.block_table + offset(seq.number, stride.block_table[0])
        page = tl.load(table + offset(leader.to(tl.uint32) // C.page_size, stride.block_table[1]))
        outer, slot = _clamp(page, 0, args.size.pages - 1), slot % C.page_size
        if C.page_run > 1:
            outer = tl.reshape(tl.broadcast_to(outer[:, None], [RUNS, C.page_run]), [C.block_n])
    return Place(outer, slot, kv_head)


@triton.jit
def load_words(
    cache: tl.tensor,
    stride: tl.tuple,
    place: Place,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    S: tl.constexpr,
    mask: tl.tensor = None,
) -> tl.tensor:
    """Loads the words that hold elements `FIRST` to `FIRST + COUNT` of each head."""
    END: tl.constexpr = FIRST + COUNT if S.dim > FIRST + COUNT else S.dim
    starts, first = head_starts(stride, place, S.vector), FIRST // S.planes
    return load_heads(cache, starts, stride[3], END // S.planes, COUNT // S.planes, first, mask)


@triton.jit
def outer_of(args: Args, seq: SeqInfo) -> tl.tensor:
    return seq.number.to(tl.int64) * (args.ptr.cu_seqlens_q is None)


@triton.jit
def out_offsets(args: Args, seq: SeqInfo, rows: Rows, C: tl.constexpr) -> tl.tensor:
    token = outer_of(args, seq) * args.size.queries + (seq.q_start + rows.query)
    return (token * (args.size.kv_heads * C.group) + rows.head) * C.v.dim


@triton.jit
def lse_offsets(args: Args, seq: SeqInfo, rows: Rows, C: tl.constexpr) -> tl.tensor:
    head = outer_of(args, seq) * (args.size.kv_heads * C.group) + rows.head
    return head * args.size.queries + (seq.q_start + rows.query)


@triton.jit
def with_sinks(args: Args, rows: Rows, state: State) -> State:
    if args.ptr.sinks is not None:
        sink = tl.load(args.ptr.sinks + offset(rows.head, args.stride.sinks[0]))
        state = fold_sink(state, sink.to(tl.float32))
    return state


@triton.jit
def store_result(args: Args, seq: SeqInfo, rows: Rows, state: State, C: tl.constexpr) -> None:
    out, lse = normalise(with_sinks(args, rows, state))
    if C.v.has_shift and args.ptr.out.dtype.element_ty == tl.float16:
        # A quantisation scale that was rounded up could overflow the largest value to infinity.
        out = tl.where(out > 65504.0, 65504.0, tl.where(out < -65504.0, -65504.0, out))
    element = tl.arange(0, C.v.block)[None, :]
    address = args.ptr.out + out_offsets(args, seq, rows, C)[:, None] + element
    tl.store(address, out, rows.live[:, None] & (element < C.v.dim))
    if args.ptr.lse is not None:
        tl.store(args.ptr.lse + lse_offsets(args, seq, rows, C), lse, rows.live)
