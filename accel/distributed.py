"""Attention over keys that are sharded across the ranks of a `torch.distributed` group.

Every rank of the group must make the same calls, in the same order.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel._accelerators.lookup import get_accelerator
from accel._api import attention as api
from accel._common.checks import FLOATS, check_count, check_shape, check_tensor
from accel._common.torch_state import GRADIENTS, autocast, context_needs
from accel._quant.kv import Cache

__all__ = ["attention", "decode_attention", "init_process_group"]

_FOR_NEWEST_RANK = ("causal", "draft_mask", "draft_depths", "sinks")
_BY_POSITION = ("window", "alibi_slopes", "align")
_CONTEXT_OPTIONS = (
    "causal", "window", "alibi_slopes", "scale", "softcap", "sinks", "dropout_p", "return_lse",
    "backend",
)  # fmt: skip


def _collective(*names: str) -> Any:
    """The first of `names` that exists, since newer releases of torch renamed the collectives."""
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


def _all_gather(every: Tensor, own: Tensor, group: dist.ProcessGroup | None) -> None:
    _collective("all_gather_single", "all_gather_into_tensor")(every, own, group=group)


def _reduce_scatter(own: Tensor, every: Tensor, group: dist.ProcessGroup | None) -> None:
    _collective("reduce_scatter_single", "reduce_scatter_tensor")(own, every, group=group)


def init_process_group(**options: Any) -> None:
    """Starts torch's default group with the accelerator's own backend: NCCL, XCCL or gloo."""
    dist.init_process_group(get_accelerator().communication_backend_name(), **options)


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
    _all_gather(every.view(-1), own, group)
    lses = every[:, : lse.nbytes].view(lse.dtype).reshape(ranks, *lse.shape)
    outs = every[:, lse.nbytes : lse.nbytes + out.nbytes].view(out.dtype).reshape(ranks, *out.shape)
    out, lse = api.merge(outs, lses, backend=options.get("backend"))
    return (out, lse) if return_lse else out


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    lengths: Sequence[int] | None = None,
    **options: Any,
) -> Any:
    """Context-parallel attention, with gradients. Ranks hold consecutive slices of the tokens.

    Each rank gives its `[B, tokens, H, D]` and gets its queries' attention over all the keys.
    Every rank must run the backward pass. Gradients of `sinks` and `alibi_slopes` are this rank's
    share, to be summed as any parameter's are.

    Args:
        lengths: each rank's number of keys. If omitted, the ranks exchange them, costing a sync.
        options: `causal`, `window`, `alibi_slopes`, `scale`, `softcap`, `sinks`, `dropout_p`,
            `return_lse` and `backend`. `window` and `alibi_slopes` need `causal`.
    """
    q, k, v = autocast(q, k, v)
    _check_context_call(q, k, v, options)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if lengths is None:
        counts = k.new_empty(ranks, dtype=torch.int64)
        _all_gather(counts, counts.new_full((1,), k.shape[1]), group)
        lengths = counts.tolist()
    lengths = [check_count("lengths", length, 0) for length in lengths]
    if len(lengths) != ranks or lengths[rank] != k.shape[1]:
        raise ValueError(
            f"lengths: expected {ranks} of them, with {k.shape[1]} for rank {rank}, got {lengths}"
        )

    own = torch.cat([k, v], -1).transpose(0, 1)
    if k.shape[1] == 0:  # A rank with no keys must still join the backward collective.
        own = own if own.requires_grad else own.requires_grad_(q.requires_grad)
    every = _AllGather.apply(own, lengths, group).transpose(0, 1)  # type: ignore[no-untyped-call]
    if options.get("causal"):  # End with this rank's keys, as bottom-right alignment expects.
        every = every[:, : sum(lengths[: rank + 1])]
    return api.attention(q, *every.split([k.shape[-1], v.shape[-1]], -1), **options)


def _check_context_call(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, FLOATS if x is q else (q.dtype,), q)
        check_shape(name, x, ("batch", None), ("tokens", None), ("heads", None), ("dim", None))
    check_shape("v", v, *zip(("batch", "keys", "kv_heads"), k.shape, strict=False), ("dim", None))
    for need in set(context_needs((q, k, v))) - {GRADIENTS}:
        raise ValueError(f"distributed.attention does not support {need}")
    for name, value in options.items():
        if name not in _CONTEXT_OPTIONS:
            raise TypeError(f"{name}: expected one of the options {', '.join(_CONTEXT_OPTIONS)}")
        if name in _BY_POSITION and value is not None and not options.get("causal"):
            raise ValueError(f"{name}: across ranks, it needs causal=True")
    if options.get("causal") and q.shape[1] != k.shape[1]:
        raise ValueError(f"q: expected k's {k.shape[1]} tokens for causal=True, got {q.shape[1]}")


class _AllGather(torch.autograd.Function):
    """Joins the ranks' tensors along axis 0. Its gradient is a reduce-scatter."""

    @staticmethod
    def forward(
        ctx: Any, own: Tensor, lengths: list[int], group: dist.ProcessGroup | None
    ) -> Tensor:
        ctx.lengths, ctx.group, longest = lengths, group, max(lengths)
        every = own.new_empty(len(lengths) * longest, *own.shape[1:])
        _all_gather(every, _padded(own, longest), group)
        if min(lengths) == longest:
            return every
        return torch.cat([x[:n] for x, n in zip(every.split(longest), lengths, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("accel.distributed.attention has no second derivative")
        lengths, longest = ctx.lengths, max(ctx.lengths)
        every = torch.cat([_padded(x, longest) for x in gradient.split(lengths)])
        own = every.new_empty(longest, *every.shape[1:])
        _reduce_scatter(own, every, group=ctx.group)
        return own[: lengths[dist.get_rank(ctx.group)]], None, None


def _padded(x: Tensor, length: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1) + (0, length - len(x))).contiguous()
