"""The op that quantises and appends to KV caches."""

import torch
from torch import Tensor

from accel._calls.append import AppendCall
from accel._common.checks import FLOATS, check_count, check_tensor
from accel._quant.allocate import Scale, allocate, check_cache_shape, measured_scale
from accel._quant.cache import Cache, rearranged
from accel._quant.kv import QuantizedKV
from . import plan


class KVCacheOp:
    """Each call runs on its tensors' device. See `accel.quantize_kv` and `accel.append_kv`."""

    def quantize_kv(
        self,
        x: Tensor,
        format: str,
        *,
        groups: int = 1,
        scale: Scale = "token",
        backend: str | None = None,
    ) -> QuantizedKV:
        check_tensor("x", x, FLOATS, x)
        check_cache_shape("x", list(x.shape))
        if isinstance(scale, str) and scale != "token":
            if scale not in ("head", "tensor"):
                raise ValueError(f"scale: expected 'token', 'head' or 'tensor', got {scale!r}")
            scale = measured_scale(x, format, scale)
        cache = allocate("x", list(x.shape), format, groups, scale, x.device, torch.empty)
        target = cache if x.dim() == 4 else rearranged(cache, lambda t: t[None])
        rows = x if x.dim() == 4 else x[None]
        plan.append(AppendCall(target, None, rows, None), backend)
        return cache

    def append_kv(
        self,
        k_cache: Cache,
        v_cache: Cache | None,
        k: Tensor,
        v: Tensor | None,
        kv_lens: Tensor | int | None = None,
        *,
        slot_mapping: Tensor | None = None,
        block_table: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        rotary_cos: Tensor | None = None,
        rotary_sin: Tensor | None = None,
        rotary_interleaved: bool = False,
        positions: Tensor | None = None,
        q: Tensor | None = None,
        backend: str | None = None,
    ) -> Tensor | None:
        if slot_mapping is not None:
            if kv_lens is not None or block_table is not None or cu_seqlens is not None:
                raise ValueError(
                    "kv_lens, block_table, cu_seqlens: expected None with slot_mapping, which "
                    "gives each token's place"
                )
            kv_lens = 0
        elif kv_lens is None:
            raise TypeError("kv_lens: expected a tensor or an int, unless slot_mapping is given")
        lens = kv_lens if isinstance(kv_lens, Tensor) else None
        start = check_count("kv_lens (or a tensor)", kv_lens, 0) if lens is None else 0
        call = AppendCall(
            k_cache, v_cache, k, v, q, lens, block_table, cu_seqlens, slot_mapping, positions,
            rotary_cos, rotary_sin, rotary_interleaved, start,
        )  # fmt: skip
        return plan.append(call, backend)
