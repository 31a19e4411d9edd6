"""The processor: its name, and the instruction set that the C++ kernels are built for."""

import functools
import platform
from collections.abc import Collection
from typing import NamedTuple

from . import env


class InstructionSet(NamedTuple):
    name: str
    machines: tuple[str, ...]
    features: tuple[str, ...] = ()
    """Named alike by py-cpuinfo and by the compilers' `-m` options."""

    @property
    def cxx_args(self) -> list[str]:
        # The baseline overrides any wider one that the compiler assumes by default.
        baseline = ["-march=x86-64"] * (self.machines == _X86)
        return [*baseline, *(f"-m{feature}" for feature in self.features)]

    def __str__(self) -> str:
        return self.name


_X86, _AVX2 = ("x86_64", "amd64"), ("avx2", "fma", "f16c")
AVX512 = InstructionSet("avx512", _X86, (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"))
AVX2 = InstructionSet("avx2", _X86, _AVX2)
NEON = InstructionSet("neon", ("aarch64", "arm64"))
INSTRUCTION_SETS = AVX512, AVX2, NEON


@functools.cache
def brand() -> str:
    import cpuinfo  # The query takes about a second, so its answer is cached.

    info = cpuinfo.get_cpu_info()
    return str(info.get("brand_raw") or info.get("arch_string_raw", ""))


def _features() -> Collection[str]:
    from cpuinfo import cpuinfo

    # Linux lists the features that it has enabled, which spares every process the full query.
    info = cpuinfo._get_cpu_info_from_proc_cpuinfo() or cpuinfo.get_cpu_info()
    return set(info.get("flags", ()))


@functools.cache
def instruction_set() -> InstructionSet | None:
    """The widest one that this processor has, or None if the kernels suit none."""
    for each in INSTRUCTION_SETS:
        if platform.machine().lower() not in each.machines or (each is AVX512 and env.no_avx512()):
            continue
        if not each.features or set(each.features) <= set(_features()):
            return each
    return None
