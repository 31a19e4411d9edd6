"""Compiles the C++ kernels for each named instruction set, and fails on a warning."""

import argparse
import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from accel._cli.pool import default_workers
from accel._platform import cpu
from accel.kernels.native.library import APPEND, ATTENTION, MATMUL, Library


def main() -> None:
    known = {each.name: each for each in cpu.INSTRUCTION_SETS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compiler", help="a command, with any options")
    parser.add_argument("instructions", nargs="+", choices=known)
    arguments = parser.parse_args()

    def compile_(job: tuple[Library, str]) -> str:
        library, name = job
        with tempfile.TemporaryDirectory() as folder:
            flags = [*library.cxx_args(known[name]), "-Werror"]
            library.compile(arguments.compiler.split(), flags, Path(folder, "library.so"))
        return f"{arguments.compiler}: {library.name}.cpp for {name}: no warnings"

    with ThreadPoolExecutor(default_workers()) as pool:
        jobs = itertools.product((ATTENTION, APPEND, MATMUL), arguments.instructions)
        print(*pool.map(compile_, jobs), sep="\n")


if __name__ == "__main__":
    main()
