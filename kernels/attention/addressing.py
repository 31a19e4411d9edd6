"""Addresses of a sequence's queries, keys and results, in dense, packed and paged layouts.

Each length, offset and page number is clamped as it is loaded, so that no value in device memory
can lead outside a tensor.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from accel._calls.prefixes import FIRST, MEMBERS, ORDER, PAGES
from ..common.memory import Place, head_starts, load_heads, offset
from .arguments import Args
from .softmax import State, fold_sink, normalise

_PAGES, _MEMBERS, _FIRST, _ORDER = map(tl.constexpr, (PAGES, MEMBERS, FIRST, ORDER))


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
    shared: Any
    """The leading keys that another launch has attended to, as a shared prefix."""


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
    """Packed sequence `b`'s start and length.

    Tokens in no sequence form two more: `batch` follows the last offset, and `batch + 1` precedes
    the first.
    """
    start = _clamp(tl.load(offsets + offset(b, stride[0]), b <= batch, other=0), 0, total)
    is_leading = b == batch + 1
    following = offsets + offset(tl.where(is_leading, 0, b + 1), stride[0])
    end = tl.load(following, (b < batch) | is_leading, other=0)
    return start, _clamp(tl.where(b == batch, total, end), start, total) - start


@triton.jit
def _given_sequence(args: Args, b: tl.tensor) -> SeqInfo:
    ptr, stride, size, batch = args.ptr, args.stride, args.size, args.size.batch
    zero, exists = b * 0, b < batch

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
    return SeqInfo(b, q_start, q_len, row_start, k_start, k_len, diagonal, zero)


@triton.jit
def _prefix_entry(args: Args, b: tl.tensor, COLUMN: tl.constexpr, most: tl.tensor) -> tl.tensor:
    stride = args.stride.prefixes
    address = args.ptr.prefixes + offset(b, stride[0]) + offset(COLUMN, stride[1])
    return _clamp(tl.load(address, b < args.size.batch, other=0), 0, most)


@triton.jit
def load_sequence(args: Args, b: tl.tensor, C: tl.constexpr) -> SeqInfo:
    """The part of sequence `b` that this launch serves: see `Part`. `b` may be a vector."""
    seq, term, zero = _given_sequence(args, b), args.term, b * 0
    q_len, shared = seq.q_len, zero
    if args.term.decode_queries is not None:
        is_prefill = (q_len > term.decode_queries) & (seq.k_len // term.keys_per_query <= q_len)
        q_len = tl.where(is_prefill == (term.serves_prefill != 0), q_len, 0)
    if args.term.suffix_queries is not None:
        keys = _prefix_entry(args, b, _PAGES, args.size.slots // C.page_size) * C.page_size
        # Every query must see the whole prefix, which the prefix launch does not mask.
        shared = tl.where((q_len <= term.suffix_queries) & (keys <= seq.k_len - q_len), keys, 0)
    if args.term.prefix_queries is not None:
        keys = _prefix_entry(args, b, _PAGES, args.size.slots // C.page_size) * C.page_size
        q_len = _prefix_entry(args, b, _MEMBERS, args.size.batch) * term.prefix_queries
        return SeqInfo(b, zero, q_len, zero, zero, keys, zero, zero)
    else:
        return SeqInfo(
            b, seq.q_start, q_len, seq.row_start, seq.k_start, seq.k_len, seq.diagonal, shared
        )


@triton.jit
def owners(args: Args, seq: SeqInfo, rows: Rows) -> Any:
    """The sequence that each row belongs to, and the row's place in it.

    That is `seq` itself, unless `seq` stands for all the sequences that share a prefix.
    """
    if args.term.prefix_queries is None:
        return seq, rows
    else:
        last, each = args.size.batch - 1, args.term.prefix_queries
        rank = _prefix_entry(args, seq.number, _FIRST, last) + rows.query // each
        owner = _given_sequence(args, _prefix_entry(args, rank, _ORDER, last))
        live = rows.live & (rows.query % each < owner.q_len)
        # A row that is not live must still address some query.
        return owner, Rows(tl.where(live, rows.query % each, -owner.q_start), rows.head, live)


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
    owner, own_rows = owners(args, seq, rows)
    return head_starts(args.stride.q, query_place(owner, own_rows), C.q_vector)


@triton.jit
def _table_entry(
    args: Args, seq: SeqInfo, slot: tl.tensor, mask: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    stride = args.stride.block_table
    table = args.ptr.block_table + offset(seq.number, stride[0])
    return tl.load(table + offset(slot.to(tl.uint32) // C.page_size, stride[1]), mask)


@triton.jit
def _valid_page(args: Args, entry: tl.tensor) -> tl.tensor:
    return _clamp(entry, 0, args.size.pages - 1)


@triton.jit
def page_of(
    args: Args, seq: SeqInfo, slot: tl.tensor, mask: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The page that holds the sequence's `slot`. Where `mask` is false, it is any valid page."""
    return _valid_page(args, _table_entry(args, seq, slot, mask, C))


@triton.jit
def find_pages(args: Args, seq: SeqInfo, first: tl.tensor, end: tl.tensor, C: tl.constexpr) -> Any:
    """The page of each run of the tile that starts at key `first`; or if unpaged, the sequence."""
    if args.ptr.block_table is None:
        return seq.number
    else:
        leader = tl.minimum(first + tl.arange(0, C.block_n // C.page_run) * C.page_run, end - 1)
        return _table_entry(args, seq, seq.k_start + leader, None, C)


@triton.jit
def tile_keys(first: tl.tensor, C: tl.constexpr, INTERLEAVES: tl.constexpr) -> tl.tensor:
    """The keys of a tile, in the order of its rows. `INTERLEAVES` takes one from each run in turn.

    A thread loads rows that lie far apart. Interleaved, they share a page, which it looks up once.
    """
    within, RUNS = tl.arange(0, C.block_n), C.block_n // C.page_run
    return first + (within % RUNS * C.page_run + within // RUNS if INTERLEAVES else within)


@triton.jit
def keys_in_pages(
    args: Args,
    seq: SeqInfo,
    kv_head: tl.tensor,
    pages: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
    MAY_END: tl.constexpr,
    INTERLEAVES: tl.constexpr = False,
) -> Place:
    """Locates the tile that starts at the sequence's key `first`, given `find_pages`.

    Keys from `end` on repeat the last key. Masking their scores is cheaper than a masked load.
    """
    if C.page_size and C.page_run > 1:  # Shows the compiler that a key's slot in its run is fixed.
        first = (tl.cast(first, tl.uint32) // C.page_run * C.page_run).to(tl.int32)
    keys = tile_keys(first, C, INTERLEAVES)
    slot = seq.row_start + seq.k_start + (tl.minimum(keys, end - 1) if MAY_END else keys)
    slot = slot.to(tl.uint32)
    if C.page_size:
        pages, slot = _valid_page(args, pages), slot % C.page_size
        if C.page_run > 1:
            runs = tl.broadcast_to(pages[:, None], [C.block_n // C.page_run, C.page_run])
            pages = tl.reshape(runs.T if INTERLEAVES else runs, [C.block_n])
    return Place(pages, slot, kv_head)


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
    pages = find_pages(args, seq, first, end, C)
    return keys_in_pages(args, seq, kv_head, pages, first, end, C, MAY_END)


@triton.jit
def load_words(
    cache: tl.tensor,
    stride: tl.tuple,
    place: Place,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    S: tl.constexpr,
    mask: tl.tensor = None,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """Loads the words that hold elements `FIRST` to `FIRST + COUNT` of each head."""
    END: tl.constexpr = FIRST + COUNT if S.dim > FIRST + COUNT else S.dim
    starts, first = head_starts(stride, place, S.vector), FIRST // S.planes
    return load_heads(
        cache, starts, stride[3], END // S.planes, COUNT // S.planes, first, mask, TRANSPOSED
    )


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
def first_row_terms(args: Args, seq: SeqInfo, kv_head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The address of a sequence's (LSE, delta) pairs for the backward pass, in row order."""
    token = (outer_of(args, seq) * args.size.kv_heads + kv_head) * args.size.queries + seq.q_start
    return args.ptr.row_terms + 2 * C.group * token


@triton.jit
def with_sinks(args: Args, rows: Rows, state: State) -> State:
    if args.ptr.sinks is not None:
        sink = tl.load(args.ptr.sinks + offset(rows.head, args.stride.sinks[0]))
        state = fold_sink(state, sink.to(tl.float32))
    return state


@triton.jit
def store_result(args: Args, seq: SeqInfo, rows: Rows, state: State, C: tl.constexpr) -> None:
    owner, own_rows = owners(args, seq, rows)
    out, lse = normalise(with_sinks(args, rows, state))
    if C.v.has_shift and args.ptr.out.dtype.element_ty == tl.float16:
        # A quantisation scale that was rounded up could overflow the largest value to infinity.
        out = tl.where(out > 65504.0, 65504.0, tl.where(out < -65504.0, -65504.0, out))
    element = tl.arange(0, C.v.block)[None, :]
    address = args.ptr.out + out_offsets(args, owner, own_rows, C)[:, None] + element
    tl.store(address, out, own_rows.live[:, None] & (element < C.v.dim))
    if args.ptr.lse is not None:
        tl.store(args.ptr.lse + lse_offsets(args, owner, own_rows, C), lse, own_rows.live)
