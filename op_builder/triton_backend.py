"""The Triton kernels as a backend: split-K for few queries, and FlashAttention for the rest."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING

from accel._device import Device
from accel._formats import FORMATS
from accel._problem import Problem, Spec
from accel._records import changed
from accel._tuning.config import Config
from accel._tuning.lookup import find_row
from accel._tuning.table import Row, Shape, bucket
from accel.kernels.arguments import MAX_BLOCK, MAX_LENGTH
from accel.kernels.splitk_grid import row_copies, wanted_rows
from accel.op_builder import flash_backend, growth, triton_support, whole_sdpa
from accel.op_builder.backend import SHARED_FEATURES, Backend, Plan

if TYPE_CHECKING:
    from accel.kernels.splitk_launch import SplitK

OP = "splitk_attn"
_MAX_HEAD_DIM = MAX_BLOCK + 64  # A block and a tail.


def shape_of(spec: Spec) -> Shape:
    bits = 8 * spec.dtype.itemsize
    if bits == 16 and spec.k_encoding is not None and spec.v_encoding is not None:
        bits = max(FORMATS[encoding.format].bits for encoding in (spec.k_encoding, spec.v_encoding))
    return (
        ("cache", f"{bits}-bit"),
        bucket(OP, "head_dim", max(spec.head_dim, spec.value_dim)),
        bucket(OP, "rows", wanted_rows(spec) * row_copies(spec)),
        ("paged", spec.page_size > 0),
    )


def head_size_faults(head_dim: int, value_dim: int) -> list[str]:
    if head_dim <= _MAX_HEAD_DIM and value_dim <= MAX_BLOCK:
        return []
    return [f"does not support head sizes over {_MAX_HEAD_DIM}, or {MAX_BLOCK} for V"]


def fitted(problem: Problem, spec: Spec, device: Device, config: Config) -> SplitK:
    from accel.kernels.splitk_launch import SplitK

    lower = functools.partial(SplitK, problem, spec, device)
    return triton_support.fitted(lower, config, device, problem.q.device)


def _takes_flash(spec: Spec, device: Device) -> bool:
    return spec.uses(*flash_backend.FEATURES) or flash_backend.is_prefill(spec, device)


class TritonBackend(Backend):
    name = "triton"
    features = SHARED_FEATURES | {"out_dtype", *flash_backend.FEATURES}

    def unavailable(self, device: Device) -> list[str]:
        return triton_support.unavailable(device)

    def why_not(self, spec: Spec, device: Device) -> list[str]:
        reasons = super().why_not(spec, device) + triton_support.unsupported_dtype(spec.dtype)
        reasons += head_size_faults(spec.head_dim, spec.value_dim)
        if spec.uses(*flash_backend.FEATURES):
            reasons += flash_backend.why_not(spec)
        if max(spec.slots, spec.queries * spec.group, spec.batch) >= MAX_LENGTH:
            reasons.append(f"does not support {MAX_LENGTH} or more keys, query rows or sequences")
        return reasons

    def why_slower(self, problem: Problem, spec: Spec, device: Device) -> list[str]:
        is_slower = _takes_flash(spec, device) and whole_sdpa.takes_cudnn(problem, spec, device)
        return ["the tuning table has cuDNN as faster for plain, dense work"] * is_slower

    def plan(self, problem: Problem, spec: Spec, device: Device) -> Plan:
        device = triton_support.scheduled_as(device)
        if _takes_flash(spec, device):
            return flash_backend.plan(problem, spec, device)

        row = find_row(device, OP, shape_of(spec))
        with triton_support.building():
            launch = fitted(problem, spec, device, row.config)
            return _split_plan(launch, row, growth.outline(problem) if launch.can_grow else None)


def _split_plan(launch: SplitK, row: Row, outline: Hashable | None) -> Plan:
    def grow(plan: Plan, problem: Problem) -> Plan | None:
        grown = launch.grown(problem) if growth.outline(problem) == outline else None
        if grown is None:
            return None
        notes = [_lanes(grown), *plan.notes[1:]]
        return changed(plan, _run=grown.bind(), scratch_bytes=4 * grown.scratch_floats, notes=notes)

    notes = [_lanes(launch)]
    if launch.variant.v_in_k:
        notes.append("V is the start of K, and is read with it")
    notes += triton_support.adaptation(launch.config, row)
    scratch, may_grow = 4 * launch.scratch_floats, None if outline is None else grow
    return Plan("triton", launch.bind(), {}, launch.config, row, scratch, notes, may_grow)


def _lanes(launch: SplitK) -> str:
    return f"split-K, with {launch.grid.lanes} lanes for each of {launch.spec.kv_heads} KV heads"
