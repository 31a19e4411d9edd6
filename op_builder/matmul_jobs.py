"""The variants of the block-scaled kernels that are compiled ahead of use."""

from __future__ import annotations

import itertools
import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from accel._device import Device
from accel._formats import MX_FORMATS
from accel._product import ProductSpec
from accel._tuning.config import Config
from accel._tuning.lookup import find_row
from accel._tuning.table import SHAPES
from accel.op_builder import matmul_routes
from accel.op_builder.builder import Job
from accel.op_builder.matmul_routes import OP, shape_of
from accel.op_builder.splitk_jobs import META

_SIZE = 8192
# Where the matrix units take scales, the stage of the compiler's output and what it must hold.
_NATIVE = {
    "sm120": ("ptx", r"mma\.sync\S*block_scale"),
    "gfx950": ("amdgcn", r"v_mfma_scale_f32"),
}


def usual(rows: int, format: str, is_x_scaled: bool = False) -> ProductSpec:
    x_format, dtype = format if is_x_scaled else None, torch.bfloat16
    return ProductSpec((rows,), _SIZE, _SIZE, format, x_format, dtype, dtype)


def class_specs() -> list[ProductSpec]:
    """One for each row that a table can have."""
    classes = itertools.product((False, True), SHAPES[OP]["rows"], MX_FORMATS)
    return [usual(rows, format, is_x_scaled) for is_x_scaled, rows, format in classes]


def label(spec: ProductSpec) -> str:
    x = spec.x_format or str(spec.dtype).removeprefix("torch.")
    bias = "" if spec.bias_dtype is None else ", with a bias"
    return f"{spec.m} x {spec.k} of {x} by {spec.n} rows of {spec.w_format}{bias}"


def _compile(spec: ProductSpec, config: Config | None, device: Device) -> Any:
    config = config or find_row(device, OP, shape_of(spec)).config
    return matmul_routes.fitted(spec, device, config, META).kernel.binary(device, META)


def _compile_natively(spec: ProductSpec, device: Device) -> Any:
    binary = _compile(spec, None, device)
    if device.arch in _NATIVE:
        stage, instruction = _NATIVE[device.arch]
        if not re.search(instruction, binary.asm[stage]):
            raise AssertionError(f"no block-scaled instruction in the output for {device.arch}")
    return binary


def _compile_decoder(format: str, k: int, dtype: torch.dtype, device: Device) -> Any:
    from accel.kernels.matmul_launch import Dequantize

    return Dequantize(format, k, dtype, device).kernel.binary(device, META)


def product_job(spec: ProductSpec, config: Config | None = None) -> Job:
    """With the device's table row, unless `config` is given."""
    return Job(label(spec), partial(_compile, spec, config))


def _decoder_job(format: str, k: int = _SIZE, dtype: torch.dtype = torch.bfloat16) -> Job:
    return Job(f"{format} to {dtype}, rows of {k}", partial(_compile_decoder, format, k, dtype))


def for_common_use() -> list[Job]:
    plain = [spec for spec in class_specs() if spec.x_format is None and spec.m <= 256]
    return [*map(product_job, plain), *map(_decoder_job, MX_FORMATS)]


def for_coverage() -> list[Job]:
    specs = sorted(class_specs(), key=lambda spec: (spec.m, spec.w_format))
    odd = ProductSpec((5,), 77, 2880, "mxfp4", None, torch.float16, torch.float32, torch.float16)
    branches = odd, replace(odd, w_format="mxfp8", x_format="mxfp4", dtype=torch.bfloat16)
    return [
        *(
            Job(label(spec), partial(_compile_natively, spec))
            if spec.x_format
            else product_job(spec)
            for spec in specs
        ),
        *map(product_job, branches),
        *map(_decoder_job, MX_FORMATS),
        _decoder_job("mxfp4", 2880, torch.float32),
    ]
