"""The variants of the split-K op that are compiled ahead of use."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from accel._calls.attention import AttentionCall
from accel._calls.validate import validate
from accel._platform.device import Device
from accel._samples import workload as samples
from accel._samples.caches import CACHES
from accel._samples.workload import JOB_LENS, META, Variation, Workload, as_given, with_lse
from accel._tuning.config import Config
from accel._tuning.kernels import TUNED_KERNELS
from accel._tuning.lookup import find_row
from accel.kernels.attention.arguments import WHOLE_CALL, Part
from accel.kernels.runtime.sizes import MAX_BLOCK, MAX_LENGTH
from ..attention.backends.splitk import OP, fitted, head_size_faults, tuning_key
from ..common.hooks import Job

_QUANTISED_ROWS = ("int8", 16), ("int4", 16), ("fp8", 32), ("mxfp4", 32)


def _unaligned_and_huge(call: AttentionCall) -> AttentionCall:
    cache = call.q.new_empty(2, 1 << 24, *call.k.shape[2:], 2)[..., 0]
    return call._replace(k=cache, v=cache)


def _compile_attention(
    workload: Workload, variation: Variation, config: Config | None, part: Part, device: Device
) -> Any:
    call = variation(workload.call(META))
    spec = validate(call)
    if config is None:
        row = find_row(device, OP, tuning_key(spec, part))
        launch = fitted(call, spec, device, row.configs, part)
    else:
        from accel.kernels.splitk.launch import SplitK

        launch = SplitK(call, spec, device, config)
    return launch.kernel.binary(device, META)


def _compile_merge(dtype: torch.dtype, dim: int, backward: bool, device: Device) -> Any:
    from accel.kernels.attention import merge

    return merge.declare(dtype, torch.float32, dim, backward=backward).binary(device, META)


def attention_job(
    workload: Workload,
    variation: Variation = as_given,
    config: Config | None = None,
    part: Part = WHOLE_CALL,
) -> Job:
    """A job that compiles the call with `config`, or by default with the device's table row."""
    label = str(workload).partition(", ")[2]
    if variation is not as_given:
        label += f", {samples.variation_name(variation)}"
    label += ", prefix pass" * bool(part.prefix_queries)
    return Job(label, partial(_compile_attention, workload, variation, config, part))


def _merge_job(dtype: torch.dtype, dim: int, *, backward: bool = False) -> Job:
    label = f"merge, heads of {dim}, {str(dtype).removeprefix('torch.')}"
    return Job(label + ", backward" * backward, partial(_compile_merge, dtype, dim, backward))


def for_models(models: Sequence[Workload]) -> list[Job]:
    jobs = []
    for model in models:
        if faults := head_size_faults(model.head_dim, model.value_dim or model.head_dim):
            raise ValueError(f"head size: Triton {faults[0]}, got {model.head_dim}")
        dense = replace(model, page_size=0)
        jobs += [attention_job(dense, x) for x in (as_given, samples.without_lengths, with_lse)]
        if model.page_size:
            jobs += [attention_job(model, variation) for variation in (as_given, with_lse)]
        jobs.append(_merge_job(model.dtype, model.value_dim or model.head_dim))
    return list({job.label: job for job in jobs}.values())


def _for_key(dim: int, dtype: torch.dtype, rows: int, paged: bool, cache: str | None) -> Workload:
    value_dim = MAX_BLOCK if dim > MAX_BLOCK else 0
    return Workload(JOB_LENS, 64, 8, dim, dtype, rows // 8, 16 * paged, cache, value_dim)


def coverage_cases() -> list[tuple[Workload, Variation]]:
    """A case for each branch of the kernel, then one for each tuning key."""
    usual, fields = Workload(JOB_LENS), TUNED_KERNELS[OP].fields
    cases: list[tuple[Workload, Variation]] = [
        (usual, as_given),
        (replace(usual, dtype=torch.float16, page_size=16), samples.with_every_term),
        (replace(usual, queries=4, page_size=16), samples.as_a_tree),
        (replace(usual, q_heads=24, head_dim=72), samples.packed_and_masked),
        (usual, samples.without_lengths),
        (replace(usual, head_dim=16), _unaligned_and_huge),
        (usual, samples.batch_invariant),
        *((replace(usual, cache=cache, page_size=16), as_given) for cache in CACHES),
        (replace(usual, dtype=torch.float32, head_dim=64, cache="int4_g2"), as_given),
    ]
    for dtype, head_dim, rows, paged in itertools.product(
        (torch.bfloat16, torch.float32), fields["head_dim"], fields["rows"], fields["paged"]
    ):
        cases.append((_for_key(head_dim, dtype, rows, paged, None), as_given))
    for (cache, rows), head_dim, paged in itertools.product(
        _QUANTISED_ROWS, fields["head_dim"], fields["paged"]
    ):
        cases.append((_for_key(head_dim, torch.bfloat16, rows, paged, cache), as_given))
    return cases


def for_coverage() -> list[Job]:
    attention = [attention_job(*case) for case in coverage_cases()]
    odd_merges = [_merge_job(torch.float32, 72, backward=x) for x in (False, True)]
    paged = Workload(JOB_LENS, page_size=16)
    parts = [
        attention_job(paged, samples.as_mixed_step, part=Part(16, MAX_LENGTH, 0)),
        attention_job(paged, samples.with_shared_prefix, part=Part(prefix_queries=1)),
        attention_job(paged, samples.with_shared_prefix, part=Part(suffix_queries=1)),
    ]
    return [_merge_job(torch.bfloat16, 128), *attention, *odd_merges, *parts]
