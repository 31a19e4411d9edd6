"""Estimated rows beside the best that tuning finds: python -m benchmarks.estimates."""

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from accel._cli import pool
from accel._platform.device import Device, describe
from accel._samples.workload import Workload
from accel._tuning import model
from accel._tuning.config import Config
from accel._tuning.kernels import format_key
from accel.op_builder.common.hooks import TuningTask
from accel.op_builder.common.tuning import FINALISTS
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


def _tasks(op: str, device: Device, smaller: Device) -> Iterator[tuple[str, TuningTask]]:
    if op == "decode":
        for name, workload in DECODE.items():
            yield name, next(splitk.tasks(device, workload, workload.lens))
    elif op == "flash":
        for task in flash.tasks(device, Workload(()), ()):
            yield f"{task.op}, {format_key(task.key)}", task
    else:
        # The matmul's settings depend on shared memory, so those of both cards are tried.
        for_each_card = (matmul.tasks(card, None, ()) for card in (device, smaller))
        for task, other in zip(*for_each_card, strict=True):
            if ("activations", "16-bit") in task.key:
                yield format_key(task.key), task._replace(jobs={**task.jobs, **other.jobs})


def _estimate(task: TuningTask, device: Device) -> Config:
    configs = model.estimate(device, task.op, task.key).configs
    return task.start(device, DEVICE).in_use(configs)


def _row(task: TuningTask, cards: Sequence[Device]) -> str:
    """For each card, the estimate beside the best setting whose programs all fit in a unit."""
    tuner, cells = task.start(cards[0], DEVICE), []
    ranked = tuner.ranked(task.jobs, math.inf)
    shared = {x: task.jobs[x].compile(cards[0]).metadata.shared for x in set(ranked.values())}
    for card in cards:
        room = card.shared_memory if card != cards[0] else math.inf
        fitting = [x for x, built in ranked.items() if x.programs_per_unit * shared[built] <= room]
        estimate = _estimate(task, card)
        times = tuner.in_turns([*fitting[:FINALISTS], estimate])
        tuned, estimated = min(times[x] for x in fitting[:FINALISTS]), times[estimate]
        cells.append(f"{tuned:.1f} | {estimated:.1f} | {tuned / estimated:.2f}x")
    return " | ".join(cells)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--shared-memory", type=int, default=100_000, help="a smaller card's bytes")
    arguments = parser.parse_args()
    device = describe(DEVICE)
    cards = device, replace(device, shared_memory=arguments.shared_memory)
    tasks = [task for op in arguments.ops for task in _tasks(op, *cards)]
    with pool.compilers(pool.default_workers()) as compilers:
        jobs = [job for _, task in tasks for job in task.jobs.values()]
        for fault in filter(None, compilers.map(pool.compile_job, jobs, [device] * len(jobs))):
            raise SystemExit(f"a setting does not compile: {fault}")
    print(f"{device.name}, microseconds\n")
    columns = (f"tuned in {card.shared_memory} bytes | estimated | speed" for card in cards)
    print(f"| case | {' | '.join(columns)} |\n{'|---' * 7}|")
    for name, task in tasks:
        print(f"| {name} | {_row(task, cards)} |", flush=True)


if __name__ == "__main__":
    main()
