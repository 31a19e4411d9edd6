"""Tunes the FlashAttention kernels: the settings to try, and how each is checked and timed."""

import functools
import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from accel._calls.attention import AttentionCall
from accel._calls.validate import validate
from accel._platform.device import Device, capabilities
from accel._platform.vendors import find_vendor
from accel._samples.timing import device_microseconds
from accel._samples.workload import Workload, without_lengths
from accel._tuning.config import Config
from accel._tuning.kernels import honoured
from accel.kernels.attention.arguments import Extras
from ..attention.backends import flash_run, fused_sdpa
from ..attention.backends.flash_run import BACKWARD_KV, BACKWARD_Q, FORWARD, JVP, MAX_HEAD_DIM
from ..common.accuracy import TOLERANCE, relative_error
from ..common.hooks import TuningTask
from ..common.tuning import Tuner, likely_options
from .extras import sample_extras
from .jobs import KERNELS, kernel_job

_TRAINING_LENGTH, _PAGE_SIZE = 4096, 16
_WRITTEN = {
    FORWARD: ("out",),
    JVP: ("out", "d_out"),
    BACKWARD_Q: ("d_q",),
    BACKWARD_KV: ("d_k", "d_v"),
}

# (query rows, keys, warps, stages), and optionally a register cap for vendors that have one.
_SETTINGS: dict[tuple[str, int], list[tuple[int, ...]]] = {
    ("flash_forward", 64): [
        (128, 64, 8, 3), (128, 64, 8, 3, 128), (128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3, 128),
        (128, 128, 8, 3), (64, 128, 4, 3),
    ],
    ("flash_forward", 128): [
        (128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 8, 4), (128, 64, 8, 2, 128),
        (128, 32, 4, 3), (64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 2),
    ],
    ("flash_forward", 256): [(128, 64, 8, 2), (128, 32, 8, 3), (64, 32, 4, 3), (64, 32, 8, 2)],
    ("flash_backward_q", 64): [
        (128, 64, 8, 3), (128, 64, 8, 3, 128), (128, 64, 4, 3), (128, 128, 8, 3), (64, 64, 4, 3),
    ],
    ("flash_backward_q", 128): [
        (128, 64, 8, 3), (128, 64, 8, 4), (128, 128, 8, 2), (64, 64, 4, 2), (64, 32, 4, 3),
    ],
    ("flash_backward_q", 256): [(128, 32, 8, 2), (64, 32, 4, 2), (32, 32, 4, 2)],
    ("flash_backward_kv", 64): [
        (64, 128, 8, 3), (64, 64, 4, 3), (32, 128, 4, 3), (32, 64, 4, 3), (32, 128, 8, 3, 128),
    ],
    ("flash_backward_kv", 128): [
        (64, 128, 8, 3), (64, 128, 8, 2), (32, 128, 8, 3), (32, 128, 8, 4), (64, 64, 4, 2),
        (32, 64, 4, 3), (32, 64, 4, 2),
    ],
    ("flash_backward_kv", 256): [(64, 64, 8, 2), (32, 64, 8, 2), (32, 32, 4, 2), (16, 32, 4, 2)],
    ("flash_jvp", 64): [
        (128, 64, 8, 3), (128, 128, 8, 2), (64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 3),
        (64, 32, 4, 3, 168),
    ],
    ("flash_jvp", 128): [(128, 64, 8, 2), (128, 32, 8, 3), (128, 32, 8, 4), (64, 32, 4, 2)],
    ("flash_jvp", 256): [(64, 32, 8, 2), (32, 32, 4, 2), (32, 16, 4, 2)],
}  # fmt: skip


def candidates(device: Device, kernel: str, head_dim: int) -> list[Config]:
    found, vendor, arch = [], find_vendor(device.vendor), capabilities(device)
    for rows, keys, warps, stages, *cap in _SETTINGS[kernel, head_dim]:
        own = *likely_options(kernel, device)[0], *(("maxnreg", registers) for registers in cap)
        for loads in [(), (("descriptors", True),) * arch.has_tma]:
            options = honoured(kernel, vendor, (*own, *loads))
            found.append(
                Config(rows, keys, warps, stages if arch.has_async_copy else 1, 1, options)
            )
    return list(dict.fromkeys(found))


def _prepared(kernel: str, call: AttentionCall) -> Extras:
    """The kernel's tensors, filled by running the current table rows, which selftest checks."""
    tensors: dict[str, Tensor | None] = {}
    for name in {JVP: [JVP], FORWARD: [FORWARD]}.get(kernel, [FORWARD, BACKWARD_Q, BACKWARD_KV]):
        fresh = sample_extras(name, call).items()
        tensors = {key: x if x is None else x.normal_() for key, x in fresh} | tensors
        extras = {key: tensors[key] for key, _ in fresh}
        flash_run.launch(name, call, extras)
        if name == kernel:
            break
    return extras


class FlashTuner(Tuner):
    def __init__(
        self, kernel: str, workload: Workload, device: Device, torch_device: torch.device
    ) -> None:
        super().__init__(device, torch_device)
        self._kernel, self._tolerance = kernel, 2 * TOLERANCE[workload.dtype]
        sample = without_lengths(workload.call(torch_device))
        calls = [sample._replace(causal=causal) for causal in (True, False)]
        self._launches = [(call, _prepared(kernel, call)) for call in calls]
        written = [self._written(extras) for _, extras in self._launches]
        self._expected = [[x.clone() for x in tensors] for tensors in written]

    def _written(self, extras: Extras) -> list[Tensor]:
        return [x for name in _WRITTEN[self._kernel] if (x := extras[name]) is not None]

    def in_use(self, configs: Sequence[Config]) -> Config:
        call, extras = self._launches[0]
        configs = flash_run.for_plain_calls(configs, validate(call), self._device)
        return flash_run.fitted(
            self._kernel, call, validate(call), extras, self._device, configs
        ).config

    def microseconds(self, config: Config, repeats: int) -> float | None:
        from accel.kernels.flash.launch import Flash

        times = []
        for (call, extras), expected in zip(self._launches, self._expected, strict=True):
            launch = Flash(self._kernel, call, validate(call), extras, self._device, config)
            if not launch.kernel.fits(self._device, self._torch_device):
                return None
            run = functools.partial(launch.bind(), call, extras)
            written = [x.fill_(torch.nan) for x in self._written(extras)]
            run()
            pairs = zip(written, expected, strict=True)
            if not all(relative_error(a, b.float()) <= self._tolerance for a, b in pairs):
                self.wrong.append(config)
                return None
            times.append(device_microseconds([run], self._torch_device, repeats))
        return statistics.geometric_mean(times)

    def best(self, configs: Iterable[Config], deadline: float) -> Config | None:
        best = super().best(configs, deadline)
        calls = [call for call, _ in self._launches]
        is_dense = self._kernel == FORWARD and calls[0].block_table is None
        if best is None or not is_dense or not fused_sdpa.cudnn_can_serve(calls[0]):
            return best
        thunks = (functools.partial(fused_sdpa.attend, x, validate(x), cudnn=True) for x in calls)
        cudnn_times = [device_microseconds([thunk], self._torch_device, 5) for thunk in thunks]
        is_faster = statistics.geometric_mean(cudnn_times) < (
            self.microseconds(best, 5) or torch.inf
        )
        return replace(best, options=(*best.options, ("cudnn", True))) if is_faster else best


def tasks(device: Device, model: Workload | None, lens: tuple[int, ...]) -> Iterator[TuningTask]:
    if model and (model.queries > 1 or model.page_size or model.cache or model.value_dim):
        raise ValueError(
            "--queries, --page-size, --cache, --mla: flash_attn is tuned on dense self-attention"
        )
    if model and model.head_dim > MAX_HEAD_DIM:
        raise ValueError(f"--head-dim: expected at most {MAX_HEAD_DIM}, got {model.head_dim}")
    lens = lens or (_TRAINING_LENGTH,)
    models = [model] if model else [Workload((), 32, 32, head_dim) for head_dim in (128, 64, 256)]
    uses = [*((kernel, 0) for kernel in KERNELS), (FORWARD, _PAGE_SIZE)]
    for each, (kernel, page_size) in itertools.product(models, uses):
        workload = replace(each, lens=lens, queries=lens[0], page_size=page_size)
        key = flash_run.tuning_key(kernel, validate(workload.call("meta")))
        configs = candidates(device, kernel, dict(key)["head_dim"])
        configs = [x for x in configs if not (page_size and x.has("descriptors"))]
        jobs = {x: kernel_job((kernel, workload, without_lengths), x) for x in configs}
        yield TuningTask(kernel, key, jobs, functools.partial(FlashTuner, kernel, workload))
