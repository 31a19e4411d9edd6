"""One attention layer: it writes the new tokens to the cache, and attends."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import accel
from accel._quant.cache import Cache
from ._metadata import AccelMetadata
from ._rows import OWN_ROWS, plain_views

# The platform chooses between the two e4m3 dtypes.
FP8_DTYPES = dict.fromkeys(["fp8", "fp8_e4m3"], current_platform.fp8_dtype())
FP8_DTYPES["fp8_e5m2"] = torch.float8_e5m2
OWN_DTYPES = {rows.format.name: rows for rows in OWN_ROWS}


class AccelImpl(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None, sliding_window: int | None = None,
        kv_cache_dtype: str = "auto", logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER, kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None, **others: object,
    ) -> None:  # fmt: skip
        if unserved := [name for name, value in others.items() if value is not None]:
            raise NotImplementedError(f"the ACCEL backend does not support {', '.join(unserved)}")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, kv_cache_dtype
        self.sinks = sinks
        self._has_cache = attn_type == AttentionType.DECODER
        self.can_share_prefixes = self._has_cache and not sliding_window and alibi_slopes is None
        self._slopes = alibi_slopes
        self._options: dict[str, Any] = {"scale": scale, "softcap": logits_soft_cap or None}
        if sliding_window:  # In a causal step, `causal` closes the right side.
            self._options["window"] = sliding_window - 1, sliding_window - 1
        if envs.VLLM_BATCH_INVARIANT:  # With one split, chunking a prompt changes no bit either.
            self._options.update(batch_invariant=True, num_splits=1)
        # A KV connector may send each head's rows to a different rank.
        config = get_current_vllm_config_or_none()
        self._may_regroup = config is not None and config.kv_transfer_config is None
        # Making the views takes longer than a decode call. The keys are weak, because vLLM frees
        # the cache that it profiles with.
        self._views = WeakIdKeyDictionary()

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self._views.clear()  # Loading may replace the layer's fp8 scales.

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache:
            tokens = len(slot_mapping)
            caches = self._caches(layer, kv_cache)
            accel.append_kv(*caches, key[:tokens], value[:tokens], slot_mapping=slot_mapping)

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor,
        attn_metadata: AccelMetadata | None, output: Tensor, output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("the ACCEL backend does not quantise its output")
        if self._slopes is not None and "alibi_slopes" not in self._options:
            # The first call comes before any graph capture, which could not copy from the host.
            self._options["alibi_slopes"] = torch.as_tensor(self._slopes, device=query.device)
        if (step := attn_metadata) is None:  # vLLM is measuring the model's memory.
            return output.zero_()

        tokens, starts, longest = step.num_actual_tokens, step.query_start_loc, step.max_query_len
        layout: dict[str, Any]
        k: Cache
        v: Cache
        if self._has_cache:
            k, v = self._caches(layer, kv_cache)
            layout = {"block_table": step.block_table, "kv_lens": step.seq_lens}
            if self.can_share_prefixes:
                layout["prefixes"] = step.prefixes
        else:
            k, v = key[:tokens], value[:tokens]
            layout = {"cu_seqlens_k": starts, "max_seqlen_k": longest}
        accel.attention(
            query[:tokens], k, v, cu_seqlens_q=starts, max_seqlen_q=longest, causal=step.causal,
            sinks=self.sinks, out=output[:tokens], **layout, **self._options,
        )  # fmt: skip
        return output

    def _caches(self, layer: Any, kv_cache: Tensor) -> tuple[Cache, Cache]:
        caches: tuple[Cache, Cache] | None = self._views.get(kv_cache)
        if caches is None:
            caches = self._views[kv_cache] = self._new_views(layer, kv_cache)
        return caches

    def _new_views(self, layer: Any, kv_cache: Tensor) -> tuple[Cache, Cache]:
        dims = self.head_size, layer.head_size_v
        if rows := OWN_DTYPES.get(self.kv_cache_dtype):
            return rows.views(kv_cache, *dims, self._may_regroup)
        if dtype := FP8_DTYPES.get(self.kv_cache_dtype):
            k, v = plain_views(kv_cache.view(dtype), *dims)
            return accel.QuantizedKV(k, layer._k_scale), accel.QuantizedKV(v, layer._v_scale)
        return plain_views(kv_cache, *dims)
