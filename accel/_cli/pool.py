"""Compiles kernels in worker processes, for parallelism and to survive a compiler's crash."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from accel._platform.device import Device
from accel.kernels.runtime.failures import root_cause
from accel.op_builder.common.hooks import Job

_MOST_WORKERS = 16  # Each worker holds its own copy of torch in memory.


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent process, and makes this worker exit when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()

    def exit_with_parent() -> None:
        if parent is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


@contextlib.contextmanager
def compilers(workers: int) -> Iterator[ProcessPoolExecutor]:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def compile_job(job: Job, device: Device) -> str | None:
    """Compiles the kernel into Triton's cache. Returns None, or the cause of a failure."""
    try:
        job.compile(device)
    except (Exception, SystemExit) as error:  # Not all of Triton's exceptions can be pickled.
        return root_cause(error)
    return None
