"""The native backend: split-K in C++, for CPUs."""

import functools
from typing import Any

from accel._calls.attention import QUANTIZED, AttentionCall, AttentionSpec, Result
from accel._calls.prefixes import why_unshared
from accel._calls.validate import validate
from accel._common.records import changed
from accel._common.torch_state import is_watched
from accel._platform import cpu
from accel._platform.device import Device
from accel.kernels.fallback.prefixes import attend_sharing
from accel.kernels.native import library
from accel.kernels.native.attention import OPTION_TENSORS, Attention
from ...common import native_support
from ...common.choice import requested_backend
from .base import Backend, Plan, length_faults

MOST_QUERIES = 16
"""For each sequence, on average. Beyond that, torch's matmuls are quicker."""


class NativeBackend(Backend):
    name = "native"
    features = frozenset({
        *OPTION_TENSORS, "max_seqlen_q", "max_seqlen_k", "scale", "causal", "window", "align",
        "softcap", "return_lse", "num_splits", "batch_invariant", "prefixes", "out_dtype",
        QUANTIZED,
    })  # fmt: skip

    def limits(self, spec: AttentionSpec) -> list[str]:
        reasons = native_support.unsupported_formats([spec.k_encoding, spec.v_encoding])
        return super().limits(spec) + native_support.unsupported_dtype(spec.dtype) + reasons

    def why_not(self, spec: AttentionSpec, device: Device) -> list[str]:
        hidden = ["a tracer or a dispatch mode would not see the kernel"] * is_watched()
        return super().why_not(spec, device) + length_faults(spec) + hidden

    def why_slower(self, call: AttentionCall, spec: AttentionSpec, device: Device) -> list[str]:
        if spec.packed_q and spec.uses("batch_invariant"):  # The batch must not sway the choice.
            return []
        is_long = spec.queries > MOST_QUERIES * (spec.batch if spec.packed_q else 1)
        return [f"torch's matmuls are quicker for more than {MOST_QUERIES} queries"] * is_long

    def plan(self, call: AttentionCall, spec: AttentionSpec, device: Device) -> Plan:
        is_requested = requested_backend(call.backend) is not None
        native_support.require(library.ATTENTION, is_requested=is_requested)
        notes = [f"split-K in C++, built for {cpu.instruction_set()}"]
        if spec.uses("prefixes"):
            notes += why_unshared(spec) or ["each shared prefix is read once"]
            if not why_unshared(spec):
                run = functools.partial(attend_sharing, attend=_attend)
                return Plan(self.name, run, notes=notes)

        launch, is_plain = Attention(call, spec), not spec.uses(QUANTIZED)

        def grow(plan: Plan, *layouts: Any) -> Plan:
            return changed(plan, _run=launch.bind_grown(*layouts))

        return Plan(
            self.name, launch.bind(), notes=notes, _takes_out=True,
            _takes_only_addresses=is_plain, _grow=grow if is_plain else None,
        )  # fmt: skip


def _attend(call: AttentionCall) -> Result:
    return Attention(call, validate(call)).bind()(call)
