"""The definition of attention, one sequence at a time in fp64. It shares no code with accel."""

import torch

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def dequantized(cache):
    """Decodes a cache from the bit layouts in docs/kv-cache.md."""
    if isinstance(cache, torch.Tensor):
        return cache.float() if cache.element_size() == 1 else cache
    data, scales = cache.data, cache.scales
    if data.dtype == torch.uint8:
        data = torch.stack([data % 16, data // 16], -1).flatten(-2)
    if cache.format == "mxfp4":
        data = torch.tensor(E2M1, device=data.device)[data.long()]
        scales = torch.where(scales == 255, torch.nan, 2 ** (scales.double() - 127))
    values = data.float().double()
    if scales is None or scales.dim() == 1:
        return values if scales is None else values * scales[:, None]

    def spread(x):
        return x.double().repeat_interleave(values.shape[-1] // x.shape[-1], -1)

    if scales.element_size() == 2:
        return values * spread(scales[..., ::2]) + spread(scales[..., 1::2])
    return values * spread(scales)


def attention(
    q, k, v, *, kv_lens=None, kv_starts=None, block_table=None, cu_seqlens_q=None,
    cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, scale=None, causal=False, window=None,
    align="bottom_right", bias=None, softcap=None, alibi_slopes=None, sinks=None, num_splits=None,
    draft_mask=None, batch_invariant=False,
):  # fmt: skip
    """Returns the output and the LSE."""
    k, v = dequantized(k), dequantized(v)
    heads, dim = q.shape[-2:]
    group = heads // k.shape[-2]
    out = q.new_zeros(*q.shape[:-1], v.shape[-1], dtype=torch.float64)
    lse = q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float64)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double())
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    left, right = window or (None, None)

    for b in range(batch):
        rows = b if cu_seqlens_q is None else slice(int(cu_seqlens_q[b]), int(cu_seqlens_q[b + 1]))
        if block_table is not None:
            own = [x[block_table[b].clamp(0, len(k) - 1).long()].flatten(0, 1) for x in (k, v)]
        elif cu_seqlens_k is not None:
            own = [x[int(cu_seqlens_k[b]) : int(cu_seqlens_k[b + 1])] for x in (k, v)]
        else:
            own = [k[b], v[b]]
        start = 0 if kv_starts is None else int(kv_starts[b])
        end = len(own[0]) if kv_lens is None else start + int(kv_lens[b])
        keys, values = (x[start:end].double().repeat_interleave(group, 1) for x in own)
        queries = q[rows].double()

        j = torch.arange(len(keys), device=q.device)
        p = torch.arange(len(queries), device=q.device)[:, None]
        if align == "bottom_right":
            p = p + len(keys) - len(queries)
        keep = torch.ones(heads, len(queries), len(keys), dtype=torch.bool, device=q.device)
        if causal:
            keep &= j <= p
        if left is not None:
            keep &= j >= p - left
        if right is not None:
            keep &= j <= p + right
        if draft_mask is not None and (drafts := min(len(queries), len(keys))):
            keep[..., -drafts:] &= draft_mask[
                b, : len(queries), len(queries) - drafts : len(queries)
            ]

        scores = torch.einsum("ihd,jhd->hij", queries, keys) * (
            dim**-0.5 if scale is None else scale
        )
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            slopes = alibi_slopes.expand(batch, heads)[b].double()
            scores = scores - slopes[:, None, None] * (p - j).abs()
        if bias is not None:
            term = bias[(None,) * (4 - bias.dim())].expand(batch, -1, -1, -1)[b]
            term = term if term.shape[1] == 1 else term[:, : len(queries)]
            term = term if term.shape[2] == 1 else term[:, :, start:end]
            if bias.dtype == torch.bool:
                keep &= term
            else:
                scores = scores + term.double()
        scores = scores.masked_fill(~keep, -torch.inf)
        if sinks is not None:
            scores = torch.cat(
                [scores, sinks.double()[:, None, None].expand(-1, len(queries), 1)], -1
            )

        is_empty = (scores == -torch.inf).all(-1, keepdim=True)
        scores = scores.masked_fill(is_empty, 0)
        weights = scores.softmax(-1).masked_fill(is_empty, 0)[..., : len(keys)]
        out[rows] = torch.einsum("hij,jhd->ihd", weights, values)
        lse[rows] = scores.logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf).T
    return out, lse.mT
