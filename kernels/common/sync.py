"""Synchronisation between the programs of a launch, and with the previous launch."""

from dataclasses import dataclass

import triton
import triton.language as tl

from accel._platform.device import Device, capabilities


@dataclass(frozen=True)
class Fences:
    """What orders a program's memory accesses around an atomic, besides a barrier before it."""

    await_stores: str | None = None
    acquires_by_barrier: bool = False
    threads: int = 0
    """If not 0, each of the program's this many threads must release and acquire for itself."""


def fences_of(device: Device, warps: int) -> Fences:
    arch = capabilities(device)
    threads = warps * device.warp_size * arch.has_local_barriers
    return Fences(arch.await_stores, arch.acquires_by_barrier, threads)


@triton.jit
def arrives_last(arrivals: tl.tensor, count: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Publishes this program's stores. True for the last of `count` callers, which sees all."""
    F: tl.constexpr = C.fences
    if F.await_stores is not None:
        WAIT: tl.constexpr = F.await_stores
        tl.inline_asm_elementwise(WAIT, "=s,~{memory}", [], tl.int32, is_pure=False, pack=1)
    if F.threads:
        by_each_thread = arrivals + tl.full([F.threads], 0, tl.int32)
        tl.atomic_add(by_each_thread, 0, sem="release", scope="gpu")
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals, 1, sem="acq_rel", scope="gpu") == count - 1
    if F.threads:
        tl.atomic_add(by_each_thread, 0, is_last, sem="acquire", scope="gpu")
    if F.acquires_by_barrier or F.threads:
        tl.debug_barrier()
    tl.store(arrivals, 0, is_last)  # Reset the counter for the next launch.
    return is_last


@triton.jit
def await_grid() -> None:
    """Programmatic dependent launch: waits for the previous kernel. Must precede every load."""
    # Triton 3.4's own wrapper for this instruction does not compile.
    ptx: tl.constexpr = "griddepcontrol.wait; // $0"
    tl.inline_asm_elementwise(ptx, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def release_grid() -> None:
    """Lets the next kernel start, and run as far as its `await_grid`."""
    ptx: tl.constexpr = "griddepcontrol.launch_dependents; // $0"
    tl.inline_asm_elementwise(ptx, "=r", [], tl.int32, is_pure=False, pack=1)
