"""Cross-compiles every builder's kernels, each with the tuning-table row for its target GPU.

Fails on an error, on shared memory over the card's limit, on a missing fence, on occupancy that a
row caps, and on spills in a loop that `ci/kept_spills.txt` does not name.
"""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from accel._cli import pool
from accel._platform import env
from accel._tuning.lookup import tuned_devices
from accel.kernels.runtime.kernel import TRITON_VERSION
from accel.op_builder.registry import OP_BUILDERS
from ci import resources

# PyPI's Intel Triton, which is older than accel supports, fails to lower this variant to LLVM.
_CRASHES_THE_BETA = r"arc: flash_backward_q, .* with every term"


def is_kept(variant: str, triton: tuple[int, ...] = TRITON_VERSION) -> bool:
    name = f"{variant}, on Triton {'.'.join(map(str, triton))}"
    lines = Path(__file__).with_name("kept_spills.txt").read_text("utf-8").splitlines()
    return any(re.match(line, name) for line in lines if line and not line.startswith("#"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--first", type=int, help="compile only each builder's first N variants")
    parser.add_argument("--only", default="", help="a pattern that a variant's name must contain")
    arguments = parser.parse_args()
    targets = env.parse_targets(" ".join(arguments.targets), "targets")
    work = [
        (job, device)
        for target in targets
        for device in tuned_devices(target)
        for plugin in OP_BUILDERS.built_in
        for job in plugin.load()(device)._coverage_jobs()[: arguments.first]
        if re.search(arguments.only, job.label)
    ]
    left_out = [x for x in work if re.match(_CRASHES_THE_BETA, f"{x[1].arch}: {x[0].label}")]
    for job, device in left_out:
        print(f"{device}: {job.label}: NOT COMPILED, as it crashes Intel's beta")
    work, failed = [x for x in work if x not in left_out], 0
    with pool.compilers(pool.default_workers()) as compilers:
        outcomes = compilers.map(resources.measure, *zip(*work, strict=True))
        for (job, device), (usage, fault) in zip(work, outcomes, strict=True):
            if usage.loop_spills and not is_kept(f"{device.arch}: {job.label}"):
                fault = fault or f"{usage.loop_spills} instructions of its loops spill"
            failed += fault is not None
            figures = ", ".join(f"{name} {n}" for name, n in usage._asdict().items())
            verdict = f"; FAILED: {fault}" if fault else ""
            print(f"{device}: {job.label}: {figures}{verdict}", flush=True)
    print(f"{len(work) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
