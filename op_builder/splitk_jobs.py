"""The variants of the split-K op that are compiled ahead of use."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from accel._device import Device
from accel._problem import Problem
from accel._tuning.config import Config
from accel._tuning.lookup import find_row
from accel._tuning.table import SHAPES
from accel._validate import validate
from accel._workload import Workload
from accel.op_builder.builder import Job
from accel.op_builder.triton_backend import OP, fitted, shape_of

META = torch.device("meta")
_LENS = (64, 64)  # A variant does not depend on lengths.
_COMMON_MODELS = [
    Workload(_LENS, q_heads, dtype=dtype, page_size=16)
    for q_heads in (32, 64)
    for dtype in (torch.bfloat16, torch.float16)
]

Dress = Callable[[Problem], Problem]


def as_given(problem: Problem) -> Problem:
    return problem


def without_lengths(problem: Problem) -> Problem:
    return problem._replace(kv_lens=None)


def with_lse(problem: Problem) -> Problem:
    return problem._replace(return_lse=True)


def with_every_term(problem: Problem) -> Problem:
    heads = torch.empty(problem.q.shape[-2], device=META)
    return problem._replace(
        kv_starts=problem.kv_lens,
        bias=problem.q.new_empty(1),
        alibi_slopes=heads,
        sinks=heads,
        softcap=30.0,
        return_lse=True,
    )


def packed_and_masked(problem: Problem) -> Problem:
    offsets = torch.empty(len(problem.q) + 1, dtype=torch.int64, device=META)
    q, k, v = (x.flatten(0, 1) for x in (problem.q, problem.k, problem.v))
    mask = torch.empty(1, dtype=torch.bool, device=META)
    return Problem(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, bias=mask, num_splits=2)


def unaligned_and_huge(problem: Problem) -> Problem:
    cache = problem.k.new_empty(2, 1 << 24, *problem.k.shape[2:], 2)[..., 0]
    return problem._replace(k=cache, v=cache)


def compile_attention(
    workload: Workload, dress: Dress, device: Device, config: Config | None = None
) -> Any:
    """With the device's table row, unless `config` is given."""
    problem = dress(workload.problem(META))
    spec = validate(problem)
    config = config or find_row(device, OP, shape_of(spec)).config
    return fitted(problem, spec, device, config).kernel.binary(device, META)


def _compile_merge(dtype: torch.dtype, dim: int, device: Device) -> Any:
    from accel.kernels import merge

    return merge.declare(dtype, torch.float32, dim).binary(device, META)


def _attention_job(workload: Workload, dress: Dress) -> Job:
    label = str(workload).partition(", ")[2]
    if dress is not as_given:
        label += f", {dress.__name__.replace('_', ' ')}"
    return Job(label, partial(compile_attention, workload, dress))


def _merge_job(dtype: torch.dtype, dim: int) -> Job:
    label = f"merge, heads of {dim}, {str(dtype).removeprefix('torch.')}"
    return Job(label, partial(_compile_merge, dtype, dim))


def for_models(models: Sequence[Workload]) -> list[Job]:
    jobs = []
    for model in models or _COMMON_MODELS:
        dense = replace(model, page_size=0)
        jobs += [_attention_job(dense, dress) for dress in (as_given, without_lengths, with_lse)]
        if model.page_size:
            jobs += [_attention_job(model, dress) for dress in (as_given, with_lse)]
        jobs.append(_merge_job(model.dtype, model.head_dim))
    return list({job.label: job for job in jobs}.values())


def class_workloads() -> list[Workload]:
    """One for each class of call that a table can tell apart, with its tile of rows full."""
    classes = SHAPES[OP]
    return [
        Workload(_LENS, 64, 8, head_dim, dtype, queries=rows // 8, page_size=16 * paged)
        for dtype, head_dim, rows, paged in itertools.product(
            (torch.bfloat16, torch.float32), classes["head_dim"], classes["rows"], classes["paged"]
        )
    ]


def for_coverage() -> list[Job]:
    usual = Workload(_LENS)
    return [
        _attention_job(usual, as_given),
        _attention_job(replace(usual, dtype=torch.float16, page_size=16), with_every_term),
        _attention_job(replace(usual, q_heads=24, head_dim=72), packed_and_masked),
        _merge_job(torch.bfloat16, 128),
        _attention_job(usual, without_lengths),
        _attention_job(replace(usual, head_dim=16), unaligned_and_huge),
        _merge_job(torch.float32, 72),
        *(_attention_job(workload, as_given) for workload in class_workloads()),
    ]
