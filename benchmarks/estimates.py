"""Estimated rows beside the best that tuning finds: python -m benchmarks.estimates."""

import argparse
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from accel._cli import pool
from accel._platform.device import Device, describe
from accel._samples.workload import Workload
from accel._tuning import model
from accel._tuning.kernels import format_key
from accel.op_builder.common.hooks import TuningTask
from accel.op_builder.common.tuning import FINAL_REPEATS
from accel.op_builder.flash_attn import tune as flash
from accel.op_builder.scaled_matmul import tune as matmul
from accel.op_builder.splitk_attn import tune as splitk
from benchmarks.cases import CASES, even

DEVICE = torch.device("cuda", 0)
OPS = "decode", "flash", "matmul"
DECODE = {
    **{name: CASES[name] for name in ("b1_1k", "b16_4k", "blog_b256_256", "page16_mixed")},
    "fp8_b32_8k": Workload(even(32, 8192), cache="fp8"),
    "int4_b32_8k": Workload(even(32, 8192), cache="int4"),
    "int4_b1_128k": Workload(even(1, 131072), cache="int4"),
    "int4_page16_b32_8k": Workload(even(32, 8192), page_size=16, cache="int4"),
}


def _tasks(op: str, device: Device) -> Iterator[tuple[str, TuningTask]]:
    if op == "decode":
        for name, workload in DECODE.items():
            yield name, next(splitk.tasks(device, workload, workload.lens))
    elif op == "flash":
        for task in flash.tasks(device, Workload(()), ()):
            yield f"{task.op}, {format_key(task.key)}", task
    else:
        for task in matmul.tasks(device, None, ()):
            if ("activations", "16-bit") in task.key:
                yield format_key(task.key), task


def _row(task: TuningTask, device: Device) -> str:
    tuner = task.start(device, DEVICE)
    best = tuner.best(task.jobs, math.inf)
    tuned = best and tuner.microseconds(best, FINAL_REPEATS)
    estimate = tuner.in_use(model.estimate(device, task.op, task.key).configs)
    estimated = tuner.microseconds(estimate, FINAL_REPEATS)
    if not (tuned and estimated):
        return f"{tuned or '-'} | {estimated or '-'} | - | {best}"
    return f"{tuned:.1f} | {estimated:.1f} | {tuned / estimated:.2f}x | {best}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--shared-memory", type=int, help="bytes that the card claims to have")
    arguments = parser.parse_args()
    device = describe(DEVICE)
    device = replace(device, shared_memory=arguments.shared_memory or device.shared_memory)
    tasks = [task for op in arguments.ops for task in _tasks(op, device)]
    with pool.compilers(pool.default_workers()) as compilers:
        jobs = [job for _, task in tasks for job in task.jobs.values()]
        for fault in filter(None, compilers.map(pool.compile_job, jobs, [device] * len(jobs))):
            raise SystemExit(f"a setting does not compile: {fault}")
    print(f"{device.name}, with {device.shared_memory} bytes of shared memory, microseconds\n")
    print(f"| case | tuned | estimated | speed | the tuned setting |\n{'|---' * 5}|")
    for name, task in tasks:
        print(f"| {name} | {_row(task, device)} |", flush=True)


if __name__ == "__main__":
    main()
