"""The op that quantises and appends to KV caches, and its builder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from accel._allocate import Scale, allocate, check_cache_shape, measured_scale
from accel._append import Append
from accel._checks import FLOATS, check_count, check_tensor
from accel._quantized import Cache, QuantizedKV, rearranged
from accel._workload import Workload
from accel.op_builder import appending, kv_cache_checks, kv_cache_jobs
from accel.op_builder.builder import Check, Job, OpBuilder, kernel_files


class KVCacheOp:
    """Each call runs on its tensors' device. `accel`'s functions of these names document them."""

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
        if x.dim() == 4:
            appending.append(Append(cache, None, x, None), backend)
        else:
            appending.append(
                Append(rearranged(cache, lambda t: t[None]), None, x[None], None), backend
            )
        return cache

    def append_kv(
        self,
        k_cache: Cache,
        v_cache: Cache | None,
        k: Tensor,
        v: Tensor | None,
        kv_lens: Tensor | int,
        *,
        block_table: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        rotary_cos: Tensor | None = None,
        rotary_sin: Tensor | None = None,
        rotary_interleaved: bool = False,
        positions: Tensor | None = None,
        q: Tensor | None = None,
        backend: str | None = None,
    ) -> Tensor | None:
        lens = kv_lens if isinstance(kv_lens, Tensor) else None
        start = check_count("kv_lens (or a tensor)", kv_lens, 0) if lens is None else 0
        call = Append(
            k_cache, v_cache, k, v, q, lens, block_table, cu_seqlens, positions, rotary_cos,
            rotary_sin, rotary_interleaved, start,
        )  # fmt: skip
        return appending.append(call, backend)


class KVCacheBuilder(OpBuilder):
    NAME = "kv_cache"
    BUILD_VAR = "ACCEL_BUILD_KV_CACHE"

    def sources(self) -> list[str]:
        return kernel_files("append.py", "encode.py")

    def create(self) -> KVCacheOp:
        return KVCacheOp()

    def backends(self) -> Mapping[str, Sequence[str]]:
        return {"triton": self.why_no_triton(), "reference": []}

    def jobs(self) -> list[Job]:
        return kv_cache_jobs.for_models(())

    def _model_jobs(self, model: Workload) -> list[Job]:
        return kv_cache_jobs.for_models([model])

    def _coverage_jobs(self) -> list[Job]:
        return kv_cache_jobs.for_coverage()

    def checks(self) -> list[Check]:
        return kv_cache_checks.checks()
