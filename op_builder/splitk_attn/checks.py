"""The split-K op's self-test."""

from functools import partial

import torch
from torch import Tensor

from accel._calls.attention import AttentionCall, Result
from accel._samples import workload as samples
from accel._samples.caches import CACHES
from accel._samples.workload import Variation, Workload, as_given, variation_name, with_lse
from ..attention import merge
from ..attention.compare import in_fp64_on_cpu, run
from ..common.accuracy import TOLERANCE, worst_error
from ..common.hooks import Check


def _exact(call: AttentionCall) -> Result:
    return run(in_fp64_on_cpu(call), "reference")


def _attention_error(
    workload: Workload, variation: Variation, backend: str, device: torch.device
) -> float:
    call = workload.call(device)
    if not workload.page_size and isinstance(call.k, Tensor) and isinstance(call.v, Tensor):
        for row, length in enumerate(workload.lens):
            call.k[row, length:] = call.v[row, length:] = torch.nan
    call = variation(call)
    return worst_error(run(call, backend), _exact(call))


def _merge_error(workload: Workload, backend: str, device: torch.device) -> float:
    call = with_lse(workload.call(device))._replace(kv_lens=None)
    halves = slice(call.k.shape[1] // 2), slice(call.k.shape[1] // 2, None)
    parts = [run(call._replace(k=call.k[:, x], v=call.v[:, x]), backend) for x in halves]
    lses = [lse for _, lse in parts if lse is not None]
    return worst_error(merge.merge([out for out, _ in parts], lses, backend), _exact(call))


def checks() -> list[Check]:
    ragged, half = (700, 0, 1, 65), torch.float16
    cases: list[tuple[Workload, Variation]] = [
        *((Workload(ragged, 8, 2, dtype=dtype), with_lse) for dtype in TOLERANCE),
        (Workload((1, 2), 4, 4, 64, half), as_given),
        (Workload((4099,), 8, 1, 64, torch.float32, page_size=16), as_given),
        (Workload(ragged, 8, 2, 256, half, page_size=16), as_given),
        (Workload(ragged, 8, 2, 64, half, queries=9, page_size=48), samples.with_every_term),
        (Workload(ragged, 8, 2, 64, half, queries=9, page_size=16), samples.as_a_tree),
        (Workload(ragged, 6, 2, 72, half, queries=3), samples.packed_and_masked),
        (Workload((700, 700), 8, 2, 64, half), samples.batch_invariant),
        (Workload(ragged, 16, 1, 576, half, page_size=64, value_dim=512), as_given),
        (Workload((260, 700), 8, 2, 128, half, 65, 16), samples.as_mixed_step),
        (Workload((99, 70, 81), 8, 2, 64, half, page_size=16), samples.with_shared_prefix),
        (Workload((samples.LONG_KEYS,), 4, 1, 64, half, cache="int4"), samples.in_one_split),
        *((Workload((300, 1), 8, 2, dtype=half, page_size=16, cache=x), with_lse) for x in CACHES),
    ]
    found = []
    for workload, variation in cases:
        label = str(workload) + ("" if variation is as_given else f", {variation_name(variation)}")
        error = partial(_attention_error, workload, variation)
        found.append(Check(label, TOLERANCE[workload.dtype], error))
    merged = Workload((300, 300), 8, 2, dtype=half)
    return [*found, Check(f"merge of {merged}", TOLERANCE[half], partial(_merge_error, merged))]
