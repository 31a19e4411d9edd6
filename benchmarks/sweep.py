"""Plots decode speed over batch sizes and lengths that no tuning-table row was tuned on."""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import torch

from accel._samples.workload import Workload
from benchmarks.decode import DEVICE, best, measure
from benchmarks.peers import PEERS

BATCHES = (1, 2, 3, 5, 7, 9, 12, 17, 23, 33, 47, 67, 100, 150)
LENGTHS = (704, 3008, 12032)
CONTENDERS = ("cudnn", "flashinfer_default", "flashinfer_xqa")


def plot(points: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(LENGTHS), sharey=True)
    for axes, keys in zip(panels, LENGTHS, strict=True):
        own = [point for point in points if point["keys"] == keys]
        for name in ("accel", *CONTENDERS):
            timed = [p for p in own if name in p["graph"]]
            shares = [100 * p["limit"] / p["graph"][name] for p in timed]
            width = 2.2 if name == "accel" else 1
            axes.plot([p["batch"] for p in timed], shares, ".-", label=name, linewidth=width)
        axes.set(xscale="log", xlabel="batch size", title=f"{keys} keys", ylim=(20, 102))
        axes.set_xticks(BATCHES[::2], map(str, BATCHES[::2]))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("% of the read limit")
    panels[-1].legend(loc="lower right")
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("png", type=Path, help="the plot; its data go beside it, as JSON")
    path = parser.parse_args().png
    peers = {name: PEERS[name] for name in CONTENDERS}
    points = [
        {"batch": batch, "keys": keys, **measure(Workload((keys,) * batch), peers)}
        for keys in LENGTHS
        for batch in BATCHES
    ]
    path.with_suffix(".json").write_text(json.dumps(points))
    ratios = [us / p["graph"]["accel"] for p in points if (us := best(p["graph"]))]
    print(
        f"against the fastest peer: geometric mean {statistics.geometric_mean(ratios):.3f}x, "
        f"least {min(ratios):.3f}x, {sum(r >= 1 for r in ratios)} of {len(ratios)} at 1x or more"
    )
    plot(points, f"{torch.cuda.get_device_name(DEVICE)}: bf16, 32/8 heads of 128", path)


if __name__ == "__main__":
    main()
