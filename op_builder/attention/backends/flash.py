"""The FlashAttention kernels' half of the Triton backend: prefill, derivatives and dropout."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from accel._calls.attention import QUANTIZED, AttentionCall, AttentionSpec, Result
from accel._common.torch_state import GRADIENTS, TANGENTS
from accel._platform.device import Device
from accel.kernels.runtime.sizes import cdiv
from accel.kernels.splitk.grid import wanted_rows
from ...common import triton_support
from . import flash_autograd, flash_run
from .base import Plan
from .flash_run import FORWARD, JVP, MAX_HEAD_DIM

FEATURES = (GRADIENTS, TANGENTS, "dropout_p")
"""Those that split-K lacks."""

MOST_DECODE_ROWS = 64
_USUAL_ROWS = 128


def why_not(spec: AttentionSpec) -> list[str]:
    """Beyond what the Triton backend refuses of any call."""
    needs = " or ".join(name for name in FEATURES if spec.uses(name))
    limits = {
        f"head sizes over {MAX_HEAD_DIM}": max(spec.head_dim, spec.value_dim) > MAX_HEAD_DIM,
        "num_splits": spec.uses("num_splits"),
        QUANTIZED: spec.uses(QUANTIZED) and bool(needs),
    }
    reasons = [f"does not support {needs} with {name}" for name, is_hit in limits.items() if is_hit]
    # Dropout too, or a checkpoint's second pass, which has gradients, would draw another mask.
    if spec.uses("block_table"):
        reasons += [
            f"does not support {x} with block_table"
            for x in (GRADIENTS, "dropout_p")
            if spec.uses(x)
        ]
    return reasons


def is_prefill(spec: AttentionSpec, device: Device) -> bool:
    """Whether the tiles of queries are large, and enough to fill the card with no splitting."""
    if wanted_rows(spec) <= MOST_DECODE_ROWS or why_not(spec):
        return False
    if spec.uses("batch_invariant"):  # The choice must not depend on the batch.
        return not spec.packed_q
    sequences = 1 if spec.packed_q else spec.batch
    programs = sequences * spec.kv_heads * cdiv(spec.queries * spec.group, _USUAL_ROWS)
    return 2 * programs >= device.compute_units or spec.max_keys <= 4 * spec.max_queries


def plan(call: AttentionCall, spec: AttentionSpec, device: Device) -> Plan:
    if spec.uses(TANGENTS):  # The kernel depends on which tangents come, and compiles when they do.
        row = flash_run.row_of(JVP, spec, device)
        return Plan(
            "triton", flash_autograd.attend_duals, {}, row.config, row, 0, ["FlashAttention"]
        )

    row, meta = flash_run.row_of(FORWARD, spec, device), torch.device("meta")
    out, lse = flash_run.new_results(call, meta)
    seed = torch.empty((), dtype=torch.int64, device=meta) if call.dropout_p else None
    with triton_support.building():
        extras = {"out": out, "lse": lse, "seed": seed}
        launch = flash_run.fitted(FORWARD, call, spec, extras, device, row.config)
        bound = launch.bind()

    def forward(call: AttentionCall, seed: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = flash_run.new_results(call)
        bound(call, {"out": out, "lse": lse, "seed": seed})
        return out, lse

    def run(call: AttentionCall) -> Result:
        out, lse = forward(call, flash_autograd.new_seed(call))
        return out, lse if call.return_lse else None

    train = functools.partial(flash_autograd.attend_eagerly, forward)
    notes = ["FlashAttention", *triton_support.adaptation(launch.config, row)]
    return Plan("triton", train if spec.uses(GRADIENTS) else run, {}, launch.config, row, 0, notes)
