"""Head-parallel attention: an all-to-all trades each rank's slice of the tokens for some heads."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel._api import attention as api
from accel._common.checks import FLOATS, check_tensor
from ._collectives import AllToAll

_BY_HEAD = ("sinks", "alibi_slopes")


def attend_by_heads(
    q: Tensor, k: Tensor, v: Tensor, lengths: list[int], group: dist.ProcessGroup | None,
    options: dict[str, Any],
) -> Any:  # fmt: skip
    rank, ranks, heads = dist.get_rank(group), len(lengths), q.shape[-2]
    _check_heads(heads, k.shape[-2], ranks)
    if k.shape[-2] < ranks:  # Neighbouring ranks each get a copy of the KV head that they share.
        k, v = (x.repeat_interleave(ranks // x.shape[-2], -2) for x in (k, v))
    options = options | {
        name: _own_heads(name, options[name], q, rank, ranks)
        for name in _BY_HEAD
        if options.get(name) is not None
    }
    alike = [lengths[rank]] * ranks

    # One exchange carries q, k and v, as `[ranks, tokens, (batch,) one rank's heads * dim]`.
    shares = [x.movedim(-3, 0).unflatten(-2, (ranks, -1)).movedim(-3, 0) for x in (q, k, v)]
    sent = torch.cat([x.flatten(-2) for x in shares], -1).flatten(0, 1)
    received = AllToAll.apply(sent, alike, lengths, group)  # type: ignore[no-untyped-call]
    parts = received.split([x.shape[-2:].numel() for x in shares], -1)
    pairs = zip(parts, shares, strict=True)
    q, k, v = (x.unflatten(-1, share.shape[-2:]).movedim(0, -3) for x, share in pairs)

    def to_own_tokens(x: Tensor) -> Tensor:
        """From all the tokens of this rank's heads to all the heads of this rank's tokens."""
        rows: Tensor = AllToAll.apply(x.movedim(-3, 0), lengths, alike, group)  # type: ignore[no-untyped-call]
        by_rank: Tensor = rows.unflatten(0, (ranks, lengths[rank]))
        return by_rank.movedim((0, 1), (-3, -4)).flatten(-3, -2).contiguous()

    result = api.attention(q, k, v, **options)
    if not options.get("return_lse"):
        return to_own_tokens(result)
    out, lse = result
    return to_own_tokens(out), to_own_tokens(lse.mT[..., None])[..., 0].mT.contiguous()


def _check_heads(heads: int, kv_heads: int, ranks: int) -> None:
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"q: expected a multiple of k's {kv_heads} heads, got {heads}")
    if not heads or heads % ranks:
        raise ValueError(f"q: expected heads that divide among {ranks} ranks, got {heads}")
    if kv_heads % ranks and ranks % kv_heads:
        raise ValueError(f"k: expected a multiple or a divisor of {ranks} heads, got {kv_heads}")


def _own_heads(name: str, x: Tensor, q: Tensor, rank: int, ranks: int) -> Tensor:
    if check_tensor(name, x, FLOATS, q).shape[-1:] != q.shape[-2:-1]:
        raise ValueError(f"{name}: expected all {q.shape[-2]} heads last, got {list(x.shape)}")
    return x.chunk(ranks, -1)[rank]
