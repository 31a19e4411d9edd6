"""Compile kernels ahead of use: for this machine, or with ACCEL_TARGETS for GPUs that it lacks."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool

from tqdm import tqdm

import accel
from accel._platform import env
from accel._platform.device import Device, describe
from accel._platform.plugins import Plugin, PluginError
from accel._platform.vendors import VENDORS
from accel._samples.workload import Workload
from accel._tuning.lookup import tuned_devices
from accel.kernels.runtime.failures import root_cause
from accel.op_builder.builder import OpBuilder
from accel.op_builder.common.hooks import Job
from accel.op_builder.registry import OP_BUILDERS, find_plugin
from . import flags, pool


def configure(parser: argparse.ArgumentParser) -> None:
    default_ops = "those that the build flags ask for, or all"
    parser.add_argument("ops", nargs="*", help=f"default: {default_ops}")
    parser.add_argument("--targets", help='such as "sm90;gfx942" (default: ACCEL_TARGETS)')
    parser.add_argument("--jobs", type=flags.positive, help="compilers to run at once")
    flags.add_model(parser)


@contextlib.contextmanager
def _skipping_broken(is_named: bool) -> Iterator[None]:
    try:
        yield
    except PluginError as error:
        if is_named:
            raise
        print(f"Skipped: {error}", file=sys.stderr)


def _plugins(names: list[str]) -> list[Plugin]:
    if names:
        plugins = [find_plugin(name) for name in names]
        for plugin in plugins:
            plugin.load()
        return plugins
    build_flags = {}
    for plugin in OP_BUILDERS.plugins:
        with _skipping_broken(is_named=False):
            build_flags[plugin] = plugin.load()._build_flag()
    asked = [plugin for plugin, flag in build_flags.items() if flag]
    return asked or [plugin for plugin, flag in build_flags.items() if flag is None]


def _devices(typed: str | None) -> list[Device]:
    targets = env.targets() if typed is None else env.parse_targets(typed, "--targets")
    if targets:
        return [device for target in targets for device in tuned_devices(target)]
    accelerator = accel.get_accelerator()
    if accelerator.name == "cpu":
        print('No GPU is visible. To build for some, name them, as in ACCEL_TARGETS="sm90;gfx942".')
    return list({describe(accelerator.device(i)): 0 for i in range(accelerator.device_count())})


def _jobs(plugin: Plugin, device: Device, model: Workload | None, is_named: bool) -> list[Job]:
    """The op's jobs. If it cannot be built, raises if the user named it, or else prints a note."""
    if device.vendor == "cpu":  # One library serves every model.
        return list(plugin.load()(device)._cpu_jobs())
    with plugin.blamed("listing its jobs"):
        builder: OpBuilder = plugin.load()(device)
        reasons = "; ".join(builder._cannot_compile())
        for_model = builder._model_jobs(model) if model and not reasons else None
        jobs = [] if reasons else list(builder.jobs() if for_model is None else for_model)
        if not all(isinstance(job, Job) for job in jobs):
            raise TypeError(f"expected a list of accel.Job, got {jobs!r}")
    if reasons:
        note = f"cannot compile {plugin.name} for {device}: {reasons}"
        # A built-in op that cannot compile for a built-in vendor means a broken installation.
        is_error = is_named or (plugin.is_built_in and device.vendor in VENDORS)
    elif model and for_model is None:
        note, is_error = f"{plugin.name} is not built for a model's shape", is_named
    else:
        return jobs
    if is_error:
        raise ValueError(note)
    print(f"Note: {note}")
    return jobs


def _count_failures(work: list[tuple[Job, Device]], workers: int) -> int:
    failed = 0
    with pool.compilers(workers) as compilers:
        futures = [compilers.submit(pool.compile_job, job, device) for job, device in work]
        progress = tqdm(futures, unit="kernel", disable=None)
        for (job, device), future in zip(work, progress, strict=True):
            try:
                fault = future.result()
            except BrokenProcessPool:
                fault = "a compiler process died"
            except Exception as error:  # Pickling raises many types.
                fault = f"the job cannot be sent to another process: {root_cause(error)}"
            if fault:
                failed += 1
                print(f"{device}: {job.label}: {fault}", file=sys.stderr)
    return failed


def run(arguments: argparse.Namespace) -> int:
    plugins, is_named = _plugins(arguments.ops), bool(arguments.ops)
    if not plugins:
        print("The build flags leave every op to be compiled on first use.")
        return 0
    devices = _devices(arguments.targets)
    model = flags.workload(arguments, (64, 64)) if flags.has_model(arguments) else None
    # Each distribution gets its own processes, so that a crash in one spares the others.
    batches: dict[str, list[tuple[Job, Device]]] = {}
    for plugin in plugins:
        with _skipping_broken(is_named):
            work = [(job, d) for d in devices for job in _jobs(plugin, d, model, is_named)]
            batches.setdefault(plugin.distribution, []).extend(work)

    if devices[0].vendor == "cpu":  # The two attention ops share a library.
        batches = {
            x: list({job.label: (job, d) for job, d in y}.values()) for x, y in batches.items()
        }
    workers = arguments.jobs or pool.default_workers()
    failed = sum(_count_failures(work, workers) for work in batches.values() if work)
    total = sum(map(len, batches.values()))
    targets = ", ".join(dict.fromkeys(device.arch for device in devices))
    print(f"Compiled {total - failed} of {total} kernels for {targets}.")
    return int(failed > 0)
