"""Compiles every builder's kernels for absent GPUs, each with the table row that it would get.

Fails on an error, on shared memory over the card's limit, and on register spills.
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
    parser.add_argument("--first", type=int, help="only so many of each builder's variants")
    parser.add_argument(
        "--allow-spills",
        action="store_true",
        help="for a Triton that the rows were not chosen with",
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
            problem = judged.problem(device)
            failed += problem is not None
            figures = f"shared {usage.shared}, registers {usage.registers}, spills {usage.spills}"
            print(
                f"{device}: {job.label}: {f'FAILED: {problem}' if problem else figures}", flush=True
            )
    print(f"{len(work) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
