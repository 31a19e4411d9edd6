"""Tunes the block-scaled matmul: the settings to try, and how each is checked and timed."""

import functools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from accel._calls.matmul import MatmulCall, MatmulSpec, as_matmul_call
from accel._platform.device import Device, capabilities
from accel._platform.vendor import Options
from accel._samples.timing import copies_for_cold_cache, device_microseconds
from accel._samples.workload import Workload
from accel._tuning.config import Config
from accel._tuning.kernels import TuningKey
from accel._tuning.model import TALL_TILE, estimate, wgmma_settings
from ..common.accuracy import TOLERANCE, relative_error
from ..common.hooks import TuningTask
from ..common.tuning import Tuner, likely_options
from . import plan
from .jobs import class_specs, matmul_job, usual
from .op import ScaledMatmulOp

_TOP_BUCKET, _TOP_BUCKET_ROWS = 512, 2048  # The top bucket covers all larger M: time 2048 too.

# (block_n, block_k, warps, stages), for M <= 32 and for larger M.
_FEW_ROWS = [
    (64, 256, 4, 3), (64, 256, 4, 4), (128, 256, 4, 3), (128, 256, 8, 3), (64, 512, 4, 3),
    (32, 256, 2, 3), (32, 512, 4, 3), (64, 256, 2, 3), (128, 128, 4, 4),
]  # fmt: skip
_MANY_ROWS = [(128, 128, 8, 3), (128, 256, 8, 3), (128, 128, 4, 3), (64, 128, 4, 3), (64, 64, 4, 3)]
_MMA: Options = (("mma", True),)
_MOST_SCALED_ROWS = 128  # Decoding x takes registers too.


def candidates(device: Device, key: TuningKey) -> list[Config]:
    fields, is_async = dict(key), capabilities(device).has_async_copy
    is_scaled, rows = fields["activations"] == "scaled", fields["rows"]
    block_m = min(rows, _MOST_SCALED_ROWS if is_scaled else TALL_TILE)
    own = likely_options(plan.OP, device)[0]
    ways: list[Options] = [(), (("weights_first", True),)]
    ways += [(("dot_scaled", True),)] * is_scaled
    if block_m == TALL_TILE:  # The flag lets small weights, which are not timed, use torch.matmul.
        ways = [(("dequantize", True), *way) for way in ways]
    found = [
        Config(block_m, block_n, warps, stages if is_async else 2, 1, own + way, block_k)
        for way in ways
        for block_n, block_k, warps, stages in (_FEW_ROWS if rows <= 32 else _MANY_ROWS)
    ]
    if not is_scaled and fields["weights"] == "4-bit":
        hopper = (replace(x, options=own + x.options) for x in wgmma_settings(device, rows))
        found += [x for x in hopper if plan.gluon_lowering(usual(rows, "mxfp4"), device, x)]
    # With "dequantize", the tiles serve only calls of mixed dtypes, so any safe tiles will do.
    decoding = Config(64, 64, 4, 2, 1, (*own, ("dequantize", True)), 64)
    return list(dict.fromkeys([*found, decoding]))


def _sample(spec: MatmulSpec, x: torch.Tensor) -> MatmulCall:
    quantize = ScaledMatmulOp().quantize_mx
    w = quantize(x.new_empty(spec.n, spec.k).normal_(), spec.w_format)
    return as_matmul_call(x if spec.x_format is None else quantize(x, spec.x_format), w)


class _TimedCalls:
    """Calls of one spec on enough copies of the weights to keep the cache cold."""

    def __init__(self, spec: MatmulSpec, torch_device: torch.device) -> None:
        x = torch.randn(spec.m, spec.k, dtype=spec.dtype, device=torch_device)
        first = _sample(spec, x)
        others = range(1, copies_for_cold_cache(first.w.nbytes))
        self.spec, self.calls = spec, [first, *(_sample(spec, x) for _ in others)]
        exact = first._replace(out_dtype=torch.float32, backend="reference")
        self.expected = plan.find_plan(exact).forward(exact)


class MatmulTuner(Tuner):
    def __init__(self, spec: MatmulSpec, device: Device, torch_device: torch.device) -> None:
        super().__init__(device, torch_device)
        self._spec, one_row = spec, replace(spec, rows=(1,))
        likely = estimate(device, plan.OP, plan.tuning_key(spec)).config
        self._has_mma = likely.has("mma") and bool(plan.gluon_lowering(one_row, device, likely))
        specs = [spec]
        if self._has_mma:  # The flag changes only calls of up to 8 rows.
            specs.append(one_row)
        if spec.m == _TOP_BUCKET:
            specs.append(replace(spec, rows=(_TOP_BUCKET_ROWS,)))
        self._workloads = [_TimedCalls(x, torch_device) for x in specs]

    def in_use(self, configs: Sequence[Config]) -> Config:
        configs = plan.usable(self._spec, self._device, configs)
        return plan.fitted(self._spec, self._device, configs, self._torch_device).config

    def launches(self, compiled: Config) -> list[Config]:
        is_fixed = self._spec.m > 128 or compiled.has("dequantize") or compiled.has("wgmma")
        counts = (compiled.programs_per_unit,) if is_fixed else (1, 2, 3, 4, 6, 8)
        found = [replace(compiled, programs_per_unit=n) for n in counts]
        return found + [replace(x, options=x.options + _MMA) for x in found if self._has_mma]

    def microseconds(self, config: Config, repeats: int) -> float | None:
        times = []
        for workload in self._workloads:
            if (microseconds := self._time(workload, config, repeats)) is None:
                return None
            times.append(microseconds)
        return statistics.geometric_mean(times)

    def _time(self, workload: _TimedCalls, config: Config, repeats: int) -> float | None:
        spec = workload.spec
        launch = plan.fitted(spec, self._device, [config], self._torch_device)
        spills = launch.kernel.usage(self._device, self._torch_device).loop_spills
        if launch.config != config or spills:
            return None
        run = plan.kernel_plan(spec, self._device, [config], self._torch_device).forward
        if not relative_error(run(workload.calls[0]), workload.expected) <= TOLERANCE[spec.dtype]:
            self.wrong.append(config)
            return None
        calls = [functools.partial(run, call) for call in workload.calls]
        return device_microseconds(calls, self._torch_device, repeats)


def tasks(device: Device, model: Workload | None, lens: tuple[int, ...]) -> Iterator[TuningTask]:
    if model or lens:
        raise ValueError("scaled_matmul: it is tuned on 8,192 x 8,192 weights, and takes no shape")
    for spec in class_specs():
        key = plan.tuning_key(spec)
        jobs = {x: matmul_job(spec, x) for x in candidates(device, key)}
        yield TuningTask(plan.OP, key, jobs, functools.partial(MatmulTuner, spec))
