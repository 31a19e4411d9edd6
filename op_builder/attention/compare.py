"""Runs a call on a named backend or on the reference, for checking and tuning."""

from typing import Any

from torch import Tensor

from accel._calls.attention import AttentionCall, Result
from accel._quant.kv import QuantizedKV
from .dispatch import ATTENTION


def run(call: AttentionCall, backend: str) -> Result:
    call = call._replace(backend=backend)
    return ATTENTION.plan(call.q, call.k, call.v, call.options)._run(call)


def reference_output(call: AttentionCall) -> Tensor:
    """The reference's output, computed on the call's own device to be quick for large caches."""
    return run(call, "reference")[0].float()


def in_fp64_on_cpu(call: AttentionCall) -> AttentionCall:
    """An fp64 copy of the call on the CPU, where a fault of the GPU cannot affect the result."""

    def widened(x: Any) -> Any:
        if not isinstance(x, (Tensor, QuantizedKV)):
            return x
        x = x.to("cpu")
        return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x

    return AttentionCall._make(map(widened, call))
