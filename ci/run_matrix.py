"""Runs each lane (CI job) of ci/matrix.json that this machine can, in the lane's environment."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ci.environment import ROOT, Unavailable, prepare

MATRIX = json.loads(Path(__file__).with_name("matrix.json").read_text())
LANES = ROOT / ".lanes"


def _ask(python: Path, code: str) -> str:
    return subprocess.check_output([python, "-c", code], cwd=ROOT, text=True).strip()


def run_lane(lane: Mapping[str, Any]) -> tuple[str, str]:
    """The lane's outcome, and a detail: the package versions, or why the lane did not pass."""
    try:
        if missing := [name for name in lane.get("programs", ()) if not shutil.which(name)]:
            raise Unavailable(f"needs {', '.join(missing)}")
        python = prepare(LANES / lane["environment"], MATRIX["environments"][lane["environment"]])
        if "accelerator" in lane:
            found = _ask(python, "import accel; print(accel.get_accelerator().name)")
            if found != lane["accelerator"]:
                raise Unavailable(f"needs a {lane['accelerator']} GPU")
        versions = _ask(python, "from accel._cli.report import versions_line as v; print(v())")
        for command in lane["commands"]:
            print(f"{lane['name']}: {command}", flush=True)
            variables = os.environ | lane.get("variables", {})
            subprocess.run(
                [python, "-m", *shlex.split(command)], cwd=ROOT, env=variables, check=True
            )
    except Unavailable as reason:
        return "not run", str(reason)
    except subprocess.CalledProcessError as failure:
        return "FAILED", shlex.join(map(str, failure.cmd[1:]))
    return "passed", versions.partition(", ")[2]


def main() -> int:
    lanes = {lane["name"]: lane for lane in MATRIX["lanes"]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lanes", nargs="*", help=f"any of {', '.join(lanes)}; these must then run")
    parser.add_argument("--quick", action="store_true", help="the quick lanes, which must then run")
    arguments = parser.parse_args()
    if unknown := set(arguments.lanes) - set(lanes):
        parser.error(f"no such lane: {', '.join(unknown)}")
    quick = [name for name, lane in lanes.items() if arguments.quick and lane.get("quick")]
    required = list(dict.fromkeys([*arguments.lanes, *quick]))

    rows, is_green = [], True
    for name in required or lanes:
        start = time.monotonic()
        outcome, detail = run_lane(lanes[name])
        is_green &= outcome == "passed" or (outcome == "not run" and not required)
        seconds = time.monotonic() - start
        rows.append(f"| {name} | {lanes[name]['kind']} | {outcome} | {seconds:.0f} | {detail} |")
    print("\n| lane | kind | outcome | seconds | with |\n|---|---|---|---|---|", *rows, sep="\n")
    return int(not is_green)


if __name__ == "__main__":
    sys.exit(main())
