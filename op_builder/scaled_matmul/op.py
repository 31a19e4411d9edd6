"""The op that quantises to MXFP and multiplies by it."""

import torch
from torch import Tensor

from accel._calls.append import AppendCall
from accel._calls.matmul import as_matmul_call
from accel._common.checks import FLOATS, check_tensor
from accel._common.torch_state import autocast, is_any_autocast_enabled
from accel._quant import kv, mx
from accel._quant.formats import FORMATS, MX_BLOCK, MX_FORMATS
from accel._quant.mx import QuantizedMX
from ..kv_cache import plan as append_plan
from . import autograd


class ScaledMatmulOp:
    """Each call runs on its tensors' device. See the functions of the same names in `accel`."""

    def quantize_mx(self, w: Tensor, format: str, *, backend: str | None = None) -> QuantizedMX:
        check_tensor("w", w, FLOATS, w)
        size, count = mx.block_bytes(format), mx.count_blocks("w", w.shape[-1] if w.dim() else 0)
        codes, outer, rows = FORMATS[MX_FORMATS[format]], w.shape[:-1], w.shape[:-1].numel()
        # Reuse the KV cache's quantiser, treating each block as a head with one scale.
        data = w.new_empty((1, rows, count, size), dtype=codes.dtype)
        scales = w.new_empty((1, rows, count, 1), dtype=torch.uint8)
        cache = kv.assemble(data, scales, codes.name)
        blocks = w.reshape(1, rows, count, MX_BLOCK)
        append_plan.append(AppendCall(cache, None, blocks, None), backend)
        data = data.view(torch.uint8).view(*outer, count * size)
        return mx.assemble(data, scales.view(*outer, count), format)

    def scaled_matmul(
        self,
        x: Tensor | QuantizedMX,
        w: QuantizedMX,
        bias: Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
        backend: str | None = None,
    ) -> Tensor:
        if is_any_autocast_enabled():
            x, bias, _ = autocast(x, bias, None)
        return autograd.multiply(as_matmul_call(x, w, bias, out_dtype, backend))

    def grouped_matmul(
        self,
        x: Tensor,
        w: QuantizedMX,
        offsets: Tensor,
        bias: Tensor | None = None,
        *,
        backend: str | None = None,
    ) -> Tensor:
        if offsets is None:  # The call would otherwise pass for a dense one.
            raise TypeError("offsets: expected a tensor, got None")
        if is_any_autocast_enabled():
            x, bias, _ = autocast(x, bias, None)
        return autograd.multiply(as_matmul_call(x, w, bias, None, backend, offsets))
