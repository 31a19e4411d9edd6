"""Runs the FlashAttention kernels, each with its table row, and allocates what they write."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accel._calls.attention import (
    QUANTIZED,
    RAGGED_FEATURES,
    SCORE_TERMS,
    TENSOR_COUNT,
    TENSOR_MASKS,
    AttentionCall,
    AttentionSpec,
)
from accel._calls.validate import validate
from accel._platform.device import Device, capabilities, describe
from accel._quant.cache import data_of, format_of
from accel._tuning import model
from accel._tuning.config import Config
from accel._tuning.kernels import TuningKey
from accel._tuning.lookup import find_row
from accel._tuning.table import Row
from accel.kernels.attention.arguments import WHOLE_CALL, Extras, Part
from accel.kernels.runtime.layout import packed
from ...common import fitting, triton_support
from ...common.errors import refusal
from ...common.plan_cache import PlanCache
from . import hopper
from .base import Stage, length_faults, usable

if TYPE_CHECKING:
    from accel.kernels.flash.launch import Flash

FORWARD, JVP = "flash_forward", "flash_jvp"
BACKWARD_Q, BACKWARD_KV = "flash_backward_q", "flash_backward_kv"
MAX_HEAD_DIM = 256

LAUNCHES: PlanCache[Callable[[AttentionCall, Extras], None]] = PlanCache()


def tuning_key(name: str, spec: AttentionSpec) -> TuningKey:
    size = next(n for n in (64, 128, MAX_HEAD_DIM) if n >= max(spec.head_dim, spec.value_dim))
    key = ("cache", f"{8 * spec.dtype.itemsize}-bit"), ("head_dim", size)
    # Codes and masks need registers that a row for plain pages may have capped.
    is_paged = spec.page_size > 0 and not spec.uses(QUANTIZED, *TENSOR_MASKS)
    return (*key, ("paged", is_paged)) if name == FORWARD else key


def row_of(name: str, spec: AttentionSpec, device: Device) -> Row:
    return find_row(triton_support.scheduled_as(device), name, tuning_key(name, spec))


def configs_of(name: str, spec: AttentionSpec, device: Device) -> Sequence[Config]:
    """Rows are timed on plain calls. Others need more registers, and may need an estimate."""
    row, device = row_of(name, spec, device), triton_support.scheduled_as(device)
    if spec.uses(QUANTIZED, *SCORE_TERMS, *TENSOR_MASKS, "dropout_p"):
        estimate = model.estimate(device, name, tuning_key(name, spec))
        return [*dict.fromkeys([row.config, *estimate.configs])]
    return for_plain_calls(row.configs, spec, device)


def for_plain_calls(
    configs: Sequence[Config], spec: AttentionSpec, device: Device
) -> Sequence[Config]:
    """On an H100, an estimate's first setting beats every leaner one, even where it spills."""
    return configs[:1] if capabilities(device).has_wgmma and spec.dtype.itemsize == 2 else configs


def fitted(
    name: str,
    call: AttentionCall,
    spec: AttentionSpec,
    extras: Extras,
    device: Device,
    configs: Sequence[Config],
    part: Part = WHOLE_CALL,
) -> Flash:
    from accel.kernels.flash.launch import Flash

    device = triton_support.scheduled_as(device)
    lower = functools.partial(Flash, name, call, spec, extras, device, part=part)
    return fitting.fitted(lower, usable(configs, spec), device, call.q.device)


def stage(
    name: str,
    call: AttentionCall,
    spec: AttentionSpec,
    extras: Extras,
    device: Device,
    part: Part = WHOLE_CALL,
) -> Stage:
    row = row_of(name, spec, device)
    with triton_support.building():
        launch = fitted(name, call, spec, extras, device, configs_of(name, spec, device), part)
        notes = ["FlashAttention", *fitting.adaptation(launch.config, row)]
        return Stage(launch.bind(), launch.config, row, 0, notes)


def best_stage(
    name: str, call: AttentionCall, spec: AttentionSpec, extras: Extras, device: Device
) -> Stage:
    """One pass over a whole call, by a Hopper kernel where that can serve it."""

    def plan(reasons: list[str]) -> Stage:
        if reasons:
            found = stage(name, call, spec, extras, device)
            return found._replace(notes=found.notes + hopper.notes(reasons, device))
        if name == FORWARD:
            return hopper.stage(call, spec, extras, device, WHOLE_CALL)
        return hopper.derivative_stage(name, call, spec, extras, device)

    if name == FORWARD:
        return triton_support.hopper_first(hopper.why_not(call, spec, device), plan)
    return triton_support.hopper_first(hopper.why_not_derivative(call, spec, extras, device), plan)


def launch(name: str, call: AttentionCall, extras: Extras) -> None:
    every = (*call.tensors, *extras.values())
    tensors = [t for t in every if t is not None]
    options = [tuple(x) if isinstance(x, list) else x for x in call[TENSOR_COUNT:]]
    kind = (
        name, *extras, *[t if t is None else t.data_ptr() & 15 for t in every],
        format_of(call.k), format_of(call.v), *options,
    )  # fmt: skip
    run = LAUNCHES.find(kind, tensors)
    if run is None:
        spec, device = validate(call), describe(call.q.device)
        if reasons := length_faults(spec):
            raise refusal({"triton": reasons})
        run = best_stage(name, call, spec, extras, device).run
        LAUNCHES.keep(kind, tensors, run)
    run(call, extras)


def new_results(call: AttentionCall, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """An empty output and LSE."""
    q = call.q
    *outer, queries, heads, _ = q.shape
    shape = *outer, queries, heads, call.v.shape[-1]
    out = q.new_empty(shape, dtype=call.out_dtype, device=device)
    return out, q.new_empty((*outer, heads, queries), dtype=torch.float32, device=device)


def forward(call: AttentionCall, seed: Tensor | None) -> tuple[Tensor, Tensor]:
    out, lse = new_results(call)
    launch(FORWARD, call, {"out": out, "lse": lse, "seed": seed})
    return out, lse


def jvp(
    call: AttentionCall, seed: Tensor | None, tangents: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """The output and the LSE, and their tangents given those of q, k and v."""
    results = *new_results(call), *new_results(call)
    names = "out", "lse", "d_out", "d_lse", "d_q", "d_k", "d_v", "seed"
    launch(JVP, call, dict(zip(names, (*results, *tangents, seed), strict=True)))
    return results


def new_gradients(call: AttentionCall) -> list[Tensor]:
    """Allocates dQ, dK and dV. dK and dV are zeroed if a key may lie outside every window."""
    is_whole = call.options.keys().isdisjoint((*RAGGED_FEATURES, "window", "align"))
    make = torch.empty_like if is_whole and call.q.numel() else torch.zeros_like
    return [torch.empty_like(call.q), *(make(data_of(x)) for x in (call.k, call.v))]


def new_lse_rest(call: AttentionCall, lse: Tensor) -> Tensor | None:
    """Room for what rounding took from the LSE, which a float bias can make large."""
    has_float_bias = call.bias is not None and call.bias.is_floating_point()
    return torch.empty_like(lse) if has_float_bias else None


def backward(
    call: AttentionCall,
    seed: Tensor | None,
    results: Sequence[Tensor],
    d_out: Tensor,
    d_lse: Tensor | None,
    *,
    wants_bias: bool,
) -> list[Any]:
    """The gradients of q, k, v, the bias and the sinks. The last two are None if not computed."""
    (out, lse), (d_q, d_k, d_v) = map(packed, results), new_gradients(call)
    *outer, queries, heads, _ = call.q.shape
    kv_heads = d_k.shape[-2]
    row_terms = lse.new_empty((*outer, kv_heads, queries, heads // kv_heads, 2))
    d_out = d_out.to(call.q.dtype)
    if d_out.stride(-1) != 1:  # sum() gives stride 0. A copy beats narrow loads in every tile.
        d_out = d_out.contiguous()
    d_bias = _new_bias_gradient(call) if wants_bias else None

    lse_rest = new_lse_rest(call, lse)
    shared = {"d_out": d_out, "row_terms": row_terms, "lse_rest": lse_rest, "seed": seed}
    own = {"out": out, "lse": lse, "d_lse": d_lse if d_lse is None else d_lse.contiguous()}
    launch(BACKWARD_Q, call, shared | own | {"d_q": d_q, "d_bias": d_bias})
    launch(BACKWARD_KV, call, shared | {"d_k": d_k, "d_v": d_v})

    d_sinks = None
    if d_bias is not None and call.bias is not None:
        d_bias = d_bias.sum_to_size(call.bias.shape).to(call.bias.dtype)
    if call.sinks is not None:
        delta = row_terms[..., 1].mT.flatten(-3, -2)
        logits = call.sinks[:, None] - lse - (0 if lse_rest is None else lse_rest)
        weights = logits.exp().masked_fill(lse == -torch.inf, 0)
        d_sinks = -(weights * delta).sum_to_size(heads, 1)[:, 0].to(call.sinks.dtype)
    return [d_q, d_k, d_v, d_bias, d_sinks]


def _new_bias_gradient(call: AttentionCall) -> Tensor:
    """Zeros for the kernel's atomic adds, which are deterministic only with no broadcast axis."""
    assert call.bias is not None
    shape: Sequence[int] = call.bias.shape
    if torch.are_deterministic_algorithms_enabled():
        spec = validate(call)
        shape = spec.batch, spec.q_heads, spec.max_queries, spec.max_keys
    return call.bias.new_zeros(shape, dtype=torch.float32)
