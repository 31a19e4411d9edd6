"""The attention hook: the function that each attention layer of a model calls."""

from typing import Any

import torch
from torch import Tensor

import accel
from accel.op_builder.attention.op import HEADS_FIRST, attend_view
from ._masks import Mask, Options
from ._packed import attend_packed, attend_rows, output_of
from ._positions import Packed
from ._stored import Stored, attend_stored

# Models pass down every keyword of their `forward`, and most mean nothing to attention.
# These change it, in some model or implementation, in a way that accel cannot follow.
_REFUSED = frozenset({
    "output_attentions", "head_mask", "cross_attn_head_mask", "decoder_head_mask",
    "layer_head_mask",
    "indices", "block_indices",  # Sparse attention.
    "sinks",  # Unlike `s_aux`, these differ for each query.
    "block_table", "k_cache", "v_cache", "read_index", "write_index",  # Continuous batching.
    # flash-attn's own names, which a caller would expect to take effect.
    "alibi_slopes", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "softmax_scale", "window_size",
})  # fmt: skip


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Stored,
    value: Tensor | Stored,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, D]`.

    As in eager attention, a mask overrides `is_causal` and `sliding_window`.
    """
    for name, given in others.items():
        if name in _REFUSED and given is not None and given is not False:
            raise ValueError(
                f"{name}: attn_implementation='accel' does not support this argument; "
                "leave it out, or use 'eager'"
            )
    if isinstance(key, Tensor) and isinstance(value, Tensor):
        query, key, value = _broadcast(query, key, value)
    batch, _, queries, _ = query.shape
    keys = key.positions if isinstance(key, Stored) else key.shape[2]

    is_packed = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    used = found = None
    options: Options
    if isinstance(attention_mask, Mask):
        options = attention_mask.options_for(batch)
        if options:
            _check_fit(attention_mask, queries, keys)
        used = attention_mask.used
        if used is not None and position_bias is not None:
            position_bias = position_bias[..., :used]
        packing = attention_mask.packing
        if packing is not None and position_ids is not None and not is_packed:
            found = packing.find(position_ids, query, wants_mask=position_bias is not None)
        if isinstance(found, Tensor):
            options["bias"] = found & options["bias"] if "bias" in options else found
    elif isinstance(attention_mask, Tensor):
        if (dtype := attention_mask.dtype) != torch.bool and not dtype.is_floating_point:
            raise TypeError(f"attention_mask: expected a boolean or additive mask, got {dtype}")
        options = {"bias": attention_mask}
        if isinstance(key, Stored):
            options = key.options_for(attention_mask)
    elif attention_mask is None:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options = _without_mask(bool(is_causal), sliding_window, queries)
    else:
        raise TypeError(f"attention_mask: expected a tensor, got {type(attention_mask).__name__}")
    if isinstance(key, Stored):
        key.check(options, isinstance(attention_mask, Mask) and attention_mask.is_local)

    if position_bias is not None:
        options["bias"] = _masked(position_bias, options.get("bias"))
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if dropout:
        options["dropout_p"] = dropout
    options["scale"] = scaling
    if deterministic and not query.is_cpu:
        # Asking for the LSE rules out vendors' fused kernels, which sum gradients in any order.
        options["return_lse"] = True

    result: Any
    is_dense = not is_packed and not isinstance(found, Packed)
    if isinstance(key, Stored) or isinstance(value, Stored):
        if is_packed:
            raise ValueError("cu_seq_lens_q: expected no cached tokens")
        if not (isinstance(key, Stored) and isinstance(value, Stored)):
            raise ValueError(Stored.MISUSE)
        result = attend_stored(query.transpose(1, 2), key, value, options)
    elif is_dense and used is None:
        result = attend_view(query, key, value, options, HEADS_FIRST)
    elif is_dense:
        result = accel.attention(*_tokens_first(query, key, value, used), **options)
    elif isinstance(found, Packed):
        result = attend_rows(*_tokens_first(query, key, value, used), found, options)
    else:
        offsets, longest = (cu_seq_lens_q, cu_seq_lens_k), (max_length_q, max_length_k)
        result = attend_packed(*_tokens_first(query, key, value, used), offsets, longest, options)
    return output_of(result), None


def _broadcast(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As in SDPA, a batch of 1 serves every row. Learned queries rely on this."""
    sizes = query.shape[0], key.shape[0], value.shape[0]
    if sizes[0] == sizes[1] == sizes[2]:
        return query, key, value
    batch = next(size for size in sizes if size != 1)
    q, k, v = (x.expand(batch, -1, -1, -1) if len(x) == 1 else x for x in (query, key, value))
    return q, k, v


def _tokens_first(
    query: Tensor, key: Tensor, value: Tensor, used: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    k, v = key.transpose(1, 2), value.transpose(1, 2)
    if used is not None:
        k, v = k[:, :used], v[:, :used]
    return query.transpose(1, 2), k, v


def _check_fit(mask: Mask, queries: int, keys: int) -> None:
    is_broadcast = mask.shape[2] == 1 and not ("causal" in mask.options or "window" in mask.options)
    if not (is_broadcast or mask.shape[2] == queries) or mask.shape[3] != keys:
        raise ValueError(
            f"attention_mask: made for {mask.shape[2]} queries and {mask.shape[3]} keys, "
            f"but the layer has {queries} and {keys}"
        )


def _without_mask(is_causal: bool, sliding_window: int | None, queries: int) -> Options:
    options: Options = {"causal": is_causal}
    if queries > 1:  # To transformers, keys past the last query are a static cache's unused slots.
        options["align"] = "top_left"
    if sliding_window is not None:
        options["window"] = sliding_window - 1, sliding_window - 1
    return options


def _masked(position_bias: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return position_bias
    if mask.dtype == torch.bool:
        return torch.where(mask, position_bias, -torch.inf)
    return position_bias + mask
