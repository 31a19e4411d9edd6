"""Seeded random attention calls that mix every layout and option."""

from itertools import accumulate

import torch

from tests.support.harness import DEVICE, NAN, ints, randn

SIZES = [(16, 16), (64, 64), (8, 8), (40, 40), (24, 16), (32, 72)]


def restride(x, rng):
    """`x` with the same values, and randomly chosen strides."""
    kind = rng.choice(["same", "same", "heads first", "sliced", "every other"])
    if kind == "heads first":
        return x.transpose(-2, -3).contiguous().transpose(-2, -3)
    if kind == "sliced":
        return torch.nn.functional.pad(x, (1, 2), value=NAN)[..., 1:-2]
    return torch.stack([x, torch.full_like(x, NAN)], -1)[..., 0] if kind == "every other" else x


def random_keys(rng, batch, index):
    """Returns k's leading shape, the layout's options, k's live slots, and a bias's width."""
    layout = rng.choice(["dense", "paged", "packed"])
    options, room = {}, [rng.choice([1, 17, 64, 150])] * batch
    if layout == "paged":
        page = rng.choice([1, 3, 16, 48])
        width = -(-room[0] // page)
        table = torch.randperm(batch * width + 1)[1:].view(batch, width)
        shape, room = (batch * width + 1, page), [width * page] * batch
        slots = list((table[..., None] * page + torch.arange(page)).flatten(1))
        options["block_table"] = table.to(DEVICE, index)
    elif layout == "packed":
        room = [rng.randint(0, room[0]) for _ in range(batch)]
        shape, slots = (sum(room) + rng.randint(0, 2),), torch.arange(sum(room)).split(room)
        options["cu_seqlens_k"] = ints([0, *accumulate(room)], index)
        if rng.random() < 0.5:
            options["max_seqlen_k"] = max(room) + rng.randint(0, 1)
    else:
        shape, slots = (batch, room[0]), torch.arange(sum(room)).split(room)

    starts, lens = [0] * batch, room
    if rng.random() < 0.3:
        starts = [rng.randint(0, n // 2) for n in room]
        lens = [n - start for n, start in zip(room, starts, strict=True)]
        options["kv_starts"] = ints(starts, index)
    if rng.random() < 0.7:
        lens = [rng.choice([n, rng.randint(0, n)]) for n in lens]
        options["kv_lens"] = ints(lens, index)
    live = [row[s : s + n] for row, s, n in zip(slots, starts, lens, strict=True)]
    width = options.get("max_seqlen_k", shape[0] if layout == "packed" else room[0])
    return shape, options, torch.cat(live), width


def random_terms(rng, full_shape, dtype):
    batch, heads, queries = full_shape[:3]
    shape = [rng.choice([1, n, n]) for n in full_shape][rng.choice([0, 0, 1, 3]) :]
    choices = {
        "scale": rng.choice([0.05, 0.3, -0.2]),
        "causal": True,
        "align": "top_left",
        "window": (rng.choice([None, 0, 5, 70]), rng.choice([None, 0, 3])),
        "softcap": rng.choice([0.7, 30.0]),
        "alibi_slopes": randn(*rng.choice([(heads,), (batch, heads)])).abs() / 8,
        "sinks": randn(heads, dtype=rng.choice([dtype, torch.float32])),
        "bias": rng.choice([randn(*shape), randn(*shape, dtype=dtype), randn(*shape) > -0.5]),
        "num_splits": rng.choice([1, 2, 5]),
        "draft_mask": randn(batch, queries, queries).mT > -0.3,
    }
    return {name: value for name, value in choices.items() if rng.random() < 0.35}


def random_call(rng, dtypes, sizes=SIZES, query_counts=(1, 1, 2, 11)):
    torch.manual_seed(rng.getrandbits(32))
    dtype, index = rng.choice(dtypes), rng.choice([torch.int32, torch.int64])
    batch, kv_heads = rng.randint(1, 4), rng.randint(1, 2)
    heads = kv_heads * rng.choice([1, 3, 4, 8])
    dim, value_dim = rng.choice(sizes)

    k_shape, options, live, width = random_keys(rng, batch, index)
    queries = rng.choice(query_counts)
    q_shape = (batch, queries)
    if rng.random() < 0.3:
        counts = [rng.randint(0, queries) for _ in range(batch)]
        q_shape = (sum(counts) + rng.randint(0, 1),)
        options["cu_seqlens_q"] = ints([0, *accumulate(counts)], index)
        if rng.random() < 0.5:
            options["max_seqlen_q"] = queries
        queries = options.get("max_seqlen_q", q_shape[0])
    options |= random_terms(rng, (batch, heads, queries, width), dtype)

    def cache(size):
        x = torch.full((*k_shape, kv_heads, size), NAN, dtype=dtype, device=DEVICE)
        x.view(-1, kv_heads, size)[live] = randn(len(live), kv_heads, size, dtype=dtype)
        return restride(x, rng)

    q = restride(randn(*q_shape, heads, dim, dtype=dtype), rng)
    return q, cache(dim), cache(value_dim), options
