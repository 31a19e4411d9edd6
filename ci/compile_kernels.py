"""Cross-compiles every builder's kernels, each with the tuning-table row for its target GPU.

Fails on an error, on shared memory over the card's limit, on register spills, on a missing fence
and on occupancy that a row caps.
"""

from __future__ import annotations

import argparse
import sys

from accel._cli import pool
from accel._platform import env
from accel._tuning.lookup import tuned_devices
from accel.op_builder.registry import OP_BUILDERS
from ci import resources


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--first", type=int, help="compile only each builder's first N variants")
    parser.add_argument(
        "--allow-spills",
        action="store_true",
        help="for a Triton version that the table rows were not chosen with",
    )
    arguments = parser.parse_args()
    targets = env.parse_targets(" ".join(arguments.targets), "targets")
    work = [
        (job, device)
        for target in targets
        for device in tuned_devices(target)
        for plugin in OP_BUILDERS.built_in
        for job in plugin.load()(device)._coverage_jobs()[: arguments.first]
    ]
    failed = 0
    with pool.compilers(pool.default_workers()) as compilers:
        usages = compilers.map(resources.measure, *zip(*work, strict=True))
        for (job, device), usage in zip(work, usages, strict=True):
            judged = usage._replace(spills=0) if arguments.allow_spills or job._may_spill else usage
            failure = judged.failure(device)
            failed += failure is not None
            figures = f"shared {usage.shared}, registers {usage.registers}, spills {usage.spills}"
            outcome = f"FAILED: {failure}" if failure else figures
            print(f"{device}: {job.label}: {outcome}", flush=True)
    print(f"{len(work) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
