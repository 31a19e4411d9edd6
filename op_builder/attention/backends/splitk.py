"""Plans a call for the split-K kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from accel._calls.attention import QUANTIZED, AttentionCall, AttentionSpec
from accel._common.records import changed
from accel._platform.device import Device
from accel._quant.formats import FORMATS
from accel._tuning.config import Config
from accel._tuning.kernels import TuningKey, bucket
from accel._tuning.lookup import find_row
from accel._tuning.table import Row
from accel.kernels.attention.arguments import WHOLE_CALL, Part, row_copies
from accel.kernels.runtime.sizes import MAX_BLOCK, cdiv
from accel.kernels.splitk.grid import MOST_DECODE_ROWS, wanted_rows
from ...common import fitting, triton_support
from .base import Plan, Stage, usable

if TYPE_CHECKING:
    from accel.kernels.splitk.launch import Run, SplitK

OP = "splitk_attn"
_MAX_HEAD_DIM = MAX_BLOCK + 64  # One full block plus a 64-wide tail: MLA's 576.


def tuning_key(spec: AttentionSpec, part: Part = WHOLE_CALL) -> TuningKey:
    bits = 8 * spec.dtype.itemsize
    if bits == 16 and spec.k_encoding is not None and spec.v_encoding is not None:
        bits = max(FORMATS[encoding.format].bits for encoding in (spec.k_encoding, spec.v_encoding))
    return (
        ("cache", f"{bits}-bit"),
        bucket(OP, "head_dim", max(spec.head_dim, spec.value_dim)),
        bucket(OP, "rows", wanted_rows(spec, part) * row_copies(spec)),
        ("paged", spec.page_size > 0),
    )


def head_size_faults(head_dim: int, value_dim: int) -> list[str]:
    if head_dim <= _MAX_HEAD_DIM and value_dim <= MAX_BLOCK:
        return []
    return [f"does not support head sizes over {_MAX_HEAD_DIM}, or {MAX_BLOCK} for V"]


def fitted(
    call: AttentionCall,
    spec: AttentionSpec,
    device: Device,
    configs: Sequence[Config],
    part: Part = WHOLE_CALL,
) -> SplitK:
    from accel.kernels.splitk.launch import SplitK

    lower = functools.partial(SplitK, call, spec, device, part=part)
    return fitting.fitted(lower, usable(configs, spec), device, call.q.device)


def plan(call: AttentionCall, spec: AttentionSpec, device: Device) -> Plan:
    row = find_row(device, OP, tuning_key(spec))
    with triton_support.building():
        return _split_plan(fitted(call, spec, device, row.configs), row)


def stage(call: AttentionCall, spec: AttentionSpec, device: Device, part: Part) -> Stage:
    row = find_row(device, OP, tuning_key(spec, part))
    with triton_support.building():
        launch = fitted(call, spec, device, row.configs, part)
        scratch = 4 * launch.scratch_floats
        return Stage(launch.bind_part(), launch.config, row, scratch, _notes(launch, row))


def _split_plan(launch: SplitK, row: Row) -> Plan:
    @functools.lru_cache(maxsize=8)
    def for_tiles(key_tiles: int) -> tuple[Callable[..., Run | None], int, list[str]]:
        grown = launch.with_key_tiles(key_tiles)
        return grown.binder(), 4 * grown.scratch_floats, _notes(grown, row)

    def grow(plan: Plan, keys: int, *layouts: Any) -> Plan | None:
        bind, scratch, notes = for_tiles(cdiv(keys, launch.config.block_n))
        run = bind(keys, *layouts)
        return run and changed(plan, _run=run, scratch_bytes=scratch, notes=notes)

    # With more query rows, the number of keys decides between split-K and FlashAttention.
    can_grow = launch.can_grow and wanted_rows(launch.spec) <= MOST_DECODE_ROWS
    return Plan(
        "triton", launch.bind(), {}, launch.config, row, 4 * launch.scratch_floats,
        _notes(launch, row),
        _takes_only_addresses=not launch.spec.uses(QUANTIZED),
        _takes_out=True,
        _grow=grow if can_grow else None,
    )  # fmt: skip


def _notes(launch: SplitK, row: Row) -> list[str]:
    workers, heads = launch.grid.workers, launch.spec.kv_heads
    notes = [f"split-K, with {workers} workers for each of {heads} KV heads"]
    if launch.variant.v_in_k:
        notes.append("V is the start of K, and is read with it")
    return [*notes, *fitting.adaptation(launch.config, row)]
