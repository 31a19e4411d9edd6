"""The variants of the block-scaled kernels that are compiled ahead of use."""

import itertools
import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from accel._calls.matmul import MatmulSpec
from accel._platform.device import Device, capabilities
from accel._quant.formats import MX_FORMATS
from accel._samples.workload import META
from accel._tuning.config import Config
from accel._tuning.kernels import TUNED_KERNELS
from ..common.hooks import Job
from . import plan
from .plan import OP

_SIZE, _BF16 = 8192, torch.bfloat16
# gpt-oss-20b's first product, for one token.
_EXPERTS = MatmulSpec((4,), 5760, 2880, "mxfp4", None, _BF16, _BF16, _BF16, 32, torch.int32)


def usual(rows: int, format: str, is_x_scaled: bool = False) -> MatmulSpec:
    x_format, dtype = format if is_x_scaled else None, torch.bfloat16
    return MatmulSpec((rows,), _SIZE, _SIZE, format, x_format, dtype, dtype)


def class_specs() -> list[MatmulSpec]:
    """One spec for each row that a tuning table can have."""
    classes = itertools.product((False, True), TUNED_KERNELS[OP].fields["rows"], MX_FORMATS)
    return [usual(rows, format, is_x_scaled) for is_x_scaled, rows, format in classes]


def label(spec: MatmulSpec) -> str:
    x = spec.x_format or str(spec.dtype).removeprefix("torch.")
    bias = "" if spec.bias_dtype is None else ", with a bias"
    experts = f"{spec.experts} experts of " * bool(spec.experts)
    return f"{spec.m} x {spec.k} of {x} by {experts}{spec.n} rows of {spec.w_format}{bias}"


def _compile(
    spec: MatmulSpec, config: Config | None, device: Device, is_gradient: bool = False
) -> Any:
    configs = [config] if config else plan.configs_of(spec, device, is_portable=is_gradient)
    return plan.fitted(spec, device, configs, META, is_gradient).kernel.binary(device, META)


def _compile_natively(spec: MatmulSpec, device: Device) -> Any:
    binary = _compile(spec, None, device)
    if native := capabilities(device).scaled_mma:
        stage, instruction = native
        if not re.search(instruction, binary.asm[stage]):
            raise AssertionError(f"no block-scaled instruction in the output for {device.arch}")
    return binary


def _compile_decoder(format: str, k: int, dtype: torch.dtype, device: Device) -> Any:
    from accel.kernels.matmul.launch import Dequantize

    return Dequantize(format, k, dtype, device).kernel.binary(device, META)


def matmul_job(spec: MatmulSpec, config: Config | None = None) -> Job:
    """A job that compiles `spec` with `config`, or by default with the device's table row."""
    return Job(label(spec), partial(_compile, spec, config))


def _decoder_job(format: str, k: int = _SIZE, dtype: torch.dtype = torch.bfloat16) -> Job:
    return Job(f"{format} to {dtype}, rows of {k}", partial(_compile_decoder, format, k, dtype))


def _grouped_jobs() -> list[Job]:
    """Experts at a decode step and in training, and the remaining branches."""
    batch, fp32 = replace(_EXPERTS, rows=(16384,)), torch.float32
    odd = MatmulSpec((5,), 77, 96, "mxfp8", None, fp32, fp32, None, 3, torch.int64)
    gradients = [
        Job(f"the gradient of {label(spec)}", partial(_compile, spec, None, is_gradient=True))
        for spec in (batch, odd)
    ]
    return [*map(matmul_job, (_EXPERTS, replace(_EXPERTS, rows=(256,)), batch, odd)), *gradients]


def _gluon_specs() -> list[MatmulSpec]:
    """The Gluon kernels have variants for the fewest rows, and for weights that fill a card."""
    return [usual(1, "mxfp4"), *(replace(usual(m, "mxfp4"), n=4 * _SIZE) for m in (16, 32, 64))]


def for_models(models: object) -> list[Job]:
    """The jobs to compile ahead, which are the same for every model."""
    plain = [spec for spec in class_specs() if spec.x_format is None and spec.m <= 256]
    return [*map(matmul_job, plain + _gluon_specs()), *map(_decoder_job, MX_FORMATS)]


def for_coverage() -> list[Job]:
    specs = sorted(class_specs(), key=lambda spec: (spec.m, spec.w_format))
    odd = MatmulSpec((5,), 77, 2880, "mxfp4", None, torch.float16, torch.float32, torch.float16)
    mixed = replace(odd, w_format="mxfp8", x_format="mxfp4", dtype=_BF16)
    branches = odd, mixed, replace(odd, rows=(256,), dtype=_BF16)
    jobs = [
        Job(label(spec), partial(_compile_natively, spec)) if spec.x_format else matmul_job(spec)
        for spec in specs
    ]
    decoders = *map(_decoder_job, MX_FORMATS), _decoder_job("mxfp4", 2880, torch.float32)
    return [*jobs, *map(matmul_job, [*branches, *_gluon_specs()]), *decoders, *_grouped_jobs()]
