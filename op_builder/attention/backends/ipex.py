"""intel-extension-for-pytorch as an attention backend."""

import dataclasses

import torch

from accel._calls.attention import AttentionCall, AttentionSpec, Result
from accel._platform.device import Device
from accel.kernels.fallback import ipex
from accel.kernels.fallback.blocks import Attend
from ...common import ipex_support
from ...common.errors import BackendError, warn_once
from .base import SHARED_FEATURES, Plan
from .sdpa import SdpaBackend


class IpexBackend(SdpaBackend):
    """On an XPU, IPEX replaces the kernels behind SDPA. On a CPU, its ops are called by name."""

    name = "ipex"
    features = SHARED_FEATURES

    def limits(self, spec: AttentionSpec) -> list[str]:
        is_double = spec.dtype == torch.float64
        return super().limits(spec) + [f"does not support {spec.dtype}"] * is_double

    def step(self, spec: AttentionSpec, on_cpu: bool) -> Attend:
        is_fusable = spec.head_dim == spec.value_dim and not spec.uses("softcap", "num_splits")
        return ipex.attend if on_cpu and is_fusable else super().step(spec, on_cpu)

    def plan(self, call: AttentionCall, spec: AttentionSpec, device: Device) -> Plan:
        if fault := ipex_support.import_fault():
            if call.backend is None:
                warn_once(fault, f"Not using IPEX: {fault}")
            raise BackendError(fault)
        plan = super().plan(call, spec, device)
        if device.vendor != "cpu" or not ipex.suits_paged_decode(call, spec):
            return plan

        def run(call: AttentionCall) -> Result:
            lens, table = call.kv_lens, call.block_table
            assert lens is not None
            assert table is not None
            if lens.min() > 0 and lens.double().mean() >= ipex.MIN_PAGED_KEYS:
                return ipex.paged_decode(call, spec, lens, table), None
            return plan._run(call)

        note = f"pages are read in place when sequences average {ipex.MIN_PAGED_KEYS} keys or more"
        return dataclasses.replace(plan, _run=run, notes=[*plan.notes, note])
