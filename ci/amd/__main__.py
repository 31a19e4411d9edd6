"""Executes accel's binaries for one AMD target in an interpreter, and checks their results.

Then it sabotages a passing case in several ways, and fails unless each is caught.
"""

from __future__ import annotations

import argparse
import random
import re
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from accel._platform.device import TARGETS
from accel.kernels.runtime import workspace
from accel.kernels.runtime.failures import root_cause
from . import launch
from .cases import ATOMIC, SHORT, Case, every_case
from .device import standing_in
from .launch import Launch
from .sabotage import SABOTAGES, WRONG_RESULT, Sabotage

# Short sequences are still split among this many, and the grids stay small enough to interpret.
_COMPUTE_UNITS = 4


class _Runner:
    def __init__(self, seed: int) -> None:
        self._seed, self._order = seed, random.Random()
        self._ran: list[str] = []
        self._alter: Callable[[Launch], Launch] | None = None

    def execute(self, given: Launch) -> None:
        atomics = launch.run(self._alter(given) if self._alter else given, self._order)
        self._ran += [given.kernel, ATOMIC] if atomics else [given.kernel]

    def check(
        self, case: Case, alter: Callable[[Launch], Launch] | None = None
    ) -> tuple[bool, str]:
        """Whether the case passes, and its error or the cause of its failure."""
        self._ran, self._alter = [], alter
        self._order.seed(self._seed)
        torch.manual_seed(self._seed)
        workspace.forget()  # A failed launch may have left counters set.
        try:
            error = case.error()
        except Exception as failure:  # One failure should not hide the other cases.
            return False, root_cause(failure)
        if not error <= case.tolerance:
            return False, f"{WRONG_RESULT}: error {error:.1e}, over {case.tolerance:.0e}"
        ran, rest = ", ".join(self._ran) or "nothing", iter(self._ran)
        if not self._ran or not all(name in rest for name in case.must_run):
            return False, f"ran {ran}, and not {', '.join(case.must_run) or 'a kernel'}"
        if any(kept.arrivals.any() for kept in workspace._by_stream.values()):
            return False, "an arrival counter was left set"
        return True, f"error {error:.1e} from {ran}"

    def catches(self, sabotage: Sabotage) -> tuple[bool, str]:
        has_passed, detail = self.check(SHORT, sabotage.apply)
        return not has_passed and bool(re.search(sabotage.symptom, detail)), detail


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.amd", description=__doc__)
    parser.add_argument("target", choices=[x for x in TARGETS if TARGETS[x].vendor == "rocm"])
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--short", action="store_true", help="only the case that is sabotaged")
    chosen.add_argument("--only", metavar="TEXT", help="only the cases with TEXT in their label")
    parser.add_argument("--seed", type=int, default=0, help="of the inputs and the order of waves")
    arguments = parser.parse_args()
    device = replace(TARGETS[arguments.target], compute_units=_COMPUTE_UNITS)
    cases = [SHORT] if arguments.short else every_case(device)
    cases = [case for case in cases if (arguments.only or "") in case.label]
    if not cases:
        parser.error(f"no case has {arguments.only!r} in its label")

    runner = _Runner(arguments.seed)
    tests = [(case.label, partial(runner.check, case)) for case in cases]
    if SHORT in cases:
        tests += [(f"catches {x.label}", partial(runner.catches, x)) for x in SABOTAGES]
    failed = 0
    with standing_in(device, runner.execute):
        for label, test in tests:
            start = time.monotonic()
            has_passed, detail = test()
            failed += not has_passed
            verdict, seconds = "ok" if has_passed else "FAILED", time.monotonic() - start
            print(f"{device}: {label}: {verdict} in {seconds:.1f} s: {detail}", flush=True)
    print(f"{len(tests) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
