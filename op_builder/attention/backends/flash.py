"""Plans a call that has derivatives or dropout, which only the FlashAttention kernels give."""

import functools

import torch
from torch import Tensor

from accel._calls.attention import QUANTIZED, AttentionCall, AttentionSpec, Result
from accel._common.torch_state import GRADIENTS, TANGENTS
from accel._platform.device import Device
from accel.kernels.fallback.dropout import new_seed
from . import flash_autograd, flash_run, hopper, second_order
from .base import Plan
from .flash_run import FORWARD, JVP, MAX_HEAD_DIM

FEATURES = (GRADIENTS, TANGENTS, "dropout_p")
"""The features that the FlashAttention kernels have and split-K lacks."""


def why_not(spec: AttentionSpec) -> list[str]:
    """The FlashAttention kernels' limits, beyond those of the whole Triton backend."""
    needs = " or ".join(name for name in FEATURES if spec.uses(name))
    limits = {
        f"head sizes over {MAX_HEAD_DIM}": max(spec.head_dim, spec.value_dim) > MAX_HEAD_DIM,
        "num_splits": spec.uses("num_splits"),
        "draft_depths": spec.uses("draft_depths"),
        QUANTIZED: spec.uses(QUANTIZED) and bool(needs),
    }
    reasons = [f"does not support {needs} with {name}" for name, is_hit in limits.items() if is_hit]
    is_paged = spec.uses(GRADIENTS) and spec.uses("block_table")
    return reasons + [f"does not support {GRADIENTS} with block_table"] * is_paged


def plan(call: AttentionCall, spec: AttentionSpec, device: Device) -> Plan:
    against_hopper = hopper.why_not_derivative(call, spec, {}, device)
    if spec.uses(TANGENTS):  # Compiled at launch, once it is known which inputs have tangents.
        row = flash_run.row_of(JVP, spec, device)
        notes = ["FlashAttention", *hopper.notes(against_hopper, device), *second_order.notes(spec)]
        notes += [f"{hopper.NAME} instead, if Q, K and V all have tangents"] * (not against_hopper)
        return Plan("triton", flash_autograd.attend_duals, {}, row.config, row, 0, notes)

    out, lse = flash_run.new_results(call, torch.device("meta"))
    seed = out.new_empty((), dtype=torch.int64) if call.dropout_p else None
    extras = {"out": out, "lse": lse, "seed": seed}
    stage = flash_run.best_stage(FORWARD, call, spec, extras, device)

    def forward(call: AttentionCall, seed: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = flash_run.new_results(call)
        stage.run(call, {"out": out, "lse": lse, "seed": seed})
        return out, lse

    def run(call: AttentionCall) -> Result:
        out, lse = forward(call, new_seed(call))
        return out, lse if call.return_lse else None

    notes = [*stage.notes, *second_order.notes(spec)]
    if spec.uses(GRADIENTS):
        backward = hopper.notes(against_hopper, device) if against_hopper else [hopper.NAME]
        notes += [f"backward: {note}" for note in backward]
    stage = stage._replace(notes=notes)
    train = functools.partial(flash_autograd.attend_eagerly, forward)
    return Plan("triton", train if spec.uses(GRADIENTS) else run, {}, *stage[1:])
