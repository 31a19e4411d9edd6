"""The split-K kernel as a backend."""

from __future__ import annotations

from typing import TYPE_CHECKING

from accel._device import TARGETS, Device
from accel._formats import FORMATS
from accel._problem import Problem, Spec
from accel._tuning.config import Config
from accel._tuning.lookup import find_row
from accel._tuning.table import SHAPES, Shape
from accel.kernels.arguments import MAX_BLOCK, MAX_LENGTH
from accel.kernels.splitk_grid import row_copies, wanted_rows
from accel.op_builder import triton_support
from accel.op_builder.backend import SHARED_FEATURES, Backend, BackendError, Plan

if TYPE_CHECKING:
    from accel.kernels.splitk_launch import SplitK

OP = "splitk_attn"
_MAX_HEAD_DIM = MAX_BLOCK + 64  # A block and a tail.

# The interpreter borrows a small card's schedule, so that tests on a CPU split and merge too.
_INTERPRETER = Device("cuda", "interpreter", "", 4, 32, TARGETS["sm90"].shared_memory)


def shape_of(spec: Spec) -> Shape:
    def bucket(key: str, size: int) -> tuple[str, int]:
        choices = list(SHAPES[OP][key])
        return key, next((choice for choice in choices if choice >= size), choices[-1])

    bits = 8 * spec.dtype.itemsize
    if bits == 16 and spec.k_encoding is not None and spec.v_encoding is not None:
        bits = max(FORMATS[encoding.format].bits for encoding in (spec.k_encoding, spec.v_encoding))
    return (
        ("cache", f"{bits}-bit"),
        bucket("head_dim", max(spec.head_dim, spec.value_dim)),
        bucket("rows", wanted_rows(spec) * row_copies(spec)),
        ("paged", spec.page_size > 0),
    )


def head_size_faults(head_dim: int, value_dim: int) -> list[str]:
    if head_dim <= _MAX_HEAD_DIM and value_dim <= MAX_BLOCK:
        return []
    return [f"does not support head sizes over {_MAX_HEAD_DIM}, or {MAX_BLOCK} for V"]


def fitted(problem: Problem, spec: Spec, device: Device, config: Config) -> SplitK:
    """Compiles the kernel, shrinking `config` until it fits the device's shared memory."""
    from accel.kernels.splitk_launch import SplitK

    candidate: Config | None = config
    while candidate is not None:
        launch = SplitK(problem, spec, device, candidate)
        if launch.kernel.fits(device, problem.q.device):
            return launch
        candidate = candidate.smaller()
    raise BackendError(f"no tile fits in {device.shared_memory} bytes of shared memory")


class TritonBackend(Backend):
    name = "triton"
    features = SHARED_FEATURES

    def unavailable(self, device: Device) -> list[str]:
        return triton_support.unavailable(device)

    def why_not(self, spec: Spec, device: Device) -> list[str]:
        reasons = super().why_not(spec, device) + triton_support.unsupported_dtype(spec.dtype)
        reasons += head_size_faults(spec.head_dim, spec.value_dim)
        if max(spec.slots, spec.queries * spec.group, spec.batch) >= MAX_LENGTH:
            reasons.append(f"does not support {MAX_LENGTH} or more keys, query rows or sequences")
        return reasons

    def plan(self, problem: Problem, spec: Spec, device: Device) -> Plan:
        device = _INTERPRETER if device.vendor == "cpu" else device
        row = find_row(device, OP, shape_of(spec))
        try:
            launch = fitted(problem, spec, device, row.config)
            run = launch.bind()
        except BackendError:
            raise
        except Exception as error:  # Compilers and drivers raise many types.
            raise BackendError(triton_support.build_failure(error)) from error

        notes = [f"{launch.grid.lanes} lanes for each of {spec.kv_heads} KV heads"]
        if launch.variant.v_in_k:
            notes.append("V is the start of K, and is read with it")
        if launch.config != row.config:
            notes.append(f"to fit registers and shared memory, the row's {row.config} was adapted")
        return Plan(self.name, run, {}, launch.config, row, 4 * launch.scratch_floats, notes)
