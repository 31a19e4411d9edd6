"""The FlashAttention op's self-test: outputs, gradients and tangents."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad

from accel._calls.attention import AttentionCall, with_qkv
from accel._quant.cache import data_of
from accel._samples.workload import (
    Variation,
    Workload,
    variation_name,
    with_every_term,
    without_lengths,
)
from ..attention.compare import in_fp64_on_cpu, run
from ..common.accuracy import TOLERANCE, worst_error
from ..common.hooks import Check

Derive = Callable[[AttentionCall, str], list[Tensor]]


def _plain_inputs(call: AttentionCall) -> list[Tensor]:
    return [data_of(x).detach() for x in (call.q, call.k, call.v)]


def gradients(call: AttentionCall, backend: str) -> list[Tensor]:
    inputs = [x.requires_grad_() for x in _plain_inputs(call)]
    with torch.enable_grad():
        out, _ = run(with_qkv(call, *inputs), backend)
        return [out.detach(), *torch.autograd.grad(out, inputs, call.q.flip(-1))]


def tangents(call: AttentionCall, backend: str) -> list[Tensor]:
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, x.flip(-1)) for x in _plain_inputs(call)]
        out, _ = run(with_qkv(call, *duals), backend)
        return [x for x in forward_ad.unpack_dual(out) if x is not None]


def _error(
    workload: Workload, variation: Variation, derive: Derive, backend: str, device: torch.device
) -> float:
    call = variation(workload.call(device))
    return worst_error(derive(call, backend), derive(in_fp64_on_cpu(call), "reference"))


def checks() -> list[Check]:
    cases: list[tuple[Workload, Variation]] = [
        (Workload((300,), 2, 1, 128, torch.bfloat16, 300), without_lengths),
        (Workload((150,), 2, 2, 64, torch.float32, 150), without_lengths),
        (Workload((200, 90), 3, 1, 72, torch.float16, 50), with_every_term),
    ]
    return [
        Check(
            f"{derive.__name__} of {workload}, {variation_name(variation)}",
            2 * TOLERANCE[workload.dtype],  # A derivative rounds twice as many operands.
            partial(_error, workload, variation, derive),
        )
        for workload, variation in cases
        for derive in (gradients, tangents)
    ]
