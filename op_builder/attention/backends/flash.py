"""Plans a call for the FlashAttention kernels: prefill, derivatives and dropout."""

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
"""The features that the FlashAttention kernels have and split-K lacks."""

MOST_DECODE_ROWS = 64
_USUAL_ROWS = 128


def why_not(spec: AttentionSpec) -> list[str]:
    """The FlashAttention kernels' limits, beyond those of the whole Triton backend."""
    needs = " or ".join(name for name in FEATURES if spec.uses(name))
    limits = {
        f"head sizes over {MAX_HEAD_DIM}": max(spec.head_dim, spec.value_dim) > MAX_HEAD_DIM,
        "num_splits": spec.uses("num_splits"),
        QUANTIZED: spec.uses(QUANTIZED) and bool(needs),
    }
    reasons = [f"does not support {needs} with {name}" for name, is_hit in limits.items() if is_hit]
    # Paged dropout is refused too: a checkpoint's second pass needs gradients, so it would fall
    # back and draw a different mask.
    paged = [x for x in (GRADIENTS, "dropout_p") if spec.uses(x) and spec.uses("block_table")]
    return reasons + [f"does not support {x} with block_table" for x in paged]


def is_prefill(spec: AttentionSpec, device: Device) -> bool:
    """Whether the query tiles are large, and numerous enough to fill the GPU without split-K."""
    if wanted_rows(spec) <= MOST_DECODE_ROWS or why_not(spec):
        return False
    if spec.uses("batch_invariant"):  # The choice must not depend on the batch.
        return not spec.packed_q
    sequences = 1 if spec.packed_q else spec.batch
    programs = sequences * spec.kv_heads * cdiv(spec.queries * spec.group, _USUAL_ROWS)
    return 2 * programs >= device.compute_units or spec.max_keys <= 4 * spec.max_queries


def plan(call: AttentionCall, spec: AttentionSpec, device: Device) -> Plan:
    notes = ["FlashAttention"]
    if spec.uses(TANGENTS):  # Compiled at launch, once it is known which inputs have tangents.
        row = flash_run.row_of(JVP, spec, device)
        return Plan("triton", flash_autograd.attend_duals, {}, row.config, row, 0, notes)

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
    notes += triton_support.adaptation(launch.config, row)
    return Plan("triton", train if spec.uses(GRADIENTS) else run, {}, launch.config, row, 0, notes)
