"""Dropout. The mask depends only on the seed and a weight's indices, so each pass recomputes it."""

import triton
import triton.language as tl

from ..attention.addressing import Rows, SeqInfo
from ..attention.arguments import Args
from ..attention.scores import by_key, by_row


@triton.jit
def dropped(
    args: Args, seq: SeqInfo, rows: Rows, keys: tl.tensor, x: tl.tensor, KEYS_FIRST: tl.constexpr
) -> tl.tensor:
    """Zeroes `x` where a weight is dropped, and scales the rest by 1 / (1 - p)."""
    if args.ptr.seed is None:
        return x
    else:
        # Philox per weight would triple a tile's work, so Philox runs per row to key a cheap hash.
        query, head = rows.query.to(tl.uint32), rows.head.to(tl.uint32)
        zero = tl.zeros_like(query)
        b = zero + seq.number.to(tl.uint32)
        key0, key1, _, _ = tl.philox(tl.load(args.ptr.seed), query, head, b, zero)
        bits = by_key(keys.to(tl.uint32), KEYS_FIRST) + by_row(key0, KEYS_FIRST)
        bits = (bits ^ (bits >> 16)) * 0x7FEB352D
        bits = (bits ^ (bits >> 15) ^ by_row(key1, KEYS_FIRST)) * 0x5BD1E995
        bits = (bits ^ (bits >> 16)) * 0x2C1B3C6D
        is_kept = (bits >> 1).to(tl.int32) >= args.grid.drop_below
        return tl.where(is_kept, x * args.grid.keep_gain, 0.0)
