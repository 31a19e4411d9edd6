"""Context parallelism: each rank holds a slice of the tokens."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from accel._api import attention as api
from accel._common.checks import FLOATS, check_count, check_shape, check_tensor
from accel._common.torch_state import GRADIENTS, autocast, context_needs
from ._collectives import AllGather, all_gather
from ._heads import attend_by_heads

_SHARED_OPTIONS = (
    "causal", "window", "alibi_slopes", "scale", "softcap", "sinks", "dropout_p", "return_lse",
    "backend",
)  # fmt: skip
_LAYOUTS = "kv_lens", "kv_starts", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
_OPTIONS = {"queries": _SHARED_OPTIONS, "heads": (*_SHARED_OPTIONS, *_LAYOUTS)}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    lengths: Sequence[int] | None = None,
    parallel: Literal["queries", "heads"] = "queries",
    **options: Any,
) -> Any:
    """Context-parallel attention, with gradients. Ranks hold consecutive slices of the tokens.

    Each rank gives its `[B, tokens, H, D]` and gets its queries' attention over all the keys.
    Every rank must run the backward pass. Gradients of `sinks` and `alibi_slopes` are this rank's
    share, to be summed as any parameter's are.

    Args:
        lengths: each rank's number of keys. If omitted, the ranks exchange them, costing a sync.
        parallel: with "queries", each rank gathers all the keys for its own queries. With "heads",
            each rank attends over all the tokens for a share of the heads.
        options: `causal`, `window`, `alibi_slopes`, `scale`, `softcap`, `sinks`, `dropout_p`,
            `return_lse` and `backend`. With "queries", `window` and `alibi_slopes` need `causal`.
            "heads" also takes packed tensors, and the lengths and offsets of the whole batch.
    """
    q, k, v = autocast(q, k, v)
    _check_call(q, k, v, parallel, options)
    lengths = _all_lengths(lengths, k, group)
    attend = attend_by_heads if parallel == "heads" else _attend_by_queries
    return attend(q, k, v, lengths, group, options)


def _all_lengths(
    lengths: Sequence[int] | None, k: Tensor, group: dist.ProcessGroup | None
) -> list[int]:
    rank, ranks, own = dist.get_rank(group), dist.get_world_size(group), k.shape[-3]
    if lengths is None:
        counts = k.new_empty(ranks, dtype=torch.int64)
        all_gather(counts, counts.new_full((1,), own), group)
        lengths = counts.tolist()
    lengths = [check_count("lengths", length, 0) for length in lengths]
    if len(lengths) != ranks or lengths[rank] != own:
        raise ValueError(
            f"lengths: expected {ranks} of them, with {own} for rank {rank}, got {lengths}"
        )
    return lengths


def _attend_by_queries(
    q: Tensor, k: Tensor, v: Tensor, lengths: list[int], group: dist.ProcessGroup | None,
    options: dict[str, Any],
) -> Any:  # fmt: skip
    own = torch.cat([k, v], -1).transpose(0, 1)
    if k.shape[1] == 0:  # A rank with no keys must still join the backward collective.
        own = own if own.requires_grad else own.requires_grad_(q.requires_grad)
    every = AllGather.apply(own, lengths, group).transpose(0, 1)  # type: ignore[no-untyped-call]
    if options.get("causal"):  # End with this rank's keys, as bottom-right alignment expects.
        every = every[:, : sum(lengths[: dist.get_rank(group) + 1])]
    return api.attention(q, *every.split([k.shape[-1], v.shape[-1]], -1), **options)


def _check_call(q: Tensor, k: Tensor, v: Tensor, parallel: str, options: dict[str, Any]) -> None:
    if parallel not in _OPTIONS:
        raise ValueError(f"parallel: expected 'queries' or 'heads', got {parallel!r}")
    for name in options.keys() - _OPTIONS[parallel]:
        expected = ", ".join(_OPTIONS[parallel])
        raise TypeError(f"{name}: expected one of the options {expected}, for {parallel=}")
    is_packed = options.get("cu_seqlens_q") is not None
    if is_packed != (options.get("cu_seqlens_k") is not None):
        raise ValueError("cu_seqlens_q, cu_seqlens_k: expected both or neither")
    axes = ("batch", "tokens", "heads")[is_packed:]
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, FLOATS if x is q else (q.dtype,), q)
        check_shape(name, x, *((axis, None) for axis in (*axes, "dim")))
    check_shape("v", v, *zip(axes, k.shape, strict=False), ("dim", None))
    for need in set(context_needs((q, k, v))) - {GRADIENTS}:
        raise ValueError(f"distributed.attention does not support {need}")
    if parallel == "heads":
        tokens = zip(axes[:-1], k.shape, strict=False)
        check_shape("q", q, *tokens, ("heads", None), ("dim", None))
        return
    for name in ("window", "alibi_slopes"):
        if options.get(name) is not None and not options.get("causal"):
            raise ValueError(f"{name}: across ranks, it needs causal=True")
    if options.get("causal") and q.shape[1] != k.shape[1]:
        raise ValueError(f"q: expected k's {k.shape[1]} tokens for causal=True, got {q.shape[1]}")
