"""A wave's registers, and the memories that it can address."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .assembly import EXEC, NULL, SCC, Register

Array = NDArray[Any]

DWORD = 0xFFFFFFFF
POISON = 0x7FC07FC0
"""A NaN whether it is read as one fp32, or as two fp16 or bf16."""


class OutOfBounds(Exception):
    """An access that does not lie within one allocation."""


class Memory:
    """An address space. `allocations` holds the bytes at each base address."""

    def __init__(self, name: str, allocations: dict[int, Array]) -> None:
        self._name, self._allocations = name, allocations
        self.atomics = 0

    @classmethod
    def poisoned(cls, name: str, size: int) -> Memory:
        return cls(name, {0: np.full(size, 0xFF, np.uint8)})  # A NaN at every width.

    def read(self, addresses: Array, size: int) -> Array:
        """`[len(addresses), size]` bytes."""
        data, index = self._locate(addresses, size)
        return np.asarray(data[index])

    def write(self, addresses: Array, values: Array) -> None:
        data, index = self._locate(addresses, values.shape[1])
        data[index] = values

    def _locate(self, addresses: Array, size: int) -> tuple[Array, Array]:
        if not len(addresses):
            return np.empty(0, np.uint8), np.empty((0, size), np.intp)
        start, end = int(addresses.min()), int(addresses.max()) + size
        for base, data in self._allocations.items():
            if base <= start and end <= base + len(data):
                return data, (addresses - base)[:, None] + np.arange(size)
        raise OutOfBounds(f"{self._name} access to [{start:#x}, {end:#x}) is out of bounds")


class Wave:
    def __init__(self, size: int, memory: Memory, lds: Memory, scratch_bytes: int) -> None:
        self.size, self.memory, self.lds = size, memory, lds
        self.scratch = Memory.poisoned("scratch", size * scratch_bytes)
        self.sgprs = [POISON] * NULL + [0] * (SCC + 1 - NULL)
        self.vgprs: Array = np.full((512, size), POISON, np.uint32)
        """`[register, lane]`: the VGPRs, and then the AGPRs."""
        self.active: Array = np.ones(size, bool)
        """EXEC, with one element for each lane."""
        self.write_scalar(Register(False, EXEC, 2), (1 << size) - 1)
        self.pc = 0
        self.is_at_barrier = self.has_ended = False

    def write_scalar(self, register: Register, value: int) -> None:
        for i in range(register.dwords):
            self.sgprs[register.first + i] = (value >> 32 * i) & DWORD
        if register.first >= EXEC:
            self.active = self.lanes_of(self.sgprs[EXEC] | self.sgprs[EXEC + 1] << 32)

    def lanes_of(self, mask: int) -> Array:
        return _bits(mask)[: self.size]

    def mask_of(self, lanes: Array) -> int:
        """A condition as a scalar. Inactive lanes give 0."""
        packed = np.packbits(lanes & self.active, bitorder="little")
        return int.from_bytes(packed.tobytes(), "little")


Step = Callable[[Wave], None]
"""A decoded instruction."""


@functools.lru_cache(4096)
def _bits(mask: int) -> Array:
    octets = np.frombuffer(mask.to_bytes(8, "little"), np.uint8)
    return np.unpackbits(octets, bitorder="little").astype(bool)
