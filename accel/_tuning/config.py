"""The settings that one row of a tuning table gives a kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace

from accel._platform.vendor import Options

MIN_TILE = 16
WHOLE_HEAD = 1024


@dataclass(frozen=True)
class Config:
    block_m: int
    """The most query rows in a tile."""
    block_n: int
    """The keys in a tile."""
    num_warps: int
    num_stages: int
    programs_per_unit: int
    """The most programs to launch for each compute unit."""
    options: Options = ()
    """The vendor's compiler options, and the kernel's own flags."""
    block_k: int = WHOLE_HEAD
    """The most elements of the reduced axis (the head, or K) in one dot. Less saves registers."""

    def has(self, flag: str) -> bool:
        return (flag, True) in self.options

    def without(self, flag: str) -> Config:
        return replace(self, options=tuple(x for x in self.options if x[0] != flag))

    def smaller(self) -> Config | None:
        """The next setting to try when this one overflows shared memory."""
        if self.num_stages > 3:
            return replace(self, num_stages=3)
        if self.block_n > 2 * MIN_TILE:
            return replace(self, block_n=self.block_n // 2)
        if self.num_stages > 2:
            return replace(self, num_stages=2)
        if self.block_m > MIN_TILE:
            return replace(self, block_m=self.block_m // 2)
        if self.block_n > MIN_TILE:
            return replace(self, block_n=MIN_TILE)
        if self.num_stages > 1:
            return replace(self, num_stages=1)
        # Warps exchange their reductions through shared memory.
        return replace(self, num_warps=self.num_warps // 2) if self.num_warps > 2 else None

    def __str__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self.options)
        pieces = "" if self.block_k == WHOLE_HEAD else f"x{self.block_k}"
        return (
            f"{self.block_m}x{self.block_n}{pieces}, {self.num_warps} warps, "
            f"{self.num_stages} stages, {self.programs_per_unit} per compute unit{options}"
        )
