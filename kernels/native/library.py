"""Compiles a C++ kernel into the cache on first use, and loads it.

A library's file name holds a digest of its recipe (sources, flags and platform) and then a digest
of recipe and contents together. So a file that is stale, damaged or renamed is never loaded.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from accel._platform import cpu, env
from ..runtime.failures import KnownFailure

FOLDER = Path(__file__).resolve().parent
LDFLAGS = ("-shared",)
_CXX_ARGS = (
    "-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-math-errno",
    "-fno-trapping-math", "-Wall", "-Wextra",
)  # fmt: skip
_COMPILERS = "c++", "g++", "clang++"
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_FAILURES = KnownFailure, OSError, ValueError

Entry = Callable[[bytes, bytes, int, int], bool]
"""`accel_run` in runtime.h."""

_locks: dict[int, threading.Lock] = {}
"""By process, as a forked child must not wait for a thread that was left in its parent."""
_loaded: dict["Library", Entry | str] = {}
"""A string is the reason for a failure, which is not tried again."""


@dataclass(frozen=True)
class Library:
    name: str
    fuses_products: bool = True
    """Whether a * b + c may be rounded only once."""

    def __str__(self) -> str:
        return f"{self.name}.cpp for {cpu.instruction_set()}"

    def sources(self) -> list[Path]:
        """The file to compile, then every header that it includes."""
        paths = [FOLDER / f"{self.name}.cpp"]
        for path in paths:
            headers = (FOLDER / name for name in _INCLUDE.findall(path.read_text("utf-8")))
            paths += [header for header in headers if header not in paths]
        return paths

    def cxx_args(self, instructions: cpu.InstructionSet | None = None) -> list[str]:
        instructions = instructions or cpu.instruction_set()
        contract = f"-ffp-contract={'fast' if self.fuses_products else 'off'}"
        return [*_CXX_ARGS, contract, *(instructions.cxx_args if instructions else ())]

    def why_unbuildable(self) -> list[str]:
        """Why `load` would fail, as far as that is known without compiling."""
        if isinstance(failure := _loaded.get(self), str):
            return [failure]
        try:
            if not any(self._cached()):
                _compiler()
        except _FAILURES as error:
            return [_cause(error)]
        return []

    def load(self) -> Entry:
        """Raises KnownFailure with the cause."""
        if self not in _loaded:
            with _locks.setdefault(os.getpid(), threading.Lock()):
                if self not in _loaded:
                    _loaded[self] = self._load_or_explain()
        entry = _loaded[self]
        if isinstance(entry, str):
            raise KnownFailure(entry)
        return entry

    def compile(self, compiler: Sequence[str], cxx_args: Sequence[str], target: Path) -> None:
        command = [*compiler, *cxx_args, str(self.sources()[0]), *LDFLAGS, "-o", str(target)]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            lines = [line for line in done.stderr.splitlines() if line.strip()]
            causes = [line for line in lines if "error" in line] or lines
            cause = causes[0] if causes else f"exit status {done.returncode}"
            raise KnownFailure(f"{shlex.join(compiler)} could not build the C++ kernels: {cause}")

    def _recipe(self) -> str:
        parts = [sys.platform, platform.machine(), *self.cxx_args(), *LDFLAGS]
        parts += [word for word in env.cxx() if word.startswith("-")]
        parts += [path.read_text("utf-8") for path in self.sources()]
        return f"{self.name}-{_digest(repr(parts).encode())}"

    def _cached(self) -> Iterator[Path]:
        recipe = self._recipe()
        with contextlib.suppress(OSError):
            for path in sorted(env.cache_dir().glob(f"{recipe}-*.so")):
                if path.name == _file_name(recipe, path.read_bytes()):
                    yield path

    def _load_or_explain(self) -> Entry | str:
        try:
            for path in self._cached():
                with contextlib.suppress(OSError):  # Another machine's C++ runtime may be newer.
                    return _open(path)
            return _open(self._build())
        except _FAILURES as error:
            return _cause(error)

    def _build(self) -> Path:
        """Needs no lock between processes: a library appears whole, by a rename."""
        compiler, folder, recipe = _compiler(), env.cache_dir(), self._recipe()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix="building-", dir=folder)
        except OSError as error:
            fault = f"the cache {folder} cannot be written ({error.strerror})"
            raise KnownFailure(f"{fault}; set ACCEL_CACHE_DIR to another folder") from None
        with scratch:
            draft = Path(scratch.name, "library.so")
            self.compile(compiler, self.cxx_args(), draft)
            return draft.replace(folder / _file_name(recipe, draft.read_bytes()))


ATTENTION, MATMUL = Library("attention"), Library("matmul")
APPEND = Library("append", fuses_products=False)


@functools.cache
def torch_parallel() -> int | None:
    """The address of GOMP_parallel in the OpenMP library that torch uses, if there is one."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


def _compiler() -> list[str]:
    if named := env.cxx():
        if not shutil.which(named[0]):
            raise KnownFailure(f"CXX names {named[0]}, which was not found")
        return named
    for name in filter(shutil.which, _COMPILERS):
        return [name]
    raise KnownFailure("no C++ compiler was found; install g++ or clang++, or name one in CXX")


def _cause(error: Exception) -> str:
    is_known = isinstance(error, KnownFailure)
    return str(error) if is_known else f"the C++ kernels could not be built or loaded: {error}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _file_name(recipe: str, contents: bytes) -> str:
    return f"{recipe}-{_digest(recipe.encode() + contents)}.so"


def _open(path: Path) -> Entry:
    entry = ctypes.CDLL(str(path.absolute())).accel_run  # ctypes releases the GIL during a call.
    entry.argtypes = ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int
    entry.restype = ctypes.c_bool
    return entry
