"""Synchronisation between the programs of a launch, and with the previous launch."""

import triton
import triton.language as tl


@triton.jit
def arrives_last(arrivals: tl.tensor, count: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Publishes this program's stores. True for the last of `count` callers, which sees all."""
    if C.await_stores is not None:
        WAIT: tl.constexpr = C.await_stores
        tl.inline_asm_elementwise(WAIT, "=s,~{memory}", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals, 1, sem="acq_rel", scope="gpu") == count - 1
    if C.acquires_by_barrier:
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
