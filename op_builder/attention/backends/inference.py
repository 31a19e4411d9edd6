"""Plans a call with no derivatives: which kernels it runs, and which sequences each serves.

The host knows only bounds on the lengths. Where a step may hold both prompts and decodes, it
launches a kernel for each kind, and each kernel picks its own sequences on the device.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from accel._calls.attention import QUANTIZED, AttentionCall, AttentionSpec, Result
from accel._calls.prefixes import why_unshared
from accel._calls.validate import validate
from accel._platform.device import Device
from accel.kernels.attention.arguments import WHOLE_CALL, Extras, Part
from accel.kernels.runtime.sizes import MAX_LENGTH, cdiv
from accel.kernels.splitk.grid import MOST_DECODE_ROWS, may_be_even_decode, wanted_rows
from ...common import triton_support
from . import flash, flash_run, hopper, splitk
from .base import Plan, Stage
from .flash_run import FORWARD

_USUAL_ROWS = 128
_FEW_KEYS_PER_QUERY = 4  # With no more than these, a sequence gains nothing from splitting keys.


def _fills_card(queries: int, spec: AttentionSpec, device: Device) -> bool:
    tiles = (1 if spec.packed_q else spec.batch) * cdiv(queries * spec.group, _USUAL_ROWS)
    return 2 * spec.kv_heads * tiles >= device.compute_units


def is_prefill(spec: AttentionSpec, device: Device) -> bool:
    """Whether the query tiles are large, and numerous enough to fill the GPU without split-K."""
    if wanted_rows(spec) <= MOST_DECODE_ROWS or flash.why_not(spec):
        return False
    if spec.uses("batch_invariant"):  # The choice must not depend on the batch.
        return not spec.packed_q
    has_few_keys = spec.max_keys <= _FEW_KEYS_PER_QUERY * spec.max_queries
    return has_few_keys or _fills_card(spec.queries, spec, device)


def _likely_most_queries(spec: AttentionSpec) -> int:
    """Without a bound, every sequence is taken to have a query. Only speed depends on this."""
    if spec.packed_q and not spec.uses("max_seqlen_q"):
        return max(1, spec.queries - spec.batch + 1)
    return min(spec.max_queries, spec.queries)


def _sharing_queries(spec: AttentionSpec) -> int:
    """The most queries of a sequence whose prefix is read once. More would gain nothing."""
    if not spec.uses("prefixes") or why_unshared(spec) or not spec.queries * spec.batch:
        return 0
    queries = _likely_most_queries(spec)
    if queries * spec.group > MOST_DECODE_ROWS and spec.packed_q:
        queries = 1
    return queries if queries * spec.group <= MOST_DECODE_ROWS else 0


def _divide(
    spec: AttentionSpec, device: Device, on_hopper: bool
) -> tuple[Part | None, Part | None]:
    """What the prefill kernel serves, and what split-K serves."""
    prefill_only, decode_only = (WHOLE_CALL, None), (None, WHOLE_CALL)
    rows = _likely_most_queries(spec) * spec.group
    if on_hopper and hopper.is_latent(spec) and rows >= MOST_DECODE_ROWS:
        return prefill_only
    is_even = not spec.packed_q or spec.batch * min(spec.max_queries, spec.queries) <= spec.queries
    if rows <= MOST_DECODE_ROWS or (not on_hopper and flash.why_not(spec)):
        return decode_only
    if is_even or spec.uses("batch_invariant"):
        return prefill_only if on_hopper or is_prefill(spec, device) else decode_only
    # The Hopper kernel runs a plain cache's decodes beside its prompts, which hides their time.
    if on_hopper and not (
        spec.uses(QUANTIZED) or may_be_even_decode(spec) or _sharing_queries(spec)
    ):
        return prefill_only
    can_fill = on_hopper or _fills_card(spec.queries - spec.batch, spec, device)
    mixed = Part(MOST_DECODE_ROWS // spec.group, MAX_LENGTH if can_fill else _FEW_KEYS_PER_QUERY)
    return mixed._replace(serves_prefill=1), mixed._replace(serves_prefill=0)


def plan(call: AttentionCall, spec: AttentionSpec, device: Device) -> Plan:
    if _divide(spec, device, on_hopper=True) == (None, WHOLE_CALL) and not spec.uses("prefixes"):
        return splitk.plan(call, spec, device)
    reasons = hopper.why_not(call, spec, device)
    return triton_support.hopper_first(reasons, functools.partial(_plan, call, spec, device))


def _plan(
    call: AttentionCall, spec: AttentionSpec, device: Device, why_not_hopper: list[str]
) -> Plan:
    prefill, decode = _divide(spec, device, on_hopper=not why_not_hopper)
    sharing = _sharing_queries(spec) if decode else 0
    notes = hopper.notes(why_not_hopper, device)
    if spec.uses("prefixes") and not sharing:
        notes += why_unshared(spec) or ["prefixes are read for each sequence, as it has many rows"]
    if prefill is None and not sharing:
        whole = splitk.plan(call, spec, device)
        # A longer cache may suit the Hopper kernel, so such a call is planned afresh.
        grow = None if why_not_hopper == [hopper.TOO_SMALL] else whole._grow
        return replace(whole, notes=[*whole.notes, *notes], _grow=grow)

    out, lse = flash_run.new_results(call, torch.device("meta"))
    extras, stages = {"out": out, "lse": lse if call.return_lse else None}, {}
    if sharing:
        stages["shared prefixes: "] = _prefix_stage(call, device, sharing, not why_not_hopper)
    if prefill:
        bind = functools.partial(flash_run.stage, FORWARD) if why_not_hopper else hopper.stage
        stages["prompts: " * bool(decode)] = bind(call, spec, extras, device, prefill)
    if decode:
        part = decode._replace(suffix_queries=sharing or None)
        stages["decodes: "] = splitk.stage(call, spec, device, part)

    notes[:0] = [label + note for label, stage in stages.items() for note in stage.notes]
    scratch = sum(stage.scratch_bytes for stage in stages.values())
    scratch += 4 * (out.numel() + lse.numel()) * bool(sharing)
    run = _in_turn([stage.run for stage in stages.values()], spec, call.q.device, bool(sharing))
    last = list(stages.values())[-1]
    return Plan("triton", run, {}, last.tiles, last.table_row, scratch, notes, _takes_out=True)


def _prefix_stage(call: AttentionCall, device: Device, queries: int, on_hopper: bool) -> Stage:
    """Attends each group's queries to its prefix, and leaves the results for split-K to merge."""

    def unmasked(call: AttentionCall) -> AttentionCall:
        return call._replace(
            causal=False, draft_mask=None, draft_depths=None, sinks=None, return_lse=True,
            out_dtype=torch.float32,
        )  # fmt: skip

    sample, part = unmasked(call), Part(prefix_queries=queries)
    spec = validate(sample)
    if on_hopper and wanted_rows(spec, part) > MOST_DECODE_ROWS:
        stage = hopper.stage(sample, spec, {}, device, part)
    else:
        stage = splitk.stage(sample, spec, device, part)

    def run(call: AttentionCall, extras: Extras) -> None:
        stage.run(unmasked(call), {"out": extras["prefix_out"], "lse": extras["prefix_lse"]})

    return stage._replace(run=run)


def _in_turn(
    launches: list[Callable[[AttentionCall, Extras], None]],
    spec: AttentionSpec,
    torch_device: torch.device,
    has_prefixes: bool,
) -> Callable[[AttentionCall], Result]:
    from accel.kernels.runtime.kernel import Runtime

    runtime = Runtime(torch_device)
    new_out, allocators = runtime.allocator(spec.out_shape, spec.out_dtype), {}
    if spec.uses("return_lse"):
        allocators["lse"] = runtime.allocator(spec.lse_shape, torch.float32)
    if has_prefixes:
        allocators["prefix_out"] = runtime.allocator(spec.out_shape, torch.float32)
        allocators["prefix_lse"] = runtime.allocator(spec.lse_shape, torch.float32)

    def run(call: AttentionCall, out: Tensor | None = None) -> Result:
        results = {name: allocate() for name, allocate in allocators.items()}
        results["out"] = new_out() if out is None else out
        for launch in launches:
            launch(call, results)
        return results["out"], results.get("lse")

    return runtime.guarded(run)
