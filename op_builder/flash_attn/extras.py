"""The tensors that a sample call's passes take, for compiling and tuning."""

from typing import Any

import torch

from accel._calls.attention import AttentionCall
from accel.kernels.attention.arguments import Extras
from ..attention.backends import flash_run
from ..attention.backends.flash_run import BACKWARD_KV, BACKWARD_Q, FORWARD, JVP


def sample_extras(name: str, call: AttentionCall) -> Extras:
    """The outputs and derivatives that kernel `name` takes: contiguous, with arbitrary values."""
    (out, lse), (d_out, d_lse) = (flash_run.new_results(call) for _ in range(2))
    d_q, d_k, d_v = (None,) * 3 if name == FORWARD else flash_run.new_gradients(call)
    results, rest = {"out": out, "lse": lse}, flash_run.new_lse_rest(call, lse)
    terms = {"d_out": d_out, "row_terms": lse.repeat(2, 1, 1), "lse_rest": rest}
    extras: dict[str, Any] = {
        FORWARD: results,
        BACKWARD_Q: results | terms | {"d_q": d_q},
        BACKWARD_KV: terms | {"d_k": d_k, "d_v": d_v},
        JVP: results | {"d_out": d_out, "d_lse": d_lse, "d_q": d_q, "d_k": d_k, "d_v": d_v},
    }
    seed = out.new_zeros((), dtype=torch.int64) if call.dropout_p else None
    return {**extras[name], "seed": seed}
