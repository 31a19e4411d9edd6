"""The Triton backend: split-K, FlashAttention and the Hopper kernel."""

from accel._calls.attention import AttentionCall, AttentionSpec
from accel._platform.device import Device
from ...common import triton_support
from . import flash, fused_sdpa, hopper, inference, splitk
from .base import SHARED_FEATURES, Backend, Plan, length_faults


class TritonBackend(Backend):
    name = "triton"
    features = SHARED_FEATURES | {"out_dtype", *flash.FEATURES}

    def limits(self, spec: AttentionSpec) -> list[str]:
        reasons = super().limits(spec) + triton_support.unsupported_dtype(spec.dtype)
        reasons += splitk.head_size_faults(spec.head_dim, spec.value_dim)
        return reasons + (flash.why_not(spec) if spec.uses(*flash.FEATURES) else [])

    def why_not(self, spec: AttentionSpec, device: Device) -> list[str]:
        # Lengths stay out of `limits`: comparing them would add guards to a traced graph.
        return super().why_not(spec, device) + length_faults(spec)

    def why_slower(self, call: AttentionCall, spec: AttentionSpec, device: Device) -> list[str]:
        # The flag compares cuDNN with the portable kernels. In training, Hopper's only match it.
        may_lose = spec.uses(*flash.FEATURES) or (
            inference.is_prefill(spec, device)
            and (hopper.why_not(call, spec, device) != [] or not hopper.outruns_cudnn(call, spec))
        )
        is_slower = may_lose and fused_sdpa.takes_cudnn(call, spec, device)
        return ["the tuning row prefers cuDNN for plain, dense work"] * is_slower

    def plan(self, call: AttentionCall, spec: AttentionSpec, device: Device) -> Plan:
        device = triton_support.scheduled_as(device)
        plan = flash.plan if spec.uses(*flash.FEATURES) else inference.plan
        return plan(call, spec, device)
