"""The variants of the append kernel that are compiled ahead of use."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from accel._calls.append import AppendCall, capacity_of
from accel._platform.device import Device
from accel._samples.caches import CACHES
from accel._samples.workload import META, Workload, as_given, variation_name
from ..common.hooks import Job

Variation = Callable[[AppendCall], AppendCall]


def sample_append(workload: Workload, device: torch.device) -> AppendCall:
    """An append that overwrites the last `workload.queries` tokens of each sequence."""
    decode = workload.call(device)
    assert decode.kv_lens is not None
    shape = (len(workload.lens), workload.queries, workload.kv_heads, workload.head_dim)
    k, v = (decode.q.new_empty(shape).normal_() for _ in "kv")
    lens = decode.kv_lens - workload.queries
    call = AppendCall(decode.k, decode.v, k, v, kv_lens=lens, block_table=decode.block_table)
    return call._replace(v_cache=None, v=None) if workload.value_dim else call


def rotating(call: AppendCall) -> AppendCall:
    angles = call.k.new_empty(capacity_of(call), call.k.shape[-1] // 2).normal_()
    q = call.k.repeat(1, 1, 4, 1).flip(-1)
    return call._replace(q=q, rotary_cos=angles.cos(), rotary_sin=angles.sin())


def packed_and_interleaved(call: AppendCall) -> AppendCall:
    call, (batch, tokens) = rotating(call), call.k.shape[:2]
    q, k, v = (x if x is None else x.flatten(0, 1) for x in (call.q, call.k, call.v))
    assert k is not None
    token = torch.arange(batch * tokens, device=k.device)
    offsets = torch.arange(batch + 1, device=k.device) * tokens
    return call._replace(
        q=q, k=k, v=v, cu_seqlens=offsets, positions=token % tokens, rotary_interleaved=True
    )


def by_slot(call: AppendCall) -> AppendCall:
    """A paged append as an engine gives it: packed tokens, each with its slot."""
    assert call.kv_lens is not None
    assert call.block_table is not None
    page_size = call.k_cache.shape[1]
    place = call.kv_lens[:, None] + torch.arange(call.k.shape[1], device=call.k.device)
    slots = call.block_table.gather(1, place // page_size) * page_size + place % page_size
    k, v = call.k.flatten(0, 1), call.v if call.v is None else call.v.flatten(0, 1)
    return call._replace(k=k, v=v, kv_lens=None, block_table=None, slot_mapping=slots.flatten())


def _compile(workload: Workload, variation: Variation, device: Device) -> Any:
    from accel.kernels.append.launch import AppendLaunch

    return AppendLaunch(variation(sample_append(workload, META))).kernel.binary(device, META)


def label(workload: Workload, variation: Variation) -> str:
    options = "" if variation is as_given else f", {variation_name(variation)}"
    return f"append to {str(workload).partition(' heads of ')[2]}{options}"


def _job(workload: Workload, variation: Variation) -> Job:
    return Job(label(workload, variation), partial(_compile, workload, variation))


def for_models(models: Sequence[Workload]) -> list[Job]:
    jobs = [
        _job(replace(model, page_size=page_size), variation)
        for model in models
        for page_size in (0, model.page_size)
        for variation in (as_given, rotating)
    ]
    return list({job.label: job for job in jobs}.values())


def for_coverage() -> list[Job]:
    usual = Workload((64, 64), page_size=16)
    return [
        _job(usual, rotating),
        _job(replace(usual, cache="int8"), by_slot),
        *(_job(replace(usual, cache=cache), rotating) for cache in CACHES),
        _job(replace(usual, page_size=0, head_dim=96, cache="mxfp4"), packed_and_interleaved),
        _job(replace(usual, kv_heads=1, head_dim=576, value_dim=512), as_given),
    ]
