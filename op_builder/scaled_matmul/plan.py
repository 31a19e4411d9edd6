"""Plans a block-scaled matmul: one fused kernel, or dequantising and then `torch.matmul`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from accel._calls.matmul import MatmulCall, MatmulSpec, matmul_tensors, validate_matmul
from accel._common.torch_state import GRADIENTS, context_needs, transforms_active
from accel._platform import env
from accel._platform.device import Device, describe
from accel._quant.formats import FORMATS, MX_FORMATS
from accel._tuning import model
from accel._tuning.config import Config
from accel._tuning.kernels import TuningKey, bucket
from accel._tuning.lookup import find_row
from accel.kernels.fallback import grouped
from accel.kernels.fallback import matmul as torch_matmul
from accel.kernels.fallback.matmul import IN_TORCH, Dequantizer
from accel.kernels.native import library
from accel.kernels.native import matmul as native_matmul
from accel.kernels.runtime.sizes import MAX_LENGTH, cdiv
from ..common import fitting, triton_support
from ..common.choice import KernelOption, bind_kernel, unsupported
from ..common.plan_cache import PlanCache

if TYPE_CHECKING:
    from accel.kernels.matmul.launch import Matmul

OP = "scaled_matmul"
_DECODED_ELEMENTS = 1 << 26  # The most weights that one launch dequantises.
_NATIVE_ROWS = 128
# The two costs are from an H200, in units of cuBLAS's time for one row of x.
_FUSED_ROW_COST = 1.05  # One row of x in the Hopper kernel.
_DEQUANTIZING_COST = 230  # Dequantising all the weights once.
_LARGE_WEIGHTS = 1 << 25  # With fewer weights, dequantising beats the portable kernel's tall tile.
_GROUPED_ROWS = 128  # A row for more than this may leave the product to `torch.matmul`.


class MatmulPlan(NamedTuple):
    forward: Callable[[MatmulCall], Tensor]
    gradient_of_x: Callable[[Tensor, MatmulCall], Tensor]
    needs: tuple[str, ...] = ()
    """The call's `context_needs`, such as GRADIENTS."""


PLANS: PlanCache[MatmulPlan] = PlanCache()


def find_plan(call: MatmulCall) -> MatmulPlan:
    if transforms_active():  # The cache's key cannot tell one transform from another.
        return _plan(call)
    tensors = [t for t in matmul_tensors(call) if t is not None]
    options = call.x_format, call.w_format, call.out_dtype, call.backend
    absent = call.bias is None, call.offsets is None
    kind = options, absent, env.dispatch_settings(), torch.is_grad_enabled()
    try:
        plan = PLANS.find(kind, tensors)
    except (AttributeError, TypeError, RuntimeError):  # Bad input, which planning reports.
        return _plan(call)
    if plan is None:
        plan = _plan(call)
        PLANS.keep(kind, tensors, plan)
    return plan


def tuning_key(spec: MatmulSpec) -> TuningKey:
    rows = min(spec.busy_rows, _GROUPED_ROWS) if spec.experts else spec.m
    return (
        ("weights", f"{FORMATS[MX_FORMATS[spec.w_format]].bits}-bit"),
        ("activations", "16-bit" if spec.x_format is None else "scaled"),
        bucket(OP, "rows", rows),
    )


def gluon_lowering(spec: MatmulSpec, device: Device, config: Config) -> type[Matmul] | None:
    """The class of the Gluon kernel that `config` asks for, if that kernel can serve the call."""
    has_gluon = triton_support.version() >= triton_support.OLDEST_FOR_GLUON
    codes = FORMATS[MX_FORMATS[spec.w_format]].float_name
    has_operands = (codes, spec.x_format, spec.dtype) == ("e2m1", None, torch.bfloat16)
    if not (has_gluon and has_operands) or env.interpreting() or 0 in (spec.m, spec.n, spec.k):
        return None
    if config.has("mma"):
        from accel.kernels.matmul.mma.launch import MmaMatmul

        if MmaMatmul.can_serve(spec, device):
            return MmaMatmul
    if config.has("wgmma"):
        from accel.kernels.hopper.matmul.launch import HopperMatmul

        if HopperMatmul.can_serve(device, config):
            return HopperMatmul
    return None


def configs_of(spec: MatmulSpec, device: Device, is_portable: bool = False) -> Sequence[Config]:
    return usable(spec, device, find_row(device, OP, tuning_key(spec)).configs, is_portable)


def usable(
    spec: MatmulSpec, device: Device, configs: Sequence[Config], is_portable: bool = False
) -> Sequence[Config]:
    """The settings that a call gets from a row's `configs`.

    The tiles of a row with `wgmma` do not suit the portable kernel, which then takes an estimate.
    """
    if not is_portable and gluon_lowering(spec, device, configs[0]):
        return configs[:1]
    portable = [x.without("mma") if is_portable else x for x in configs if not x.has("wgmma")]
    if portable:
        return portable
    return usable(spec, device, model.estimate(device, OP, tuning_key(spec)).configs, is_portable)


def fitted(
    spec: MatmulSpec,
    device: Device,
    configs: Sequence[Config],
    torch_device: torch.device,
    is_gradient: bool = False,
) -> Matmul:
    from accel.kernels.matmul.launch import Matmul

    if spec.dtype == torch.float32:  # Exact fp32 has no matrix units, and needs small tiles.
        configs = [replace(configs[0], block_m=16, block_n=32, block_k=32, num_warps=4)]
    elif is_gradient:  # The gradient sums over N, and its result is `block_k` wide.
        configs = [
            replace(x, block_n=min(x.block_n, 64), block_k=min(x.block_k, 128)) for x in configs
        ]
    if is_gradient:
        spec = replace(spec, bias_dtype=None)

    def lower(config: Config) -> Matmul:
        gluon = None if is_gradient else gluon_lowering(spec, device, config)
        return gluon(spec, device, config) if gluon else Matmul(spec, device, config, is_gradient)

    return fitting.fitted(lower, configs, device, torch_device)


def _plan(call: MatmulCall) -> MatmulPlan:
    spec, torch_device = validate_matmul(call), call.w.device
    device, needs = describe(torch_device), context_needs(matmul_tensors(call))

    dtypes = [x for x in (not spec.x_format and spec.dtype, spec.bias_dtype, spec.out_dtype) if x]
    beyond_gradients = [n for n in needs if n != GRADIENTS]
    in_torch = torch_plan(spec, IN_TORCH, on_host=call.w.is_cpu and not beyond_gradients)

    def triton_limits() -> list[str]:
        is_long = max(spec.m, spec.n * max(spec.experts, 1), spec.k) >= MAX_LENGTH
        too_long = [f"does not support sizes of {MAX_LENGTH} or more"] * is_long
        return unsupported(beyond_gradients, dtypes) + too_long

    def plan_with(against_gluon: list[str]) -> MatmulPlan:
        scheduled = triton_support.scheduled_as(device)
        with triton_support.building():
            configs = configs_of(spec, scheduled, is_portable=bool(against_gluon))
            if spec.experts:
                return _grouped_plan(spec, scheduled, configs, torch_device, GRADIENTS in needs)
            return kernel_plan(spec, scheduled, configs, torch_device)

    def bind_triton() -> MatmulPlan:
        config = find_row(triton_support.scheduled_as(device), OP, tuning_key(spec)).config
        reasons = [] if config.has("mma") or config.has("wgmma") else ["the row is portable"]
        return triton_support.hopper_first(reasons, plan_with, "the Gluon one")

    has_many_rows = spec.rows_per_expert > _NATIVE_ROWS
    native = KernelOption(
        lambda: unsupported(beyond_gradients, dtypes, "native"),
        lambda: in_torch._replace(forward=native_matmul.bind(spec)),
        [f"torch's matmul is quicker for more than {_NATIVE_ROWS} rows"] * has_many_rows,
        library.MATMUL,
    )
    triton = KernelOption(triton_limits, bind_triton)
    plan: MatmulPlan = bind_kernel(call.backend, device, triton=triton, native=native) or in_torch
    return plan._replace(needs=needs)


def _fusing_pays(spec: MatmulSpec, device: Device, config: Config) -> bool:
    """Whether the fused kernel is quicker than dequantising and then calling `torch.matmul`."""
    if not gluon_lowering(spec, device, config):
        return config.block_m >= model.TALL_TILE and spec.n * spec.k >= _LARGE_WEIGHTS
    # The kernel runs whole waves of whole tiles, so padding and idle SMs cost as much as rows.
    columns, units = cdiv(spec.n, config.block_n), device.compute_units
    tiles = cdiv(spec.m, config.block_m) * columns
    waves = cdiv(tiles, units) / max(1, units // tiles)  # With SMs to spare, K is split.
    padded_rows = waves * units * config.block_m / columns
    return _FUSED_ROW_COST * padded_rows <= spec.m + _DEQUANTIZING_COST


def decodes_first(spec: MatmulSpec, device: Device, config: Config) -> bool:
    """Whether the product is `torch.matmul`'s, on decoded weights."""
    is_allowed = config.has("dequantize") and torch_matmul.has_one_dtype(spec)
    return (is_allowed and not _fusing_pays(spec, device, config)) or spec.dtype == torch.float32


def kernel_plan(
    spec: MatmulSpec, device: Device, configs: Sequence[Config], torch_device: torch.device
) -> MatmulPlan:
    from accel.kernels.matmul.launch import Dequantize

    @functools.cache
    def decoder(format: str) -> Callable[[Tensor, Tensor], Tensor]:
        return Dequantize(format, spec.k, spec.dtype, device).bind(torch_device)

    def decode(data: Tensor, scales: Tensor, format: str, dtype: torch.dtype) -> Tensor:
        return decoder(format)(data, scales)

    plan = torch_plan(spec, Dequantizer(decode, _DECODED_ELEMENTS))
    if decodes_first(spec, device, configs[0]):
        for format in (spec.w_format, spec.x_format or spec.w_format):
            decoder(format)  # Compile now, while a build failure can still fall back.
        return plan
    return plan._replace(forward=fitted(spec, device, configs, torch_device).bind(torch_device))


def _grouped_plan(
    spec: MatmulSpec,
    device: Device,
    configs: Sequence[Config],
    torch_device: torch.device,
    is_training: bool,
) -> MatmulPlan:
    @functools.cache
    def gradient() -> Callable[[MatmulCall], Tensor]:
        with triton_support.building():
            portable = configs_of(spec, device, is_portable=True)
            return fitted(spec, device, portable, torch_device, is_gradient=True).bind(torch_device)

    if is_training:
        gradient()  # Compile now, while a build failure can still fall back.
    forward = fitted(spec, device, configs, torch_device).bind(torch_device)
    return MatmulPlan(forward, lambda d_out, call: gradient()(call._replace(x=d_out, bias=None)))


def torch_plan(spec: MatmulSpec, dequantizer: Dequantizer, on_host: bool = False) -> MatmulPlan:
    """With `on_host`, a grouped matmul may read its offsets in Python."""
    if spec.experts:
        return MatmulPlan(
            lambda call: grouped.multiply(call, spec, dequantizer, on_host),
            lambda d_out, call: grouped.gradient_of_x(d_out, call, spec, dequantizer, on_host),
        )
    return MatmulPlan(
        lambda call: torch_matmul.multiply(call, spec, dequantizer),
        lambda d_out, call: torch_matmul.gradient_of_x(d_out, call, spec, dequantizer),
    )
