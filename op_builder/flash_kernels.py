"""Runs the FlashAttention kernels, each with its table row, and allocates what they write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accel._device import Device, describe
from accel._problem import RAGGED_FEATURES, TENSOR_COUNT, Problem, Spec
from accel._quantized import parts_of
from accel._tuning.config import Config
from accel._tuning.lookup import find_row
from accel._tuning.table import Row, Shape
from accel._validate import validate
from accel.kernels.arguments import Extras
from accel.kernels.storage import packed
from accel.op_builder import triton_support
from accel.op_builder.plan_cache import PlanCache

if TYPE_CHECKING:
    from accel.kernels.flash_launch import Flash

FORWARD, JVP = "flash_forward", "flash_jvp"
BACKWARD_Q, BACKWARD_KV = "flash_backward_q", "flash_backward_kv"
MAX_HEAD_DIM = 256

LAUNCHES: PlanCache[Callable[[tuple[Problem, Extras]], None]] = PlanCache()


def shape_of(spec: Spec) -> Shape:
    size = next(n for n in (64, 128, MAX_HEAD_DIM) if n >= max(spec.head_dim, spec.value_dim))
    return ("cache", f"{8 * spec.dtype.itemsize}-bit"), ("head_dim", size)


def row_of(name: str, spec: Spec, device: Device) -> Row:
    return find_row(triton_support.scheduled_as(device), name, shape_of(spec))


def fitted(
    name: str, problem: Problem, spec: Spec, extras: Extras, device: Device, config: Config
) -> Flash:
    from accel.kernels.flash_launch import Flash

    device = triton_support.scheduled_as(device)
    return triton_support.fitted(
        lambda config: Flash(name, problem, spec, extras, device, config),
        config,
        device,
        problem.q.device,
    )


def launch(name: str, problem: Problem, extras: Extras) -> None:
    every = (*problem.tensors, *extras.values())
    tensors = [t for t in every if t is not None]
    options = [tuple(x) if isinstance(x, list) else x for x in problem[TENSOR_COUNT:]]
    kind = (
        name, *extras, *[t if t is None else t.data_ptr() & 15 for t in every],
        parts_of(problem.k)[2], parts_of(problem.v)[2], *options,
    )  # fmt: skip
    run = LAUNCHES.find(kind, tensors)
    if run is None:
        spec, device = validate(problem), describe(problem.q.device)
        with triton_support.building():
            run = fitted(
                name, problem, spec, extras, device, row_of(name, spec, device).config
            ).bind()
        LAUNCHES.keep(kind, tensors, run)
    run((problem, extras))


def new_results(problem: Problem, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """An empty output and LSE."""
    q = problem.q
    *outer, queries, heads, _ = q.shape
    shape = *outer, queries, heads, problem.v.shape[-1]
    out = q.new_empty(shape, dtype=problem.out_dtype, device=device)
    return out, q.new_empty((*outer, heads, queries), dtype=torch.float32, device=device)


def forward(problem: Problem, seed: Tensor | None) -> tuple[Tensor, Tensor]:
    out, lse = new_results(problem)
    launch(FORWARD, problem, {"out": out, "lse": lse, "seed": seed})
    return out, lse


def jvp(
    problem: Problem, seed: Tensor | None, tangents: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """The output and the LSE, and their tangents given those of q, k and v."""
    results = *new_results(problem), *new_results(problem)
    names = "out", "lse", "d_out", "d_lse", "d_q", "d_k", "d_v", "seed"
    launch(JVP, problem, dict(zip(names, (*results, *tangents, seed), strict=True)))
    return results


def new_gradients(problem: Problem) -> list[Tensor]:
    """For q, k and v. The kernel writes only the keys that lie in some query's window."""
    is_whole = problem.options.keys().isdisjoint((*RAGGED_FEATURES, "window", "align"))
    make = torch.empty_like if is_whole and problem.q.numel() else torch.zeros_like
    return [torch.empty_like(problem.q), *(make(parts_of(x)[0]) for x in (problem.k, problem.v))]


def backward(
    problem: Problem,
    seed: Tensor | None,
    results: Sequence[Tensor],
    d_out: Tensor,
    d_lse: Tensor | None,
    *,
    wants_bias: bool,
) -> list[Any]:
    """The gradients of q, k, v, the bias and the sinks. One that is not formed is None."""
    (out, lse), (d_q, d_k, d_v) = map(packed, results), new_gradients(problem)
    *outer, queries, heads, _ = problem.q.shape
    kv_heads = d_k.shape[-2]
    row_terms = lse.new_empty((*outer, kv_heads, queries, heads // kv_heads, 2))
    d_out = d_out.to(problem.q.dtype)
    if d_out.stride(-1) != 1:  # As after sum(). A copy costs less than narrow loads in every tile.
        d_out = d_out.contiguous()
    d_bias = _new_bias_gradient(problem) if wants_bias else None

    shared = {"d_out": d_out, "row_terms": row_terms, "seed": seed}
    own = {"out": out, "lse": lse, "d_lse": d_lse if d_lse is None else d_lse.contiguous()}
    launch(BACKWARD_Q, problem, shared | own | {"d_q": d_q, "d_bias": d_bias})
    launch(BACKWARD_KV, problem, shared | {"d_k": d_k, "d_v": d_v})

    d_sinks = None
    if d_bias is not None and problem.bias is not None:
        d_bias = d_bias.sum_to_size(problem.bias.shape).to(problem.bias.dtype)
    if problem.sinks is not None:
        delta = row_terms[..., 1].mT.flatten(-3, -2)
        weights = (problem.sinks[:, None] - lse).exp().masked_fill(lse == -torch.inf, 0)
        d_sinks = -(weights * delta).sum_to_size(heads, 1)[:, 0].to(problem.sinks.dtype)
    return [d_q, d_k, d_v, d_bias, d_sinks]


def _new_bias_gradient(problem: Problem) -> Tensor:
    """The kernel adds to it atomically, which has a fixed order only if nothing is broadcast."""
    assert problem.bias is not None
    shape: Sequence[int] = problem.bias.shape
    if torch.are_deterministic_algorithms_enabled():
        spec = validate(problem)
        shape = spec.batch, spec.q_heads, spec.max_queries, spec.max_keys
    return problem.bias.new_zeros(shape, dtype=torch.float32)
