"""Dropout whose mask depends only on the seed and a weight's place, so every pass can remake it."""

import triton
import triton.language as tl

from ..attention.addressing import Rows, SeqInfo
from ..attention.arguments import Args
from ..attention.scores import by_key, by_row


@triton.jit
def dropped(
    args: Args, seq: SeqInfo, rows: Rows, keys: tl.tensor, x: tl.tensor, KEYS_FIRST: tl.constexpr
) -> tl.tensor:
    """`x` with the dropped weights' entries zeroed, and the others scaled up."""
    if args.ptr.seed is None:
        return x
    else:
        # Philox for each weight would triple a tile's work. So it keys a hash for each row.
        query, head = rows.query.to(tl.uint32), rows.head.to(tl.uint32)
        zero = tl.zeros_like(query)
        b = zero + seq.number.to(tl.uint32)
        before, between, _, _ = tl.philox(tl.load(args.ptr.seed), query, head, b, zero)
        bits = by_key(keys.to(tl.uint32), KEYS_FIRST) + by_row(before, KEYS_FIRST)
        bits = (bits ^ (bits >> 16)) * 0x7FEB352D
        bits = (bits ^ (bits >> 15) ^ by_row(between, KEYS_FIRST)) * 0x5BD1E995
        bits = (bits ^ (bits >> 16)) * 0x2C1B3C6D
        is_kept = (bits >> 1).to(tl.int32) >= args.grid.drop_below
        return tl.where(is_kept, x * args.grid.keep_gain, 0.0)
