"""The `accel` command."""

import argparse
import sys
from collections.abc import Sequence

import torch

import accel
from . import bench, build, report, run, selftest, tune

_COMMANDS = {
    "run": run, "report": report, "selftest": selftest, "bench": bench, "tune": tune, "build": build
}  # fmt: skip


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="accel", description=accel.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=accel.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.configure(command)
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except (ValueError, OSError, accel.BackendError, torch.OutOfMemoryError) as error:
        print(f"accel {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
