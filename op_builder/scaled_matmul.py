"""The op that quantises to MXFP and multiplies by it, and its builder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from accel import _mx, _quantized
from accel._append import Append
from accel._checks import FLOATS, check_tensor
from accel._context import autocast, is_any_autocast_enabled
from accel._formats import FORMATS, MX_BLOCK, MX_FORMATS
from accel._mx import QuantizedMX
from accel._product import as_product
from accel.op_builder import appending, matmul_checks, matmul_jobs, multiplying
from accel.op_builder.builder import Check, Job, OpBuilder, kernel_files


class ScaledMatmulOp:
    """Each call runs on its tensors' device. `accel`'s functions of these names document them."""

    def quantize_mx(self, w: Tensor, format: str, *, backend: str | None = None) -> QuantizedMX:
        check_tensor("w", w, FLOATS, w)
        size, count = _mx.block_bytes(format), _mx.count_blocks("w", w.shape[-1] if w.dim() else 0)
        codes, outer, rows = FORMATS[MX_FORMATS[format]], w.shape[:-1], w.shape[:-1].numel()
        # To the KV cache's quantiser, each block is a head with one scale.
        data = w.new_empty((1, rows, count, size), dtype=codes.dtype)
        scales = w.new_empty((1, rows, count, 1), dtype=torch.uint8)
        cache = _quantized.assemble(data, scales, codes.name)
        appending.append(Append(cache, None, w.reshape(1, rows, count, MX_BLOCK), None), backend)
        data = data.view(torch.uint8).view(*outer, count * size)
        return _mx.assemble(data, scales.view(*outer, count), format)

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
        return multiplying.multiply(as_product(x, w, bias, out_dtype, backend))


class ScaledMatmulBuilder(OpBuilder):
    NAME = "scaled_matmul"
    BUILD_VAR = "ACCEL_BUILD_SCALED_MATMUL"

    def sources(self) -> list[str]:
        return kernel_files(
            "matmul.py", "mx_tiles.py", "codes.py", "scales.py", "append.py", "encode.py"
        )

    def create(self) -> ScaledMatmulOp:
        return ScaledMatmulOp()

    def backends(self) -> Mapping[str, Sequence[str]]:
        return {"triton": self.why_no_triton(), "reference": []}

    def jobs(self) -> list[Job]:
        return matmul_jobs.for_common_use()

    def _coverage_jobs(self) -> list[Job]:
        return matmul_jobs.for_coverage()

    def checks(self) -> list[Check]:
        return matmul_checks.checks(self.create().quantize_mx)
