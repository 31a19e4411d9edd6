"""Gluon's names, which move between Triton releases, and the layouts that the kernels use."""

from typing import Any, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _either(owner: Any, new: str, old: str) -> Any:
    return getattr(owner, new, None) or getattr(owner, old)


tma_load = _either(tma, "async_load", "async_copy_global_to_shared")
tma_store = _either(tma, "async_store", "async_copy_shared_to_global")
copy_async = _either(async_copy, "async_load", "async_copy_global_to_shared")
barrier = _either(gl, "barrier", "thread_barrier")
reinterpret = _either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
Shared: TypeAlias = gl.shared_memory_descriptor


@gluon.constexpr_function
def swizzled(width: int, dtype: Any, rank: int = 2) -> Any:
    """Shared memory as TMA writes it and wgmma reads it: in strips of at most 128 bytes."""
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(128, width * bits // 8), bits, rank)


@gluon.constexpr_function
def strip_width(width: int, dtype: Any) -> int:
    return int(min(width, 1024 // dtype.primitive_bitwidth))


@gluon.constexpr_function
def accumulator_layout(width: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def quad_layout() -> Any:
    """An accumulator's rows, with a column for each of the four threads that share a row."""
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, [[16, 0], [32, 0]], [], [64, 4])


@gluon.constexpr_function
def load_layout(width: int) -> Any:
    """An accumulator's rows, with 8 adjacent columns in each thread, for loads of 16 bytes."""
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    registers, lanes = [*columns[:3], [8, 0], *columns[5:]], [*columns[3:5], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.constexpr_function
def vector_layout(each: int, warps: int) -> Any:
    return gl.BlockedLayout([each], [32], [warps], [0])


@gluon.constexpr_function
def row_layout(width: int, each: int, warps: int) -> Any:
    """Each thread has `each` adjacent elements of a row, and a warp has whole rows."""
    threads = min(32, width // each)
    return gl.BlockedLayout([1, each], [32 // threads, threads], [warps, 1], [1, 0])
