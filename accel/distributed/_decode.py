"""Decoding against a cache whose keys are sharded across ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel._api import attention as api
from accel._common.checks import check_count
from accel._common.torch_state import context_needs
from accel._quant.cache import Cache
from ._collectives import all_gather

_FOR_NEWEST_RANK = ("causal", "draft_mask", "draft_depths", "sinks")
_BY_POSITION = ("window", "alibi_slopes", "align")


def decode_attention(
    q: Tensor,
    k: Cache,
    v: Cache,
    *,
    group: dist.ProcessGroup | None = None,
    newest_rank: int | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Every rank gives the same `q` and its own keys, and gets the attention over all of them.

    Only outputs and LSEs are exchanged, in one all-gather. There are no derivatives.

    Args:
        newest_rank: the rank of the group whose keys end with the queries' own, and so the one that
            applies `causal`, `draft_mask` and `sinks`. By default it is the last.
        options: as for `accel.attention`, applied to this rank's keys. `window`, `alibi_slopes`
            and `align` are refused, as they need a key's position in the whole sequence.
    """
    ranks = dist.get_world_size(group)
    newest = ranks - 1 if newest_rank is None else check_count("newest_rank", newest_rank, 0)
    if newest >= ranks:
        raise ValueError(f"newest_rank: expected 0 to {ranks - 1}, got {newest}")
    for name in _BY_POSITION:
        value = options.get(name)
        if value is not None and not (isinstance(value, str) and value == "bottom_right"):
            raise ValueError(f"{name}: a rank does not know where its keys lie in the sequence")
    given = [x for x in (q, k, v, *options.values()) if isinstance(x, Tensor)]
    if needs := context_needs(given):
        raise ValueError(f"decode_attention does not support {needs[0]}; use distributed.attention")
    if dist.get_rank(group) != newest:
        options = {name: x for name, x in options.items() if name not in _FOR_NEWEST_RANK}

    out, lse = api.attention(q, k, v, return_lse=True, **options)
    if out.numel() == 0:
        return (out, lse) if return_lse else out
    # Send bytes, so that one all-gather carries both dtypes. Padding keeps each LSE aligned.
    padding = out.new_zeros(-out.nbytes % lse.element_size(), dtype=torch.uint8)
    own = torch.cat([lse.flatten().view(torch.uint8), out.flatten().view(torch.uint8), padding])
    every = own.new_empty(ranks, len(own))
    all_gather(every.view(-1), own, group)
    lses = every[:, : lse.nbytes].view(lse.dtype).reshape(ranks, *lse.shape)
    outs = every[:, lse.nbytes : lse.nbytes + out.nbytes].view(out.dtype).reshape(ranks, *out.shape)
    out, lse = api.merge(outs, lses, backend=options.get("backend"))
    return (out, lse) if return_lse else out
