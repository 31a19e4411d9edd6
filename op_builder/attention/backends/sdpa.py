"""The "sdpa" and "reference" backends: the fall-backs that need only torch."""

import functools

from accel._calls.attention import QUANTIZED, AttentionCall, AttentionSpec, Result
from accel._calls.prefixes import why_unshared
from accel._calls.validate import validate
from accel._common.torch_state import (
    GRADIENTS,
    SLOPE_GRADIENTS,
    SUBCLASSES,
    TANGENTS,
    TERM_TANGENTS,
    TRANSFORMS,
)
from accel._platform.device import Device
from accel.kernels.fallback import reference, sdpa
from accel.kernels.fallback.attention import attend_in_blocks
from accel.kernels.fallback.blocks import Attend
from accel.kernels.fallback.prefixes import attend_sharing
from accel.kernels.fallback.tiles import knows_lengths
from . import fused_sdpa, second_order
from .base import SHARED_FEATURES, Backend, Plan

_FORWARD_MODE = {TANGENTS, TERM_TANGENTS, TRANSFORMS}
_TORCH_FEATURES = {"dropout_p", "out_dtype", GRADIENTS, SLOPE_GRADIENTS, SUBCLASSES}


class ReferenceBackend(Backend):
    name = "reference"
    features = SHARED_FEATURES | _TORCH_FEATURES | _FORWARD_MODE

    def why_not(self, spec: AttentionSpec, device: Device) -> list[str]:
        reasons = super().why_not(spec, device)
        if spec.uses("batch_invariant") and not knows_lengths(spec, device.vendor == "cpu"):
            reasons.append("does not support batch_invariant with lengths that it cannot read")
        return reasons

    def step(self, spec: AttentionSpec, on_cpu: bool) -> Attend:
        return reference.attend

    def plan(self, call: AttentionCall, spec: AttentionSpec, device: Device) -> Plan:
        on_host = knows_lengths(spec, device.vendor == "cpu")
        attend = self.step(spec, device.vendor == "cpu")
        notes = second_order.notes(spec)
        if not on_host:
            notes.append(
                "unused slots are masked rather than skipped, where lengths cannot be read"
            )
        if attend is reference.attend and self.name != "reference":
            notes.append("scores are formed explicitly: SDPA cannot express all of the options")
        run = functools.partial(attend_in_blocks, spec=spec, attend=attend, on_host=on_host)
        if spec.uses("prefixes"):
            unshared = why_unshared(spec) or ["prefixes are read for each sequence"] * (
                device.vendor != "cpu"
            )
            notes += unshared or ["each shared prefix is read once"]
            run = run if unshared else functools.partial(attend_sharing, attend=self._attend_on_cpu)
        return Plan(self.name, run, notes=notes)

    def _attend_on_cpu(self, call: AttentionCall) -> Result:
        spec = validate(call)
        return attend_in_blocks(call, spec, self.step(spec, on_cpu=True), on_host=True)


class SdpaBackend(ReferenceBackend):
    name = "sdpa"
    features = ReferenceBackend.features - _FORWARD_MODE

    def plan(self, call: AttentionCall, spec: AttentionSpec, device: Device) -> Plan:
        return fused_sdpa.plan(self.name, call, spec, device) or super().plan(call, spec, device)

    def step(self, spec: AttentionSpec, on_cpu: bool) -> Attend:
        if spec.uses("softcap", "num_splits", "dropout_p"):
            return reference.attend
        if not spec.uses("sinks", "return_lse", QUANTIZED):
            return sdpa.attend
        is_fusable = spec.head_dim == spec.value_dim and not spec.uses(GRADIENTS)
        return sdpa.attend_with_lse if on_cpu and is_fusable else reference.attend


SDPA, REFERENCE = SdpaBackend(), ReferenceBackend()
