"""Time the kernel's settings on this GPU, and save the best as your own tuning table."""

from __future__ import annotations

import argparse
import concurrent.futures
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn

import torch
from tqdm import tqdm

from accel._platform.device import Device, describe
from accel._tuning import table
from accel._tuning.config import Config
from accel._tuning.kernels import format_key
from accel._tuning.lookup import find_row, user_table
from accel._tuning.table import Row
from accel.op_builder.common import triton_support
from accel.op_builder.common.tuning import Tuner
from accel.op_builder.registry import OP_BUILDERS, find_plugin
from . import flags, pool

Compiles = Mapping[Config, concurrent.futures.Future[str | None]]


def configure(parser: argparse.ArgumentParser) -> None:
    ops = [plugin.name for plugin in OP_BUILDERS.built_in if plugin.load()._tuning_tasks]
    parser.add_argument("op", nargs="?", default=ops[0], choices=ops, help=f"default: {ops[0]}")
    parser.add_argument("--budget", type=flags.positive, default=180, help="seconds (default: 180)")
    parser.add_argument("--jobs", type=flags.positive, help="compilers to run at once")
    flags.add_device(parser)
    flags.add_lengths(parser)
    flags.add_model(parser)


def _saved_rows(path: Path, device: Device) -> list[Row]:
    try:
        return table.read(path, device.vendor, str(path))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except table.TableError as error:
        raise ValueError(f"{path} is left as it is; mend or move it. {error}") from None


def _save(path: Path, device: Device, row: Row) -> None:
    def with_the_row() -> list[Row]:
        others = [x for x in _saved_rows(path, device) if (x.op, x.key) != (row.op, row.key)]
        # The first row that covers a call wins, so broader rows go last.
        return sorted([*others, row], key=lambda row: -len(row.key))

    table.update(path, with_the_row)


def _against_current(tuner: Tuner, best: Config, current: Config) -> tuple[Config, str]:
    """The setting to save, which is never slower than the one in use, and a note of the gain."""
    before, after = map(tuner.in_turns([current, best]).get, (current, best))
    if before is None or after is None:
        return best, "the setting in use could not be timed"
    if before < after or best == current:
        return current, "the setting in use is kept"
    return best, f"{before / after:.2f}x as fast as the setting in use"


def _compiled(compiles: Compiles, deadline: float, progress: tqdm[NoReturn]) -> Iterator[Config]:
    for config, future in compiles.items():
        if fault := future.result(timeout=max(deadline - time.monotonic(), 0)):
            progress.write(f"{config} does not compile: {fault}", file=sys.stderr)
        else:
            yield config
        progress.update()


@torch.no_grad()
def run(arguments: argparse.Namespace) -> int:
    deadline = time.monotonic() + arguments.budget
    torch_device = flags.device(arguments)
    device = describe(torch_device)
    if reasons := triton_support.cannot_compile(device):
        raise ValueError(f"cannot tune on {device}: {'; '.join(reasons)}")
    import triton

    if bool(arguments.batch) != bool(arguments.keys):
        raise ValueError("--batch, --keys: expected both or neither")
    model = flags.workload(arguments, ()) if flags.has_model(arguments) else None
    lens = (arguments.keys,) * (arguments.batch or 0)
    builder = find_plugin(arguments.op).load()
    tasks, path = list(builder._tuning_tasks(device, model, lens)), user_table(device)
    _saved_rows(path, device)  # Report a broken table now, not after the first search.
    table.check_writable(path)

    saved, status = 0, 0
    with pool.compilers(arguments.jobs or max(1, pool.default_workers() - 1)) as compilers:
        compiles = [
            {x: compilers.submit(pool.compile_job, job, device) for x, job in task.jobs.items()}
            for task in tasks
        ]
        try:
            with tqdm(total=sum(map(len, compiles)), unit="setting", disable=None) as progress:
                for (op, key, _, start), pending in zip(tasks, compiles, strict=True):
                    tuner = start(device, torch_device)
                    best = tuner.best(_compiled(pending, deadline, progress), deadline)
                    outcome = "no setting was usable"
                    if best is not None:
                        current = tuner.in_use(find_row(device, op, key).configs)
                        best, gain = _against_current(tuner, best, current)
                        _save(path, device, Row(op, key, best, (device.name, triton.__version__)))
                        saved, outcome = saved + 1, f"{best}; {gain}"
                    for config in tuner.wrong:
                        progress.write(f"{config} gave a wrong result", file=sys.stderr)
                    del tuner  # Free its tensors before the next tuner allocates.
                    progress.write(f"{op}, {format_key(key)}: {outcome}")
        except (TimeoutError, concurrent.futures.TimeoutError):
            print(f"Stopped at the budget of {arguments.budget} s.")
        except concurrent.futures.BrokenExecutor:
            print("Stopped: a compiler process died.", file=sys.stderr)
            status = 1
        except torch.OutOfMemoryError:
            print("Stopped: out of memory. Try a smaller --batch and --keys.", file=sys.stderr)
            status = 1
        except KeyboardInterrupt:
            status = 130
    print(f"Saved {saved} of {len(tasks)} rows to {path}")
    if saved:
        print("To help others with this card, contribute that file to accel/_tuning/tables/.")
    return status or int(saved == 0)
