"""The variants of the FlashAttention kernels that are compiled ahead of use."""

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
from accel._samples.workload import META, Variation, Workload, as_given, without_lengths
from accel._tuning.config import Config
from ..attention.backends import flash_run
from ..attention.backends.flash_run import BACKWARD_KV, BACKWARD_Q, FORWARD, JVP
from ..common.hooks import Job
from . import hopper_jobs
from .extras import sample_extras

KERNELS = (FORWARD, BACKWARD_Q, BACKWARD_KV, JVP)
Case = tuple[str, Workload, Variation]


def packed_with_dropout(call: AttentionCall) -> AttentionCall:
    return samples.packed(without_lengths(call))._replace(dropout_p=0.1)


def _compile(case: Case, config: Config | None, device: Device) -> Any:
    name, workload, variation = case
    call = variation(workload.call(META))
    spec, extras = validate(call), sample_extras(name, call)
    if config is None:
        configs = flash_run.configs_of(name, spec, device)
        launch = flash_run.fitted(name, call, spec, extras, device, configs)
    else:
        from accel.kernels.flash.launch import Flash

        launch = Flash(name, call, spec, extras, device, config)
    return launch.kernel.binary(device, META)


def kernel_job(case: Case, config: Config | None = None) -> Job:
    """A job that compiles `case` with `config`, or by default with the device's table row."""
    name, workload, variation = case
    label = f"{name}, {str(workload).partition(', ')[2]}, {samples.variation_name(variation)}"
    return Job(label, partial(_compile, case, config))


def for_models(models: Sequence[Workload]) -> list[Job]:
    """The jobs for training on dense batches, and for prefill against each model's cache."""
    cases: list[Case] = []
    for model in models:
        if model.head_dim <= flash_run.MAX_HEAD_DIM:
            prefill = replace(model, queries=64)
            plain = replace(prefill, page_size=0, cache=None, value_dim=0)
            cases += [(name, plain, without_lengths) for name in KERNELS if name != JVP]
            cases.append((FORWARD, prefill, as_given))
    on_hopper = {job.label: job for model in models for job in hopper_jobs.for_model(model)}
    return [*map(kernel_job, dict.fromkeys(cases)), *on_hopper.values()]


def for_coverage() -> list[Job]:
    """One job for each row that a table can have, and one for each branch of the kernels."""
    rows = itertools.product((torch.bfloat16, torch.float32), (128, 64, 256), KERNELS)
    cases: list[Case] = [
        (name, Workload((64, 64), 8, 2, dim, dtype, 64), without_lengths)
        for dtype, dim, name in rows
    ]
    odd = Workload((64, 64), 6, 2, 40, torch.float16, 64)
    for variation in (samples.with_every_term, packed_with_dropout):
        cases += [(name, odd, variation) for name in KERNELS]
    for cache in (None, "fp8", "int4_g2"):
        cases.append((FORWARD, replace(odd, head_dim=64, page_size=16, cache=cache), as_given))
    cases.append((FORWARD, Workload((64, 64), queries=64, page_size=16), samples.as_mixed_step))
    first, *others = map(kernel_job, cases)
    return [first, *hopper_jobs.for_coverage(), *others]
