"""FlashAttention-3's `flash_attn_interface`. Its conventions are flash-attn 2's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accel.compat import flash_attn
from accel.compat.flash_attn import _NAMES, _as_int, _attend, _renamed, _terms, _unpacked

__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]

_Optional = Tensor | None


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False,
    qv: _Optional = None, q_descale: _Optional = None, k_descale: _Optional = None,
    v_descale: _Optional = None, window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """q is `[B, Sq, H, D]`. With `return_attn_probs`, returns the output and the LSE."""
    _refuse_unserved(qv, q_descale, k_descale, v_descale, attention_chunk, pack_gqa, sm_margin)
    terms = softmax_scale, causal, window_size, softcap
    return _run(q, k, v, {}, terms, num_splits, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, seqused_q: _Optional = None, seqused_k: _Optional = None,
    softmax_scale: float | None = None, causal: bool = False, qv: _Optional = None,
    q_descale: _Optional = None, k_descale: _Optional = None, v_descale: _Optional = None,
    window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """q, k and v are `[total, H, D]`. Sequence b uses only its first `seqused_k[b]` keys."""
    _refuse_unserved(qv, q_descale, k_descale, v_descale, attention_chunk, pack_gqa, sm_margin)
    _refuse(seqused_q=seqused_q)
    layout = {
        "cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": _as_int(max_seqlen_q),
        "cu_seqlens_k": cu_seqlens_k, "max_seqlen_k": _as_int(max_seqlen_k), "kv_lens": seqused_k,
    }  # fmt: skip
    terms = softmax_scale, causal, window_size, softcap
    return _run(q, k, v, layout, terms, num_splits, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False,
    q_descale: _Optional = None, k_descale: _Optional = None, v_descale: _Optional = None,
    window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    deterministic: bool = False, num_heads_q: int | None = None, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """qkv is `[B, S, 3, H, D]`, or `[B, S, num_heads_q + 2 Hk, D]`."""
    _refuse_unserved(None, q_descale, k_descale, v_descale, attention_chunk, None, sm_margin)
    q, k, v = split_heads(qkv, num_heads_q)
    terms = softmax_scale, causal, window_size, softcap
    return _run(q, k, v, {}, terms, 1, deterministic, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: _Optional = None, v: _Optional = None,
    qv: _Optional = None, rotary_cos: _Optional = None, rotary_sin: _Optional = None,
    cache_seqlens: Tensor | int | None = None, cache_batch_idx: _Optional = None,
    cache_leftpad: _Optional = None, page_table: _Optional = None, cu_seqlens_q: _Optional = None,
    cu_seqlens_k_new: _Optional = None, max_seqlen_q: int | None = None,
    rotary_seqlens: _Optional = None, q_descale: _Optional = None, k_descale: _Optional = None,
    v_descale: _Optional = None, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    rotary_interleaved: bool = True, scheduler_metadata: _Optional = None, num_splits: int = 0,
    pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """As flash-attn 2's. `max_seqlen_q` bounds only packed queries, which are refused."""
    _refuse_unserved(qv, q_descale, k_descale, v_descale, attention_chunk, pack_gqa, sm_margin)
    _refuse(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new)
    _refuse(rotary_seqlens=rotary_seqlens, scheduler_metadata=scheduler_metadata)
    return flash_attn.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
        cache_leftpad, page_table, softmax_scale, causal, window_size, softcap, rotary_interleaved,
        None, num_splits, return_softmax_lse,
    )  # fmt: skip


def split_heads(qkv: Tensor, q_heads: int | None) -> Sequence[Tensor]:
    """q, k and v from `[B, S, 3, H, D]`, or from `[B, S, q_heads + 2 Hk, D]`."""
    if q_heads is None or qkv.dim() != 4:
        return _unpacked("qkv", qkv, 3, 5)
    kv_heads, spare = divmod(qkv.shape[2] - q_heads, 2)
    if spare or min(q_heads, kv_heads) < 1:
        raise RuntimeError(f"qkv: expected {q_heads} + 2 Hk heads, got {qkv.shape[2]}")
    return torch.split(qkv, [q_heads, kv_heads, kv_heads], 2)


def _run(
    q: Tensor, k: Tensor, v: Tensor, layout: dict[str, Any],
    terms: tuple[float | None, bool, Sequence[int], float], num_splits: int, deterministic: bool,
    wants_lse: bool,
) -> Any:  # fmt: skip
    try:
        options = layout | _terms(*terms, None)
        if num_splits > 1:  # The default of 1 is not a request, and would rule out faster kernels.
            options["num_splits"] = num_splits
        result = _attend(q, k, v, options, 0.0, deterministic, wants_lse)
    except (TypeError, ValueError) as error:
        raise _renamed(error, _NAMES | {"kv_lens": "seqused_k"}) from error
    return result[:2] if wants_lse else result


def _refuse_unserved(
    qv: _Optional, q_descale: _Optional, k_descale: _Optional, v_descale: _Optional,
    attention_chunk: int, pack_gqa: bool | None, sm_margin: int,
) -> None:  # fmt: skip
    _refuse(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    _refuse(attention_chunk=attention_chunk or None, sm_margin=sm_margin or None)
    _refuse(pack_gqa=None if pack_gqa else pack_gqa)  # accel always packs a KV head's queries.


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(
                f"{name}: accel stands in for FlashAttention-3 here, and takes only the default"
            )
