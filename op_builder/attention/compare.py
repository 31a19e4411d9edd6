"""Runs a call on a named backend or on the reference, for checking and tuning."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from accel._calls.attention import AttentionCall, Result
from accel._quant.kv import QuantizedKV
from .dispatch import ATTENTION


def run(call: AttentionCall, backend: str) -> Result:
    call = call._replace(backend=backend)
    return ATTENTION.plan(call.q, call.k, call.v, call.options)._run(call)


def reference_output(call: AttentionCall) -> Tensor:
    """On the problem's own device, which is quick enough for large caches."""
    return run(call, "reference")[0].float()


def in_fp64_on_cpu(call: AttentionCall) -> AttentionCall:
    """Where no fault of the device can reach it."""

    def widened(x: Any) -> Any:
        if not isinstance(x, (Tensor, QuantizedKV)):
            return x
        x = x.to("cpu")
        return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x

    return AttentionCall._make(map(widened, call))
