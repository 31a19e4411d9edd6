"""Plans a call that has derivatives or dropout, which only the FlashAttention kernels give."""

import functools

import torch
from torch import Tensor

from accel._calls.attention import QUANTIZED, AttentionCall, AttentionSpec, Result
from accel._common.torch_state import GRADIENTS, TANGENTS
from accel._platform.device import Device
from accel.kernels.fallback.dropout import new_seed
from . import flash_autograd, flash_run, second_order
from .base import Plan
from .flash_run import JVP, MAX_HEAD_DIM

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
    if spec.uses(TANGENTS):  # Compiled at launch, once it is known which inputs have tangents.
        row = flash_run.row_of(JVP, spec, device)
        notes = ["FlashAttention", *second_order.notes(spec)]
        return Plan("triton", flash_autograd.attend_duals, {}, row.config, row, 0, notes)

    out, lse = flash_run.new_results(call, torch.device("meta"))
    seed = out.new_empty((), dtype=torch.int64) if call.dropout_p else None
    stage = flash_run.forward_stage(call, spec, {"out": out, "lse": lse, "seed": seed}, device)

    def forward(call: AttentionCall, seed: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = flash_run.new_results(call)
        stage.run(call, {"out": out, "lse": lse, "seed": seed})
        return out, lse

    def run(call: AttentionCall) -> Result:
        out, lse = forward(call, new_seed(call))
        return out, lse if call.return_lse else None

    stage = stage._replace(notes=stage.notes + second_order.notes(spec))
    train = functools.partial(flash_autograd.attend_eagerly, forward)
    return Plan("triton", train if spec.uses(GRADIENTS) else run, {}, *stage[1:])
