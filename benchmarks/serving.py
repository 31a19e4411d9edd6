"""Quantised caches, batch invariance, MLA and appending: python -m benchmarks.serving."""

from __future__ import annotations

import argparse
import functools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from accel._samples.timing import device_microseconds, host_microseconds
from accel._samples.workload import Workload
from accel.op_builder.kv_cache import jobs as kv_cache_jobs
from accel.op_builder.kv_cache import plan as append_plan
from benchmarks.cases import even
from benchmarks.decode import DEVICE, best, measure
from benchmarks.peers import PEERS, ours_invariant

BATCHES = {"32 x 8k": even(32, 8192), "1 x 128k": even(1, 131072)}
CACHES = (
    "fp8_static", "fp8", "int8", "xformers_fp8", "int4", "int4_g4", "mxfp4", "xformers_int4",
)  # fmt: skip
MLA = Workload((), 16, 1, 576, page_size=64, value_dim=512)
_PEERS = {name: peer for name, peer in PEERS.items() if name.startswith(("flashinfer", "xformers"))}


def _line(*cells: object) -> None:
    texts = ("-" if x is None else f"{x:.1f}" if isinstance(x, float) else str(x) for x in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def _header(*titles: str) -> None:
    print()
    _line(*titles)
    print("|---" * len(titles) + "|")


def _ratio(other: float | None, own: float) -> str | None:
    return None if other is None else f"{other / own:.2f}x"


def _formats(name: str, lens: tuple[int, ...]) -> dict[str, Any]:
    plain = measure(Workload(lens), {"invariant": ours_invariant})
    bf16, results = plain["graph"]["accel"], {"bf16": plain}
    _header(
        name, "limit", "xformers", "accel", "of the limit", "against xformers",
        "against FlashInfer's fp8", "against our bf16", "pages of 16",
    )  # fmt: skip
    for label, own in (("bf16", bf16), ("bf16, batch_invariant", plain["graph"]["invariant"])):
        share = f"{plain['limit'] / own:.0%}"
        _line(label, plain["limit"], None, own, share, None, None, _ratio(bf16, own), None)
    for cache in CACHES:
        result = results[cache] = measure(Workload(lens, cache=cache), _PEERS)
        paged = results[f"{cache}, paged"] = measure(Workload(lens, page_size=16, cache=cache), {})
        own, xformers = result["graph"]["accel"], best(result["graph"], "xformers")
        flashinfer = best(results["fp8_static"]["graph"], "flashinfer")
        _line(
            cache, result["limit"], xformers, own, f"{result['limit'] / own:.0%}",
            _ratio(xformers, own), _ratio(flashinfer, own), _ratio(bf16, own),
            f"{paged['graph']['accel'] / own - 1:+.1%}",
        )  # fmt: skip
    print(f"FlashInfer's fp8: {flashinfer or float('nan'):.1f}")
    return results


def _latent_attention() -> dict[str, Any]:
    _header("MLA, 16 heads", "limit", "FlashInfer", "accel", "of the limit", "against FlashInfer")
    results = {}
    for name, lens in BATCHES.items():
        result = results[name] = measure(replace(MLA, lens=lens), _PEERS)
        own, peer = result["graph"]["accel"], best(result["graph"])
        _line(name, result["limit"], peer, own, f"{result['limit'] / own:.0%}", _ratio(peer, own))
    return results


def _appends() -> None:
    _header("append 32 tokens, rotating q and k", "in a graph", "eager", "plain torch, in a graph")
    for cache in (None, "fp8", "int4"):
        workload = Workload(even(32, 1024), page_size=16, cache=cache)
        call = kv_cache_jobs.rotating(kv_cache_jobs.sample_append(workload, DEVICE))
        own, plain = (
            functools.partial(append_plan.append, call, x) for x in ("triton", "reference")
        )
        in_graph = [device_microseconds([run], DEVICE) for run in (own, plain)]
        _line(cache or "bf16", in_graph[0], host_microseconds(own, DEVICE), in_graph[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write every attention time to this file")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name(DEVICE), "microseconds")
    results = {name: _formats(name, lens) for name, lens in BATCHES.items()}
    results["MLA"] = _latent_attention()
    _appends()
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
