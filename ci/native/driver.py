"""A pytest plug-in that sends every call of a C++ kernel to another process, through driver.cpp.

`pytest -p ci.native.driver --driver neon` thus runs the tests on an emulated Arm processor.
"""

import ctypes
import functools
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import pytest
from torch import Tensor

from accel._platform import cpu
from accel.kernels.native import abi
from accel.kernels.native.library import Library

_SOURCE = Path(__file__).with_suffix(".cpp")
_THREADS = 3


class Driver(NamedTuple):
    compiler: str
    instructions: cpu.InstructionSet | None = None
    emulator: Sequence[str] = ()


DRIVERS = {
    "neon": Driver("aarch64-linux-gnu-g++ -static", cpu.NEON, ["qemu-aarch64"]),
    "address": Driver("g++ -g -fsanitize=address,undefined -fno-sanitize-recover=all"),
    "thread": Driver("g++ -g -fsanitize=thread"),
    "clang": Driver("clang++"),
}


def _bytes_of(x: Tensor) -> Any:
    """A writable view of memory, from the tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    size = (last + 1) * x.element_size() if x.numel() else 0
    return numpy.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(x.data_ptr() or 1))


def _launch(command: Sequence[str], call: bytes, tensors: Sequence[Tensor]) -> None:
    views = [_bytes_of(x) for x in tensors]
    before = [view.copy() for view in views]
    blocks = [struct.pack("q", len(x)) + bytes(x) for x in (call, *before)]
    given = struct.pack("q", _THREADS) + b"".join(blocks)
    done = subprocess.run(command, input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    afters = numpy.split(numpy.frombuffer(done.stdout, "u1"), numpy.cumsum([len(x) for x in views]))
    for view, old, new in zip(views, before, afters, strict=False):
        view[new != old] = new[new != old]  # Two tensors may interleave in memory.


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--driver", choices=list(DRIVERS), required=True)


@pytest.fixture(scope="session", autouse=True)
def _driven(pytestconfig: pytest.Config) -> Iterator[None]:
    driver = DRIVERS[pytestconfig.getoption("driver")]

    @functools.cache
    def program(library: Library) -> str:
        target, sources = f"{folder}/{library.name}", [library.sources()[0], _SOURCE]
        flags = [*library.cxx_args(driver.instructions), "-pthread", "-o", target]
        subprocess.run([*driver.compiler.split(), *flags, *map(str, sources)], check=True)
        return target

    def launcher(library: Library, fields: object) -> abi.Launch:
        return functools.partial(_launch, [*driver.emulator, program(library)])

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(abi, "launcher", launcher)
        yield
    assert program.cache_info().currsize, "no test reached a C++ kernel"
