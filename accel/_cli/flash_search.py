"""Finds the fastest setting that is also right, for one FlashAttention kernel and head size."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from accel._cli.search import Race
from accel._device import Device
from accel._problem import Problem
from accel._timing import device_microseconds
from accel._tuning.config import Config
from accel._validate import validate
from accel._workload import Workload, without_lengths
from accel.kernels.arguments import Extras
from accel.op_builder import flash_kernels, whole_sdpa
from accel.op_builder.flash_jobs import sample_extras
from accel.op_builder.flash_kernels import BACKWARD_KV, BACKWARD_Q, FORWARD, JVP
from accel.op_builder.splitk_checks import TOLERANCE, relative_error

_WRITTEN = {
    FORWARD: ("out",),
    JVP: ("out", "d_out"),
    BACKWARD_Q: ("d_q",),
    BACKWARD_KV: ("d_k", "d_v"),
}


def _prepared(kernel: str, problem: Problem) -> Extras:
    """The kernel's tensors, as the rows now in use leave them. The self-test checks those."""
    tensors: dict[str, Tensor | None] = {}
    for name in {JVP: [JVP], FORWARD: [FORWARD]}.get(kernel, [FORWARD, BACKWARD_Q, BACKWARD_KV]):
        fresh = sample_extras(name, problem).items()
        tensors = {key: x if x is None else x.normal_() for key, x in fresh} | tensors
        extras = {key: tensors[key] for key, _ in fresh}
        flash_kernels.launch(name, problem, extras)
        if name == kernel:
            break
    return extras


class FlashSearch(Race):
    def __init__(
        self, kernel: str, workloads: Sequence[Workload], facts: Device, device: torch.device
    ) -> None:
        super().__init__(facts, device)
        self._kernel, self._tolerance = kernel, 2 * TOLERANCE[workloads[0].dtype]
        problems = [without_lengths(workload.problem(device)) for workload in workloads]
        problems = [p._replace(causal=causal) for p in problems for causal in (True, False)]
        self._calls = [(problem, _prepared(kernel, problem)) for problem in problems]
        self._expected = [[x.clone() for x in self._written(call[1])] for call in self._calls]

    def _written(self, extras: Extras) -> list[Tensor]:
        return [x for name in _WRITTEN[self._kernel] if (x := extras[name]) is not None]

    def microseconds(self, config: Config, repeats: int) -> float | None:
        from accel.kernels.flash_launch import Flash

        times = []
        for (problem, extras), expected in zip(self._calls, self._expected, strict=True):
            launch = Flash(self._kernel, problem, validate(problem), extras, self._facts, config)
            if not launch.kernel.fits(self._facts, self._device):
                return None
            run = functools.partial(launch.bind(), (problem, extras))
            written = [x.fill_(torch.nan) for x in self._written(extras)]
            run()
            pairs = zip(written, expected, strict=True)
            if not all(relative_error(a, b.float()) <= self._tolerance for a, b in pairs):
                self.wrong.append(config)
                return None
            times.append(device_microseconds([run], self._device, repeats))
        return statistics.geometric_mean(times)

    def best(self, configs: Iterable[Config], deadline: float) -> Config | None:
        best = super().best(configs, deadline)
        problems = [problem for problem, _ in self._calls]
        if best is None or self._kernel != FORWARD or not whole_sdpa.cudnn_can_serve(problems[0]):
            return best
        calls = (functools.partial(whole_sdpa.attend, p, validate(p), cudnn=True) for p in problems)
        cudnn = statistics.geometric_mean(device_microseconds([x], self._device, 5) for x in calls)
        is_faster = cudnn < (self.microseconds(best, 5) or torch.inf)
        return replace(best, options=(*best.options, ("cudnn", True))) if is_faster else best
