"""Runs plain dense attention as a single SDPA or cuDNN call, where that is fastest."""

import functools
from collections.abc import Hashable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from accel._calls.attention import AttentionCall, AttentionSpec, Result
from accel._common.torch_state import GRADIENTS
from accel._platform.device import Device, capabilities, describe
from accel._quant.cache import data_of
from accel.kernels.fallback.sdpa import has_rows, is_aligned, scaled_dot_product_attention
from . import flash_run, second_order
from .base import Plan

# cuDNN takes tens of milliseconds to plan each new shape. A model with more shapes than this
# limit has varying lengths, and would pay that cost at every step.
MOST_CUDNN_SHAPES = 16
_FEWEST_QUERIES = 128

_cudnn_shapes: set[Hashable] = set()


def _heads_first(call: AttentionCall) -> list[Tensor]:
    return [data_of(x).transpose(1, 2) for x in (call.q, call.k, call.v)]


def _is_plain(call: AttentionCall, spec: AttentionSpec) -> bool:
    return (
        set(spec.features) <= {"scale", "causal", "align", GRADIENTS}
        and (not call.causal or call.align == "top_left" or spec.queries == spec.slots)
        and spec.queries >= _FEWEST_QUERIES
        and min(spec.batch, spec.slots, spec.scale) > 0
        and spec.head_dim % 8 == 0
        and spec.head_dim == spec.value_dim <= flash_run.MAX_HEAD_DIM
        and all(has_rows(x) and (x.is_cpu or is_aligned(x)) for x in _heads_first(call))
    )


def _is_plain_step(call: AttentionCall, spec: AttentionSpec) -> bool:
    """Whether there is one query, and it sees every key."""
    return (
        set(spec.features) <= {"scale", "causal"}
        and spec.queries == 1
        and min(spec.batch, spec.slots) > 0
        and spec.head_dim == spec.value_dim
        and all(has_rows(x) for x in _heads_first(call))
    )


def cudnn_can_serve(call: AttentionCall) -> bool:
    if not capabilities(describe(call.q.device)).has_cudnn:
        return False
    q, k, v = _heads_first(call)
    describe_call: Any = torch.backends.cuda.SDPAParams  # The type stub omits the arguments.
    params = describe_call(q, k, v, None, 0.0, call.causal, q.shape[1] != k.shape[1])
    return torch.backends.cuda.can_use_cudnn_attention(params)


def takes_cudnn(call: AttentionCall, spec: AttentionSpec, device: Device) -> bool:
    """Whether the tuning table prefers cuDNN, and cuDNN can serve the call."""
    if not capabilities(device).has_cudnn or spec.dtype.itemsize != 2 or not _is_plain(call, spec):
        return False
    if not flash_run.row_of(flash_run.FORWARD, spec, device).config.has("cudnn"):
        return False
    if spec.uses(GRADIENTS) and torch.are_deterministic_algorithms_enabled():
        return False
    if not cudnn_can_serve(call):
        return False
    shape = spec, *(x.stride() for x in _heads_first(call))
    if len(_cudnn_shapes) < MOST_CUDNN_SHAPES:
        _cudnn_shapes.add(shape)
    return shape in _cudnn_shapes


def _is_fused_on_cpu(call: AttentionCall, spec: AttentionSpec) -> bool:
    """Without gradients, folding a group's heads into blocks of queries is quicker."""
    if spec.group == 1 or not spec.uses(GRADIENTS):
        return spec.group == 1
    q, k, v = _heads_first(call)
    chosen = torch._fused_sdp_choice(q, k, v, is_causal=call.causal, enable_gqa=True)
    return SDPBackend(chosen) == SDPBackend.FLASH_ATTENTION  # Torch 2.8 would form the scores.


def plan(name: str, call: AttentionCall, spec: AttentionSpec, device: Device) -> Plan | None:
    cudnn = takes_cudnn(call, spec, device)
    if cudnn or (device.vendor == "cpu" and _is_plain(call, spec) and _is_fused_on_cpu(call, spec)):
        notes = ["cuDNN"] * cudnn + second_order.notes(spec)
        return Plan(name, functools.partial(attend, spec=spec, cudnn=cudnn), notes=notes)
    if device.vendor == "cpu" and name == "sdpa" and _is_plain_step(call, spec):
        folded = spec.batch, spec.kv_heads, spec.group, spec.head_dim
        return Plan(name, functools.partial(_attend_step, folded, spec.out_shape, spec.scale))
    return None


def _attend_step(
    folded: tuple[int, ...], out_shape: tuple[int, ...], scale: float, call: AttentionCall
) -> Result:
    """The heads that share a KV head become its queries, so the cache is read once."""
    q, k, v = call.q, cast(Tensor, call.k), cast(Tensor, call.v)
    fused = torch._scaled_dot_product_flash_attention_for_cpu  # Autocast ignores this op.
    out = fused(q.view(folded), k.transpose(1, 2), v.transpose(1, 2), scale=scale)[0]
    return out.contiguous().view(out_shape), None


def attend(call: AttentionCall, spec: AttentionSpec, cudnn: bool) -> Result:
    kernel = functools.partial(_attend_fused, spec=spec, cudnn=cudnn)
    return second_order.through(kernel, call) if spec.uses(GRADIENTS) else kernel(call), None


def _attend_fused(call: AttentionCall, spec: AttentionSpec, cudnn: bool) -> Tensor:
    q, k, v = _heads_first(call)
    if cudnn and torch.backends.cuda.cudnn_sdp_enabled():
        # Call the op directly: sdpa_kernel() would switch backends for every thread.
        fused, wants_lse = torch.ops.aten._scaled_dot_product_cudnn_attention, spec.uses(GRADIENTS)
        out: Tensor = fused(q, k, v, None, wants_lse, 0.0, call.causal, scale=spec.scale)[0]
    else:
        out = scaled_dot_product_attention(
            q, k, v, is_causal=call.causal, scale=spec.scale, enable_gqa=spec.group > 1
        )
        if spec.group > 1:  # The kernel saves its output, and a caller may write into ours.
            out = out.clone()
    return out.transpose(1, 2).contiguous()
