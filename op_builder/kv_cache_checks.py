"""The KV cache op's self-test."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from accel._append import Append
from accel._quantized import Cache
from accel._workload import Workload
from accel.op_builder import appending, kv_cache_jobs
from accel.op_builder.builder import Check
from accel.op_builder.kv_cache_jobs import Dress, as_given, packed_and_interleaved, rotating
from accel.op_builder.splitk_checks import TOLERANCE, relative_error


def _results(call: Append, backend: str) -> list[Tensor]:
    results: list[Cache | None] = [appending.append(call, backend), call.k_cache, call.v_cache]
    return [
        x.float() if isinstance(x, Tensor) else x.dequantize() for x in results if x is not None
    ]


def _error(workload: Workload, dress: Dress, backend: str, device: torch.device) -> float:
    """Against plain torch on the CPU, where no fault of the device can reach it."""
    call = dress(kv_cache_jobs.sample_append(workload, device))
    on_cpu = Append._make(x.to("cpu").clone() if hasattr(x, "to") else x for x in call)  # type: ignore[union-attr]
    pairs = zip(_results(call, backend), _results(on_cpu, "reference"), strict=True)
    return float(torch.tensor([relative_error(*pair) for pair in pairs]).max())


def checks() -> list[Check]:
    cases: list[tuple[str | None, int, Dress]] = [
        (None, 16, rotating),
        ("fp8", 0, as_given),
        ("int8", 3, packed_and_interleaved),
        ("int4_g4", 16, rotating),
        ("mxfp4", 0, rotating),
    ]
    found = []
    for cache, page_size, dress in cases:
        workload = Workload((18, 5), 8, 2, 128, torch.float16, 5, page_size, cache)
        label = kv_cache_jobs.label(workload, dress)
        found.append(Check(label, TOLERANCE[workload.dtype], partial(_error, workload, dress)))
    return found
