"""L2 prefetches and compiler hints. Those written in PTX run only if the tuning table asks."""

import triton
import triton.language as tl

from ..attention.addressing import find_keys, load_sequence, query_offsets, tile_rows
from ..attention.arguments import Args
from ..attention.scores import visible_keys
from ..common.memory import Place, head_starts, offset
from ..common.sync import await_grid


@triton.jit
def _plain_condition(condition: tl.tensor, disable_licm: tl.constexpr) -> tl.tensor:
    return condition


# Triton 3.4 has no tl.condition, and the interpreter treats every tl.condition as True.
_has_condition = hasattr(tl, "condition") and isinstance(_plain_condition, triton.JITFunction)
loop_condition = tl.condition if _has_condition else _plain_condition


@triton.jit
def _to_l2(addresses: tl.tensor, mask: tl.tensor) -> None:
    ptx: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0"
    operands = (addresses, mask.to(tl.int32))
    tl.inline_asm_elementwise(ptx, "=r,l,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def await_previous_kernel(args: Args) -> None:
    if args.ptr.kv_lens is not None:
        # L2 is never stale, so prefetching before the wait is safe. Only program 0 prefetches,
        # or every program's requests would queue.
        b = tl.arange(0, 128) * 8
        mask = (b < args.size.batch) & (tl.program_id(0) == 0)
        _to_l2(args.ptr.kv_lens + offset(b, args.stride.kv_lens[0]), mask)
    await_grid()


@triton.jit
def _prefetch_heads(starts: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    word = (tl.arange(0, (BLOCK + 63) // 64) * 64)[None, :]
    _to_l2(starts + word, word < WORDS)


@triton.jit
def _prefetch_cache(cache: tl.tensor, stride: tl.tuple, place: Place, S: tl.constexpr) -> None:
    starts = cache + head_starts(stride, place, S.vector)
    _prefetch_heads(starts, S.dim // S.planes, S.block // S.planes)


@triton.jit
def prefetch_tile(
    args: Args, b: tl.tensor, kv_head: tl.tensor, tile: tl.tensor, C: tl.constexpr
) -> None:
    """Prefetches sequence `b`'s queries and one tile of K and V, ahead of the loop's set-up."""
    K: tl.constexpr = C.k
    V: tl.constexpr = C.v
    ptr, seq = args.ptr, load_sequence(args, b, C)
    start, end = visible_keys(args, seq, 0, seq.q_len - 1)
    start += tile.to(tl.int32) * C.block_n
    if start < end:
        q = query_offsets(args, seq, tile_rows(seq, kv_head, 0, C.rows, C), C)
        _prefetch_heads(ptr.q + q, K.dim, K.block)
        place = find_keys(args, seq, kv_head, start, end, C)
        _prefetch_cache(ptr.k, args.stride.k, place, K)
        if not C.v_in_k:
            _prefetch_cache(ptr.v, args.stride.v, place, V)
