"""The variants of the Hopper kernels that are compiled ahead of use."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from accel._calls.attention import AttentionCall
from accel._calls.validate import validate
from accel._platform.device import Device
from accel._samples import workload as samples
from accel._samples.workload import META, Variation, Workload, as_given, as_mixed_step
from accel.kernels.attention.arguments import WHOLE_CALL, Part
from ..attention.backends import hopper
from ..attention.backends.flash_run import BACKWARD_KV, BACKWARD_Q, FORWARD, JVP
from ..common.hooks import Job
from .extras import sample_extras

# A chunk of a long sequence may have its keys split, which is another variant than a whole prompt.
_LENS, _CHUNK = (4096,) * 4, 512


def _for_training(call: AttentionCall) -> AttentionCall:
    return call._replace(kv_lens=None, return_lse=True)


def _with_score_terms(call: AttentionCall) -> AttentionCall:
    return samples.with_every_term(call)._replace(bias=None, draft_mask=None)


def _packed(call: AttentionCall) -> AttentionCall:
    return samples.packed(_for_training(call))


def _serves(name: str, workload: Workload, variation: Variation, device: Device) -> bool:
    call = variation(workload.call(META))
    if name == FORWARD:
        return not hopper.why_not(call, validate(call), device)
    return not hopper.why_not_derivative(call, validate(call), {}, device)


def _compile(
    name: str, workload: Workload, variation: Variation, part: Part, device: Device
) -> Any:
    from accel.kernels.hopper.derivatives.launch import Derivative
    from accel.kernels.hopper.launch import Hopper

    call = variation(workload.call(META))
    launch: Hopper | Derivative
    if name == FORWARD:
        launch = Hopper(call, validate(call), {}, device, part)
        if launch.merge:
            launch.merge.binary(device, META)
    else:
        launch = Derivative(name, call, validate(call), sample_extras(name, call), device)
    launch.schedule.binary(device, META)
    return launch.kernel.binary(device, META)


def _job(
    workload: Workload, variation: Variation, part: Part = WHOLE_CALL, name: str = FORWARD
) -> Job:
    shape, options = str(workload).partition(", ")[2], samples.variation_name(variation)
    return Job(
        f"{name.replace('flash', 'hopper')}, {shape}, {options}",
        partial(_compile, name, workload, variation, part),
        _suits=partial(_serves, name, workload, variation),
    )


def for_model(model: Workload) -> list[Job]:
    prompt = replace(model, lens=_LENS, queries=_LENS[0])
    chunk, plain = (
        replace(prompt, queries=_CHUNK),
        replace(prompt, page_size=0, cache=None, value_dim=0),
    )
    training = [_job(plain, _for_training, name=x) for x in (FORWARD, BACKWARD_Q, BACKWARD_KV)]
    return [*training, _job(chunk, as_given), _job(chunk, as_mixed_step)]


def for_coverage() -> list[Job]:
    """One job for each role, and for each way to copy rows and to use shared memory."""
    chunk = Workload(_LENS, queries=_CHUNK, page_size=16)
    prompt = Workload(_LENS, queries=_LENS[0])
    odd = replace(prompt, q_heads=56, head_dim=40, dtype=torch.float16)
    derivatives = [
        _job(*case, name=name)
        for case in ((prompt, _packed), (odd, _for_training))
        for name in (BACKWARD_Q, BACKWARD_KV, JVP)
    ]
    return [
        _job(chunk, as_mixed_step),
        _job(replace(chunk, cache="int8"), as_given),
        _job(replace(chunk, q_heads=128, kv_heads=1, head_dim=576, value_dim=512), as_given),
        _job(replace(chunk, head_dim=256, queries=_LENS[0], page_size=0), _for_training),
        _job(replace(chunk, q_heads=56, head_dim=72, dtype=torch.float16), _with_score_terms),
        _job(replace(chunk, head_dim=64, cache="fp8_static"), as_given),
        _job(replace(chunk, queries=1), samples.with_shared_prefix, Part(prefix_queries=1)),
        *derivatives,
    ]
