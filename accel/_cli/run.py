"""Run a Python program with accel standing in for flash-attn, xformers and torch's SDPA."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "accel run [-h] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT",
        help="a file, or a command of this environment such as torchrun, and then its arguments",
    )  # fmt: skip


def run(arguments: argparse.Namespace) -> int:
    command = _command(arguments.program, arguments.is_module)
    variables = os.environ | {"PYTHONPATH": _python_path()}
    if os.name != "posix":  # On Windows, exec would not wait for the program.
        return subprocess.call(command, env=variables)
    # The program becomes this process, so its signals and exit code need no passing on.
    os.execve(command[0], command, variables)


def _command(program: list[str], is_module: bool) -> list[str]:
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise ValueError("expected a script, or -m and a module")
    if is_module:
        return [sys.executable, "-m", *program]
    name, *rest = program
    if os.path.exists(name):
        return [sys.executable, "--", *program]
    if installed := shutil.which(name, path=sysconfig.get_path("scripts")):
        return [installed, *rest]
    raise ValueError(f"expected a file, or a command of this environment, got {name!r}")


def _python_path() -> str:
    """Leads with the folder whose `sitecustomize` installs the fronts in every Python process."""
    folders = [str(_PACKAGE / "compat" / "_startup"), os.environ.get("PYTHONPATH", "")]
    if Path(sys.path[0]).resolve() == _PACKAGE.parent:  # A checkout, perhaps not installed.
        folders.append(str(_PACKAGE.parent))
    return os.pathsep.join(filter(None, folders))
