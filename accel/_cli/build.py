"""Compile kernels into Triton's cache ahead of use. With ACCEL_TARGETS, no GPU is needed."""

from __future__ import annotations

import argparse
import sys
from concurrent.futures.process import BrokenProcessPool

from tqdm import tqdm

import accel
from accel import _env
from accel._cli import flags, pool
from accel._device import Device, describe
from accel._tuning.lookup import tuned_devices
from accel.op_builder import triton_support
from accel.op_builder.builder import OpBuilder
from accel.op_builder.registry import BUILDERS, find_builder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ops", nargs="*", help="default: those that the build flags ask for, or all"
    )
    parser.add_argument("--targets", help='such as "sm90;gfx942" (default: ACCEL_TARGETS)')
    parser.add_argument("--jobs", type=flags.positive, help="compilers to run at once")
    flags.add_model(parser)


def _builders(names: list[str]) -> list[type[OpBuilder]]:
    if names:
        return [find_builder(name) for name in names]
    wishes = {builder: builder._build_wish() for builder in BUILDERS}
    asked = [builder for builder, wish in wishes.items() if wish]
    return asked or [builder for builder, wish in wishes.items() if wish is None]


def _devices(typed: str | None) -> list[Device]:
    targets = _env.targets() if typed is None else _env.parse_targets(typed, "--targets")
    if targets:
        return [device for target in targets for device in tuned_devices(target)]
    accelerator = accel.get_accelerator()
    if accelerator.name == "cpu":
        raise ValueError('no GPU is visible; name some, as in ACCEL_TARGETS="sm90;gfx942"')
    return list({describe(accelerator.device(i)): 0 for i in range(accelerator.device_count())})


def run(arguments: argparse.Namespace) -> int:
    builders = _builders(arguments.ops)
    if not builders:
        print("The build flags leave every op to be compiled on first use.")
        return 0
    devices = _devices(arguments.targets)
    for device in devices:
        if reasons := triton_support.cannot_compile(device):
            raise ValueError(f"cannot compile for {device}: {'; '.join(reasons)}")
    model = flags.workload(arguments, (64, 64)) if flags.has_model(arguments) else None
    work = [
        (job, d)
        for kind in builders
        for d in devices
        for job in (model and kind(d)._model_jobs(model)) or kind(d).jobs()
    ]

    failed = 0
    with pool.compilers(arguments.jobs or pool.default_workers()) as compilers:
        futures = [compilers.submit(pool.compile_job, job, device) for job, device in work]
        for (job, device), future in zip(
            work, tqdm(futures, unit="kernel", disable=None), strict=True
        ):
            try:
                fault = future.result()
            except BrokenProcessPool:
                fault = "a compiler process died"
            if fault:
                failed += 1
                print(f"{device}: {job.label}: {fault}", file=sys.stderr)
    targets = ", ".join(dict.fromkeys(device.arch for device in devices))
    print(f"Compiled {len(work) - failed} of {len(work)} kernels for {targets}.")
    return int(failed > 0)
