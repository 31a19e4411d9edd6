"""Reads each shared prefix once, in plain torch, where the host can read the lengths."""

from collections.abc import Callable
from typing import Any

import torch

from accel._calls.attention import AttentionCall, Result
from accel._calls.prefixes import groups_of
from . import reference


def attend_sharing(call: AttentionCall, attend: Callable[[AttentionCall], Any]) -> Result:
    """`attend` serves a call that has no `prefixes`."""
    assert call.prefixes is not None
    assert call.block_table is not None
    table, page_size, batch = call.block_table, call.k.shape[1], len(call.block_table)
    lens = (
        call.kv_lens.tolist() if call.kv_lens is not None else [table.shape[1] * page_size] * batch
    )
    offsets = [b * call.q.shape[1] for b in range(batch + 1)]
    if call.cu_seqlens_q is not None:
        offsets = call.cu_seqlens_q.tolist()

    starts, groups = [0] * batch, []
    for pages, members in groups_of(call.prefixes):
        tokens: list[int] = []
        for b in members:
            if pages * page_size <= lens[b] - (
                offsets[b + 1] - offsets[b]
            ):  # All its queries see it.
                starts[b] = pages * page_size
                tokens += range(offsets[b], offsets[b + 1])
        groups += [(table[members[0], None, :pages], tokens)] * bool(tokens)

    kv_starts, ends = table.new_tensor([starts, lens])
    suffixes = call._replace(kv_starts=kv_starts, kv_lens=ends - kv_starts, prefixes=None)
    out, lse = attend(suffixes._replace(return_lse=True))
    # With tokens first, one index serves dense and packed queries.
    flat_q, flat_out, flat_lse = call.q.flatten(0, -3), out.flatten(0, -3), lse.mT.flatten(0, -2)
    for prefix_table, tokens in groups:
        prefix_out, prefix_lse = attend(
            AttentionCall(
                flat_q[None, tokens], call.k, call.v, block_table=prefix_table, scale=call.scale,
                softcap=call.softcap, return_lse=True, out_dtype=call.out_dtype,
            )
        )  # fmt: skip
        outs = torch.stack([flat_out[tokens], prefix_out[0]])
        merged, merged_lse = reference.merge(outs, torch.stack([flat_lse[tokens].T, prefix_lse[0]]))
        flat_out[tokens], flat_lse[tokens] = merged, merged_lse.T
    return out, flat_lse.view(lse.mT.shape).mT.contiguous() if call.return_lse else None
