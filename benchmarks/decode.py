"""Decode attention beside its peers on one GPU: python -m benchmarks.decode [--json FILE]."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

import accel
from accel._quant.cache import data_of
from accel._samples.timing import Thunk, device_microseconds, distinct_calls, host_microseconds
from accel._samples.workload import Workload
from benchmarks.cases import CASES
from benchmarks.limit import read_microseconds
from benchmarks.peers import PEERS, Contender, ours, settings
from benchmarks.turns import medians_in_turns

DEVICE = torch.device("cuda", 0)
LIBRARIES = ("cudnn", "sdpa_flash", "flashinfer", "xformers")


def _eager(thunks: Mapping[str, Thunk]) -> dict[str, float]:
    """Host microseconds per call."""

    def time(name: str) -> float:
        with settings(name):
            return host_microseconds(thunks[name], DEVICE, calls=200, repeats=1)

    return medians_in_turns(time, thunks, 9)


@torch.no_grad()
def measure(
    workload: Workload, peers: Mapping[str, Contender], *, eager: bool = False
) -> dict[str, Any]:
    """Microseconds for each contender whose result agrees with the fp32 reference."""
    calls = distinct_calls(workload, DEVICE)
    first = calls[0]
    # Peers plan for one block table, so every copy of the cache must use the same table.
    calls = [call._replace(block_table=first.block_table) for call in calls]
    expected = accel.attention(*first[:3], **first.options, backend="reference").float().flatten()
    plan = accel.explain(*first[:3], **first.options)
    assert plan.backend == "triton", plan

    # The first timing after an allocation runs slow, so spend it on a dummy kernel.
    device_microseconds([data_of(first.k).view(torch.uint8).max], DEVICE, repeats=3)
    times, first_thunks = {}, {}
    for name, contender in {"accel": ours, **peers}.items():
        try:
            if (prepare := contender(workload, first)) is None:
                continue
            thunks = [prepare(call) for call in calls]
            with settings(name):
                out = thunks[0]()
                out = (out[0] if isinstance(out, tuple) else out).float().flatten()
                # On an fp8 cache, a peer may round q and the weights to fp8 too.
                error = float((out - expected).norm() / expected.norm())
                if not error < (6e-2 if workload.cache and name != "accel" else 1e-2):
                    raise ArithmeticError(f"the result is off by {error:.2g}")
                times[name] = device_microseconds(thunks, DEVICE)
            if eager:
                first_thunks[name] = thunks[0]
        except Exception as failure:
            if name == "accel":
                raise
            print(f"{name} failed on {workload}: {failure!r:.300}", file=sys.stderr)
    limit = read_microseconds(workload.cache_bytes, len(calls), DEVICE)
    torch.cuda.empty_cache()
    return {
        "limit": limit,
        "graph": times,
        "eager": _eager(first_thunks),
        "scratch": plan.scratch_bytes,
    }


def best(times: Mapping[str, float], library: str = "") -> float | None:
    """The time of `library`'s fastest path, or by default of the fastest peer."""
    found = [us for name, us in times.items() if name != "accel" and name.startswith(library)]
    return min(found, default=None)


def _row(name: str, times: Mapping[str, float], limit: float | None) -> str:
    own, fastest = times["accel"], best(times)
    figures = [limit, *(best(times, library) for library in LIBRARIES), own]
    cells = [name, *("-" if us is None else f"{us:.1f}" for us in figures)]
    cells += [f"{fastest / own:.2f}x" if fastest else "-", f"{limit / own:.0%}" if limit else "-"]
    return f"| {' | '.join(cells)} |"


def _version(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return "absent"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()

    versions = {n: _version(n) for n in ("torch", "triton", "flashinfer-python", "xformers")}
    print(torch.cuda.get_device_name(DEVICE), versions, "microseconds")
    print(
        f"| case | limit | {' | '.join(LIBRARIES)} | accel | against the fastest | of the limit |"
    )
    print("|---" * (len(LIBRARIES) + 5) + "|")
    results = {}
    for name in arguments.cases:
        result = results[name] = measure(CASES[name], PEERS, eager=name == "b1_1k")
        print(_row(name, result["graph"], result["limit"]), flush=True)
    if "b1_1k" in results:
        print(_row("b1_1k, eager", results["b1_1k"]["eager"], None))

    for library in ("", *LIBRARIES):
        graphs = [result["graph"] for result in results.values()]
        if ratios := [us / times["accel"] for times in graphs if (us := best(times, library))]:
            print(
                f"against {library or 'the fastest peer'}: geometric mean "
                f"{statistics.geometric_mean(ratios):.3f}x, least {min(ratios):.3f}x, "
                f"{len(ratios)} cases"
            )
    print(f"largest scratch: {max(r['scratch'] for r in results.values()) / 1e6:.1f} MB")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
