"""The KV cache op's self-test."""

from functools import partial

import torch
from torch import Tensor

from accel._calls.append import AppendCall
from accel._quant.cache import Cache
from accel._samples.workload import Workload, as_given
from ..common.accuracy import TOLERANCE, worst_error
from ..common.hooks import Check
from . import jobs, plan
from .jobs import Variation, by_slot, packed_and_interleaved, rotating


def _results(call: AppendCall, backend: str) -> list[Tensor]:
    results: list[Cache | None] = [plan.append(call, backend), call.k_cache, call.v_cache]
    given = [x for x in results if x is not None]
    return [x.float() if isinstance(x, Tensor) else x.dequantize() for x in given]


def _error(workload: Workload, variation: Variation, backend: str, device: torch.device) -> float:
    """The error against plain torch on the CPU, which a fault of the GPU cannot affect."""
    call = variation(jobs.sample_append(workload, device))
    on_cpu = AppendCall._make(x.to("cpu").clone() if hasattr(x, "to") else x for x in call)  # type: ignore[union-attr]
    return worst_error(_results(call, backend), _results(on_cpu, "reference"))


def checks() -> list[Check]:
    cases: list[tuple[str | None, int, Variation]] = [
        (None, 16, rotating),
        ("fp8", 0, as_given),
        ("int8", 3, packed_and_interleaved),
        ("int8", 16, by_slot),
        ("int4_g4", 16, rotating),
        ("mxfp4", 0, rotating),
    ]
    found = []
    for cache, page_size, variation in cases:
        workload = Workload((18, 5), 8, 2, 128, torch.float16, 5, page_size, cache)
        label = jobs.label(workload, variation)
        found.append(Check(label, TOLERANCE[workload.dtype], partial(_error, workload, variation)))
    return found
