"""Tunes the split-K kernel: the settings to try, and how each is checked and timed."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from accel._calls.attention import AttentionCall, Result
from accel._calls.validate import validate
from accel._platform.device import Device, capabilities
from accel._platform.vendor import Options
from accel._samples.timing import device_microseconds, distinct_calls
from accel._samples.workload import LONG_KEYS, Workload
from accel._tuning.config import MIN_TILE, Config
from accel._tuning.kernels import TuningKey
from accel._tuning.lookup import find_row
from accel._tuning.model import cache_bits, key_bytes, splitk_stages
from ..attention.backends.splitk import OP, fitted, tuning_key
from ..attention.compare import reference_output
from ..attention.dispatch import TRITON
from ..common.accuracy import TOLERANCE, relative_error
from ..common.hooks import TuningTask
from ..common.tuning import Tuner, likely_options
from .jobs import attention_job

# Equal lengths, one sequence, many short, and skewed. One row serves all, to avoid recompiles.
_BATCHES = ((4096,) * 16, (8192,), (512,) * 128, (16384, *range(100, 3100, 100)))
# (head size, queries), commonest first, since the time budget may run out.
_STANDARD = ((128, 1), (64, 1), (256, 1), (128, 8), (128, 16), (64, 8), (64, 16), (256, 8))
_STANDARD_QUANTISED = ((128, 1), (64, 1), (256, 1), (128, 8))

# (KiB of K and V in a tile, warps, tiles loaded ahead), with and without asynchronous copies.
_ASYNC = [
    (32, 4, 2), (16, 4, 2), (32, 8, 2), (16, 2, 2), (16, 4, 3), (32, 4, 1), (64, 8, 2), (32, 4, 3),
]  # fmt: skip
# Dequantising is instruction-bound, so barriers between warps are costly: try single warps first.
_ASYNC_QUANTISED = [
    (4, 1, 2), (8, 1, 2), (32, 4, 2), (16, 2, 2), (16, 4, 2), (8, 2, 2), (4, 1, 3), (8, 4, 2),
]  # fmt: skip
_SYNC = [
    (32, 4, 0), (16, 4, 0), (32, 2, 0), (16, 2, 0), (16, 4, 1), (32, 4, 1), (32, 8, 0), (16, 8, 0),
]  # fmt: skip


def programs_per_unit(config: Config) -> tuple[int, ...]:
    """The counts to try. One-warp programs come in fours, to load a unit's schedulers evenly."""
    return (4, 8, 12) if config.num_warps == 1 else (1, 2, 3, 4)


def make_config(
    device: Device, key: TuningKey, tile_kib: int, warps: int, ahead: int, options: Options
) -> Config:
    block_m = MIN_TILE if cache_bits(key) == 32 else dict(key)["rows"]
    block_n = min(max(MIN_TILE, (tile_kib << 10) // key_bytes(key)), 256)
    return Config(block_m, block_n, warps, splitk_stages(device, key, ahead), 2, options)


def candidates(device: Device, key: TuningKey) -> list[Config]:
    """The settings to compile. `programs_per_unit` needs no compile, so the tuner varies it."""
    is_async = capabilities(device).has_async_copy
    settings = _ASYNC if is_async else _SYNC
    if cache_bits(key) < 16:
        halved = [(kib // 2, warps, ahead) for kib, warps, ahead in settings]
        settings = _ASYNC_QUANTISED if is_async else halved
    found = (make_config(device, key, *s, o) for o in likely_options(OP, device) for s in settings)
    return list(dict.fromkeys(found))


class SplitKTuner(Tuner):
    def __init__(
        self, workloads: Sequence[Workload], device: Device, torch_device: torch.device
    ) -> None:
        super().__init__(device, torch_device)
        self._calls = [distinct_calls(workload, torch_device) for workload in workloads]
        self._expected = [reference_output(copies[0]) for copies in self._calls]
        self._tolerance = TOLERANCE[workloads[0].dtype]
        self._long = replace(workloads[0], lens=(LONG_KEYS,)).call(torch_device)
        self._long_expected = reference_output(self._long)

    def in_use(self, configs: Sequence[Config]) -> Config:
        call = self._calls[0][0]
        return fitted(call, validate(call), self._device, configs).config

    def launches(self, compiled: Config) -> list[Config]:
        return [replace(compiled, programs_per_unit=n) for n in programs_per_unit(compiled)]

    def _bind(
        self, call: AttentionCall, config: Config, device: Device
    ) -> Callable[[AttentionCall], Result] | None:
        from accel.kernels.splitk.launch import SplitK

        launch = SplitK(call, validate(call), device, config)
        kernel, where = launch.kernel, (device, self._torch_device)
        is_usable = kernel.fits(*where) and not kernel.usage(*where).loop_spills
        return launch.bind() if is_usable else None

    def _checked(
        self, call: AttentionCall, expected: Tensor, config: Config, device: Device
    ) -> Callable[[AttentionCall], Result] | None:
        run = self._bind(call, config, device)
        if run is not None and not relative_error(run(call)[0], expected) <= self._tolerance:
            self.wrong.append(config)
            return None
        return run

    def microseconds(self, config: Config, repeats: int) -> float | None:
        # On a card of one compute unit, the same binary sums as many keys as on a huge cache.
        narrow = replace(self._device, compute_units=1)
        if self._checked(self._long, self._long_expected, config, narrow) is None:
            return None
        times = []
        for copies, expected in zip(self._calls, self._expected, strict=True):
            if (run := self._checked(copies[0], expected, config, self._device)) is None:
                return None
            thunks = [functools.partial(run, call) for call in copies]
            times.append(device_microseconds(thunks, self._torch_device, repeats))
        return statistics.geometric_mean(times)


def _standard_models() -> list[Workload]:
    plain = itertools.product(_STANDARD, [None], (0, 16))
    quantised = itertools.product(_STANDARD_QUANTISED, ("int8", "int4"), (0, 16))
    return [
        Workload((), head_dim=head_dim, queries=queries, page_size=page_size, cache=cache)
        for (head_dim, queries), cache, page_size in (*plain, *quantised)
    ]


def tasks(device: Device, model: Workload | None, lens: tuple[int, ...]) -> Iterator[TuningTask]:
    for each in [model] if model else _standard_models():
        workloads = [replace(each, lens=batch) for batch in ([lens] if lens else _BATCHES)]
        spec = validate(workloads[0].call("meta"))
        if reasons := TRITON.why_not(spec, device):
            raise ValueError(f"Triton cannot serve {workloads[0]}: {'; '.join(reasons)}")
        key = tuning_key(spec)
        current = replace(find_row(device, OP, key).config, programs_per_unit=2)
        configs = [*candidates(device, key), current]
        jobs = {x: attention_job(workloads[0], config=x) for x in configs}
        yield TuningTask(OP, key, jobs, functools.partial(SplitKTuner, workloads))
