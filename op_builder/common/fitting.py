"""Compiles a kernel to fit its card: shared memory, and for an estimated row also registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, TypeVar

import torch

from accel._platform.device import Device, capabilities
from accel._tuning.config import Config
from accel._tuning.table import Row
from .errors import BackendError

if TYPE_CHECKING:
    from accel.kernels.runtime.kernel import Kernel
    from accel.kernels.runtime.usage import Usage

_BUSY_WARPS = 8  # Two for each scheduler of a compute unit, so that one hides the other's waits.


class _Lowered(Protocol):
    kernel: Kernel


Lowered = TypeVar("Lowered", bound=_Lowered)


def fitted(
    lower: Callable[[Config], Lowered],
    configs: Sequence[Config],
    device: Device,
    torch_device: torch.device,
) -> Lowered:
    """Compiles `configs` in turn, until one has no spill in its loop and keeps a compute unit busy.

    If none does, the one that spills least is taken. A lone config was measured or chosen by the
    caller, so only shared memory can change it.
    """
    if len(configs) == 1:
        return lower(_within_shared_memory(lower, configs[0], device, torch_device))
    attempts: list[tuple[tuple[int, bool], Config]] = []
    for planned in configs:
        try:
            config = _within_shared_memory(lower, planned, device, torch_device)
            usage = lower(config).kernel.usage(device, torch_device)
        except Exception:  # Compilers and drivers raise many types.
            if not attempts:
                raise
            break  # An earlier setting works, if slowly.
        programs = min(
            config.programs_per_unit, _resident_programs(usage, config.num_warps, device)
        )
        is_idle = programs < config.programs_per_unit and programs * config.num_warps < _BUSY_WARPS
        cost = usage.loop_spills, is_idle
        attempts.append((cost, replace(config, programs_per_unit=programs)))
        if not any(cost):
            break
    return lower(min(attempts, key=lambda attempt: attempt[0])[1])


def _within_shared_memory(
    lower: Callable[[Config], Lowered], config: Config, device: Device, torch_device: torch.device
) -> Config:
    candidate: Config | None = config
    while candidate is not None:
        if lower(candidate).kernel.fits(device, torch_device):
            return candidate
        candidate = candidate.smaller()
    raise BackendError(f"no tile fits in {device.shared_memory} bytes of shared memory")


def _resident_programs(usage: Usage, warps: int, device: Device) -> int:
    """How many programs a compute unit can hold at once. Any more would run after the others."""
    registers = -(-usage.registers // 8) * 8 * warps * device.warp_size  # Allotted in eights.
    by_registers = capabilities(device).unit_registers // max(registers, 1)
    return max(1, min(by_registers, device.shared_memory // max(usage.shared, 1)))


def adaptation(used: Config, row: Row) -> list[str]:
    note = f"to fit registers and shared memory, the row's {row.config} was adapted"
    return [note] * (used != row.config)
