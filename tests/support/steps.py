"""A serving engine's steps, from lengths, with NaN in every slot that no query may read."""

from itertools import accumulate

import torch

from tests.support.caches import in_kind
from tests.support.harness import DEVICE, NAN, ints, randn


def step(
    lengths, *, layout=16, heads=(8, 2), dims=(128, 128), dtype=torch.float16, kind=None, start=0,
    margin=0, **options,
):  # fmt: skip
    """q, k, v and the options for sequences of (queries, keys).

    `layout` is a page size, "ragged" or "packed". Each sequence's keys begin at slot `start`, and
    `margin` tokens that are in no sequence lie at both ends of what is packed.
    """
    queries, keys = zip(*lengths, strict=True)
    room, batch = [start + n for n in keys], len(lengths)
    if layout == "packed":
        offsets = list(accumulate(room, initial=margin))
        shape, slots = (offsets[-1] + margin,), [x + torch.arange(max(room)) for x in offsets[:-1]]
        options |= {"cu_seqlens_k": ints(offsets), "max_seqlen_k": max(room)}
    elif layout == "ragged":
        shape = batch, max(room) + 3
        slots = torch.arange(batch * shape[1]).view(shape)
    else:
        width = max(room) // layout + 1
        table = torch.randperm(batch * width).view(batch, width)
        shape = batch * width, layout
        slots = (table[..., None] * layout + torch.arange(layout)).flatten(1)
        options["block_table"] = table.to(DEVICE, torch.int32)

    left = (options.get("window") or [None])[0]
    unseen = [0 if left is None else max(k - q - left, 0) for q, k in lengths]
    spans = zip(slots, unseen, room, strict=True)
    live = torch.cat([row[start + first : end] for row, first, end in spans])

    def cache(dim):
        x = torch.full((*shape, heads[1], dim), NAN, dtype=dtype, device=DEVICE)
        x.view(-1, heads[1], dim)[live] = randn(len(live), heads[1], dim, dtype=dtype)
        return in_kind(x, kind)

    k = cache(dims[0])
    options |= {"kv_lens": ints(keys)} | ({"kv_starts": ints([start] * batch)} if start else {})
    options["cu_seqlens_q"] = ints(list(accumulate(queries, initial=margin)))
    q = randn(sum(queries) + 2 * margin, heads[0], dims[0], dtype=dtype)
    return q, k, k[..., :512] if dims[0] == 576 else cache(dims[1]), options


def without_nan(cache):
    """For the oracle, which multiplies keys outside a window by a weight of 0."""
    is_tensor = isinstance(cache, torch.Tensor)
    return (cache.double() if is_tensor else cache.dequantize(torch.float64)).nan_to_num()


def check_step(harness, q, k, v, options):
    return harness.check(q, k, v, clean=(without_nan(k), without_nan(v)), **options)
