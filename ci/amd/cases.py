"""The calls that are executed: those of `accel selftest`, and more for the paths that it misses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import accel
from accel._calls.attention import AttentionCall
from accel._platform.device import Device
from accel._quant.formats import FORMATS, FP8_FORMATS
from accel._samples import workload as samples
from accel._samples.workload import Variation, Workload, as_given, variation_name
from accel.op_builder.attention.compare import in_fp64_on_cpu
from accel.op_builder.common.accuracy import TOLERANCE, relative_error, worst_error
from accel.op_builder.registry import OP_BUILDERS

ATOMIC = "atomic"
"""Listed after a launch that executed an atomic, as a merge within the launch does."""

_CPU = torch.device("cpu")
_SPLIT_K, _FORWARD, _APPEND = "splitk_attention", "flash_forward", "append_tokens"


class Case(NamedTuple):
    label: str
    tolerance: float
    error: Callable[[], float]
    must_run: tuple[str, ...] = ()
    """What the call has to launch, in order, to be a test of the path that it is here for."""


def _attend(call: AttentionCall, backend: str) -> tuple[Tensor, Tensor]:
    options: dict[str, Any] = call.options | {"backend": backend}
    return accel.attention(call.q, call.k, call.v, return_lse=True, **options)


def _attention_error(workload: Workload, variation: Variation) -> float:
    call = variation(workload.call(_CPU))
    return worst_error(_attend(call, "triton"), _attend(in_fp64_on_cpu(call), "reference"))


def _attention(workload: Workload, variation: Variation, *must_run: str) -> Case:
    label = str(workload) + ("" if variation is as_given else f", {variation_name(variation)}")
    error = partial(_attention_error, workload, variation)
    return Case(label, TOLERANCE[workload.dtype], error, must_run)


def _in_fifty_splits(call: AttentionCall) -> AttentionCall:
    """More than one level of the merge tree can take."""
    return call._replace(num_splits=50)


def _difference_between_orders() -> float:
    call = Workload((900,), 4, 1).call(_CPU)._replace(out_dtype=torch.float32)
    return worst_error(_attend(call, "triton"), _attend(call, "triton"))


def _code_error(dtype: torch.dtype) -> float:
    """Where all keys have the same values, the output must be exactly those."""
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes.where(codes.view(dtype).float().isfinite(), 0)
    v = codes.view(2, 1, 1, 128).repeat(1, 16, 1, 1).view(dtype)
    out = accel.attention(torch.zeros(2, 1, 4, 128, dtype=torch.bfloat16), v, v, backend="triton")
    return float((out.double() - v[:, :1].double()).abs().max())


def _every_code(dtype: torch.dtype, device: Device) -> Case:
    # e5m2's subnormals are also fp16's, which gfx90a's matrix units flush to zero.
    is_flushed = dtype == torch.float8_e5m2 and device.arch == "gfx90a"
    tolerance = 0.75 * torch.finfo(dtype).tiny if is_flushed else 0  # The largest subnormal.
    return Case(f"every code of {dtype}", tolerance, partial(_code_error, dtype), (_SPLIT_K,))


def _merge_gradient_error() -> float:
    parts = torch.randn(3, 2, 5, 4, 64), torch.randn(3, 2, 4, 5)
    weights = [torch.randn_like(x[0]) for x in parts]

    def gradients(dtype: torch.dtype, backend: str) -> tuple[Tensor, ...]:
        outs, lses = (x.to(dtype, copy=True).requires_grad_() for x in parts)
        merged = accel.merge(outs, lses, backend=backend)
        return torch.autograd.grad(merged, (outs, lses), [x.to(dtype) for x in weights])

    return worst_error(gradients(torch.float32, "triton"), gradients(torch.float64, "reference"))


def _of_many_sizes(*shape: int) -> Tensor:
    return torch.randn(shape) * 2.0 ** torch.randint(-6, 3, shape)


def _bytes_that_differ(format: str) -> float:
    x = _of_many_sizes(1, 9, 2, 128).bfloat16()

    def encoded(backend: str) -> Tensor:
        cache = accel.quantize_kv(x, format, backend=backend)
        parts = [part for part in (cache.data, cache.scales) if part is not None]
        return torch.cat([part.flatten().view(torch.uint8) for part in parts])

    return float((encoded("triton") != encoded("reference")).sum())


def _matmul_error(rows: int, k: int, x_format: str | None, w_format: str) -> float:
    x, w = _of_many_sizes(rows, k).bfloat16(), _of_many_sizes(80, k)
    weights = accel.quantize_mx(w, w_format, backend="reference")
    factor = x if x_format is None else accel.quantize_mx(x, x_format, backend="reference")
    exact = factor.double() if isinstance(factor, Tensor) else factor.dequantize(torch.float64)
    expected = exact @ weights.dequantize(torch.float64).T
    return relative_error(accel.scaled_matmul(factor, weights, backend="triton"), expected)


def _matmul(rows: int, k: int, x_format: str | None, w_format: str, *must_run: str) -> Case:
    label = f"{rows} x {k} of {x_format or 'bfloat16'} by 80 rows of {w_format}"
    error = partial(_matmul_error, rows, k, x_format, w_format)
    return Case(label, TOLERANCE[torch.bfloat16], error, ("scaled_matmul", *must_run))


SHORT = _attention(Workload((300, 37), 4, 1, page_size=16), as_given, _SPLIT_K, ATOMIC)
"""A paged decode that splits and merges."""


def every_case(device: Device) -> list[Case]:
    merging, prompts = (_SPLIT_K, ATOMIC), Workload((150, 210), 2, 1, queries=150)
    own = [
        SHORT,
        _attention(Workload((50 * 256,), 4, 1, 64), _in_fifty_splits, *merging),
        Case("the same bits in two orders of waves", 0, _difference_between_orders, merging * 2),
        *(
            _attention(Workload((600,), 4, 1, cache=cache), as_given, *merging)
            for cache in ("fp8", "int8", "int4_g4", "mxfp4")
        ),
        *(  # Each plane of K is then only 16 wide.
            _attention(Workload((99,), 4, 1, dim, queries=queries, cache=cache), as_given)
            for dim, cache in ((64, "int4"), (32, "int8"))
            for queries in (1, 99)
        ),
        *(_every_code(x, device) for x in FP8_FORMATS),
        _attention(prompts, as_given, _FORWARD),
        _attention(replace(prompts, page_size=16), as_given, _FORWARD),
        _attention(replace(prompts, page_size=16, cache="fp8"), as_given, _FORWARD),
        _attention(
            Workload((300, 200), 4, 1, queries=40, page_size=16),
            samples.as_mixed_step, _FORWARD, _SPLIT_K,
        ),
        _attention(
            Workload((99, 70, 181), 4, 1, page_size=16),
            samples.with_shared_prefix, _SPLIT_K, _SPLIT_K,
        ),
        Case("gradients of merge", TOLERANCE[torch.float32], _merge_gradient_error),
        *(
            Case(f"{x} quantised to torch's bytes", 0, partial(_bytes_that_differ, x), (_APPEND,))
            for x in FORMATS
        ),
        _matmul(4, 4096, None, "mxfp4", ATOMIC),
        _matmul(4, 4096, None, "mxfp8", ATOMIC),
        _matmul(40, 512, "mxfp4", "mxfp4"),
    ]  # fmt: skip
    checks = [check for plugin in OP_BUILDERS.built_in for check in plugin.load()(device).checks()]
    return own + [Case(x.label, x.tolerance, partial(x.error, "triton", _CPU)) for x in checks]
