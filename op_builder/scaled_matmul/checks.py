"""The block-scaled matmul's self-test."""

from functools import partial

import torch

from accel._calls.matmul import MatmulSpec, as_matmul_call
from ..common.accuracy import TOLERANCE, relative_error, worst_error
from ..common.hooks import Check
from . import autograd, jobs
from .op import ScaledMatmulOp


def _error(spec: MatmulSpec, backend: str, device: torch.device) -> float:
    """The error against plain torch on the CPU, which a fault of the GPU cannot affect."""
    quantize = ScaledMatmulOp().quantize_mx
    x, w, bias = torch.randn(spec.m, spec.k), torch.randn(spec.n, spec.k), torch.randn(spec.n)
    x, bias = x if spec.x_format else x.to(spec.dtype), bias.to(spec.out_dtype)

    def exact(factor: torch.Tensor, format: str | None) -> torch.Tensor:
        if format is None:
            return factor.double()
        return quantize(factor, format, backend="reference").dequantize(torch.float64)

    expected = exact(x, spec.x_format) @ exact(w, spec.w_format).T + bias
    x, w = x.to(device), w.to(device)
    factor = x if spec.x_format is None else quantize(x, spec.x_format, backend=backend)
    weights = quantize(w, spec.w_format, backend=backend)
    call = as_matmul_call(factor, weights, bias.to(device), spec.out_dtype, backend)
    return relative_error(autograd.multiply(call), expected)


def _grouped_error(spec: MatmulSpec, backend: str, device: torch.device) -> float:
    """The error of the product and x's gradient, with an idle expert and a row that has none."""
    op, offsets = ScaledMatmulOp(), torch.tensor([2, 2, spec.m - 1], dtype=spec.offsets_dtype)
    values = torch.randn(spec.experts, spec.n, spec.k)
    w = op.quantize_mx(values, spec.w_format, backend="reference")
    shapes = (spec.m, spec.k), (spec.experts, spec.n), (spec.m, spec.n)
    inputs = [torch.randn(shape).to(spec.dtype) for shape in shapes]

    @torch.enable_grad()
    def results(backend: str, device: torch.device, dtype: torch.dtype) -> list[torch.Tensor]:
        x, bias, d_out = (tensor.to(device, dtype) for tensor in inputs)
        x = x.detach().requires_grad_()
        out = op.grouped_matmul(x, w.to(device), offsets.to(device), bias, backend=backend)
        return [out.detach(), *torch.autograd.grad(out, x, d_out)]

    expected = results("reference", torch.device("cpu"), torch.float64)
    return worst_error(results(backend, device, spec.dtype), expected)


def checks() -> list[Check]:
    half, bf16 = torch.float16, torch.bfloat16
    specs = [
        MatmulSpec((3,), 40, 2048, "mxfp4", None, bf16, bf16, bf16),
        MatmulSpec((20,), 40, 288, "mxfp4", None, bf16, bf16, bf16),
        MatmulSpec((40,), 77, 96, "mxfp8", None, half, half, half),
        MatmulSpec((300,), 16, 64, "mxfp4", None, half, half, half),
        MatmulSpec((5,), 24, 512, "mxfp4", "mxfp8", bf16, half, half),
        MatmulSpec((21,), 40, 160, "mxfp4", None, half, half, half, 3, torch.int32),
    ]
    return [
        Check(
            jobs.label(spec),
            TOLERANCE[spec.out_dtype],
            partial(_grouped_error if spec.experts else _error, spec),
        )
        for spec in specs
    ]
