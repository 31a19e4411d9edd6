"""Time the kernel's settings on this GPU, and save the best as your own tuning table."""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from tqdm import tqdm

from accel._cli import flags, pool
from accel._cli.flash_search import FlashSearch
from accel._cli.matmul_search import MatmulSearch
from accel._cli.search import Race, Search
from accel._device import Device, describe
from accel._tuning import table
from accel._tuning.candidates import candidates
from accel._tuning.config import Config
from accel._tuning.flash_candidates import flash_candidates
from accel._tuning.lookup import find_row, user_table
from accel._tuning.matmul_candidates import matmul_candidates
from accel._tuning.table import Row, Shape
from accel._validate import validate
from accel._workload import Workload, without_lengths
from accel.op_builder import flash_jobs, flash_kernels, matmul_jobs, matmul_routes, triton_support
from accel.op_builder.backends import TRITON
from accel.op_builder.builder import Job
from accel.op_builder.splitk_jobs import attention_job
from accel.op_builder.triton_backend import OP, shape_of

# Even, alone, short and skewed. A row has to serve them all, or batches would recompile.
_BATCHES = ((4096,) * 16, (8192,), (512,) * 128, (16384, *range(100, 3100, 100)))
# Head size and queries, the commonest first, since the time may run out.
_STANDARD = ((128, 1), (64, 1), (256, 1), (128, 8), (128, 16), (64, 8), (64, 16), (256, 8))
_STANDARD_QUANTISED = ((128, 1), (64, 1), (256, 1), (128, 8))

_TRAINING_LENGTH = 4096

Compiles = Mapping[Config, concurrent.futures.Future[str | None]]


class _Contest(NamedTuple):
    """For one row of the table."""

    op: str
    shape: Shape
    jobs: Mapping[Config, Job]
    start: Callable[[Device, torch.device], Race]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", default=OP, choices=_CONTESTS, help=f"default: {OP}")
    parser.add_argument("--budget", type=flags.positive, default=180, help="seconds (default: 180)")
    parser.add_argument("--jobs", type=flags.positive, help="compilers to run at once")
    flags.add_device(parser)
    flags.add_lengths(parser)
    flags.add_model(parser)


def _standard_models() -> list[Workload]:
    plain = itertools.product(_STANDARD, [None], (0, 16))
    quantised = itertools.product(_STANDARD_QUANTISED, ("int8", "int4"), (0, 16))
    return [
        Workload((), head_dim=head_dim, queries=queries, page_size=page_size, cache=cache)
        for (head_dim, queries), cache, page_size in (*plain, *quantised)
    ]


def _splitk_contests(arguments: argparse.Namespace, facts: Device) -> Iterator[_Contest]:
    batches = [(arguments.keys,) * arguments.batch] if arguments.batch else _BATCHES
    models = [flags.workload(arguments, ())] if flags.has_model(arguments) else _standard_models()
    for model in models:
        workloads = [replace(model, lens=lens) for lens in batches]
        spec = validate(workloads[0].problem("meta"))
        if reasons := TRITON.why_not(spec, facts):
            raise ValueError(f"Triton cannot serve {workloads[0]}: {'; '.join(reasons)}")
        shape = shape_of(spec)
        current = replace(find_row(facts, OP, shape).config, programs_per_unit=2)
        jobs = {
            x: attention_job(workloads[0], config=x) for x in [*candidates(facts, shape), current]
        }
        yield _Contest(OP, shape, jobs, functools.partial(Search, workloads))


def _flash_contests(arguments: argparse.Namespace, facts: Device) -> Iterator[_Contest]:
    for flag in ("queries", "page_size", "cache", "mla"):
        if getattr(arguments, flag):
            raise ValueError(
                f"--{flag.replace('_', '-')}: flash_attn is tuned on dense self-attention"
            )
    length = arguments.keys or _TRAINING_LENGTH
    models = [flags.workload(arguments, ())]
    if not flags.has_model(arguments):
        models = [Workload((), 32, 32, head_dim) for head_dim in (128, 64, 256)]
    for model, kernel in itertools.product(models, flash_jobs.KERNELS):
        if model.head_dim > flash_kernels.MAX_HEAD_DIM:
            raise ValueError(
                f"--head-dim: expected at most {flash_kernels.MAX_HEAD_DIM}, got {model.head_dim}"
            )
        workload = replace(model, lens=(length,) * (arguments.batch or 1), queries=length)
        shape = flash_kernels.shape_of(validate(workload.problem("meta")))
        configs = flash_candidates(facts, kernel, dict(shape)["head_dim"])
        jobs = {x: flash_jobs.kernel_job((kernel, workload, without_lengths), x) for x in configs}
        yield _Contest(kernel, shape, jobs, functools.partial(FlashSearch, kernel, [workload]))


def _matmul_contests(arguments: argparse.Namespace, facts: Device) -> Iterator[_Contest]:
    if flags.has_model(arguments) or arguments.batch:
        raise ValueError("scaled_matmul: it is tuned on 8,192 x 8,192 weights, and takes no shape")
    for spec in matmul_jobs.class_specs():
        shape = matmul_routes.shape_of(spec)
        jobs = {x: matmul_jobs.product_job(spec, x) for x in matmul_candidates(facts, shape)}
        yield _Contest(matmul_routes.OP, shape, jobs, functools.partial(MatmulSearch, spec))


_CONTESTS = {OP: _splitk_contests, "flash_attn": _flash_contests, "scaled_matmul": _matmul_contests}


def _saved_rows(path: Path, facts: Device) -> list[Row]:
    try:
        return table.read(path, facts.vendor, str(path))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except table.TableError as error:
        raise ValueError(f"{path} is left as it is; mend or move it. {error}") from None


def _save(path: Path, facts: Device, row: Row) -> None:
    # Read again, in case another process has added to it.
    others = [old for old in _saved_rows(path, facts) if (old.op, old.when) != (row.op, row.when)]
    # The first row that covers a call wins, so broader rows go last.
    table.write(path, sorted([*others, row], key=lambda row: -len(row.when)))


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
    device = flags.device(arguments)
    facts = describe(device)
    if reasons := triton_support.cannot_compile(facts):
        raise ValueError(f"cannot tune on {facts}: {'; '.join(reasons)}")
    import triton

    if bool(arguments.batch) != bool(arguments.keys):
        raise ValueError("--batch, --keys: expected both or neither")
    contests, path = list(_CONTESTS[arguments.op](arguments, facts)), user_table(facts)
    _saved_rows(path, facts)  # Better to fail now than after the first search.
    table.check_writable(path)

    saved, status = 0, 0
    with pool.compilers(arguments.jobs or max(1, pool.default_workers() - 1)) as compilers:
        compiles = [
            {x: compilers.submit(pool.compile_job, job, facts) for x, job in contest.jobs.items()}
            for contest in contests
        ]
        try:
            with tqdm(total=sum(map(len, compiles)), unit="setting", disable=None) as progress:
                for (op, shape, _, start), pending in zip(contests, compiles, strict=True):
                    search = start(facts, device)
                    best = search.best(_compiled(pending, deadline, progress), deadline)
                    for config in search.wrong:
                        progress.write(f"{config} gave a wrong result", file=sys.stderr)
                    del search  # Its caches, before the next are made.
                    if best is not None:
                        _save(path, facts, Row(op, shape, best, (facts.name, triton.__version__)))
                        saved += 1
                    label = ", ".join(f"{key}={value}" for key, value in shape)
                    progress.write(f"{op}, {label}: {best or 'no setting was usable'}")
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
    print(f"Saved {saved} of {len(contests)} rows to {path}")
    return status or int(saved == 0)
