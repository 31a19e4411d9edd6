"""The base class of the vendors. Other code asks for a capability, never for a vendor's name."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

Options = tuple[tuple[str, int | str | bool], ...]
"""The options of a tuning row, as (name, value) pairs."""


class Chip(NamedTuple):
    compute_units: int
    warp_size: int
    shared_memory: int


class Capabilities(NamedTuple):
    """What one architecture can do. The defaults are conservative."""

    why_no_triton: str | None = None
    compute_capability: tuple[int, int] = (0, 0)
    fp8: str | None = None
    """The e4m3 encoding that the hardware converts natively."""
    has_bf16: bool = True
    has_ptx: bool = False
    has_cudnn: bool = False
    has_mixed_bmm: bool = False
    """Whether `torch.bmm` multiplies bf16 operands into an fp32 result."""
    has_async_copy: bool = False
    """Whether Triton's pipeline loads tiles ahead into shared memory without using registers."""
    has_narrow_mma: bool = False
    """Whether a matrix instruction's result may have only 8 columns."""
    has_async_mma: bool = False
    """Whether matrix instructions read shared memory, and run beside other instructions."""
    has_tma: bool = False
    has_wgmma: bool = False
    """Whether the architecture has Hopper's warp-group matrix instructions."""
    keeps_subnormals: bool = False
    """Whether the matrix units are known to keep subnormal fp16 operands."""
    scaled_mma: tuple[str, str] | None = None
    """The block-scaled MMA instruction, if any: (compiler stage, regex to find in its output)."""
    await_stores: str | None = None
    """The instruction that waits for a warp's stores, where a barrier does not."""
    acquires_by_barrier: bool = False
    """Whether warps have caches of their own, which a barrier after an atomic must invalidate."""
    has_local_barriers: bool = False
    """Whether a barrier may order only shared memory, and not global memory."""
    thread_registers: int = 128
    """The most 32-bit registers that a thread may have."""
    unit_registers: int = 1 << 16
    """The 32-bit registers of a compute unit."""
    unit_bandwidth: int = 16
    """The memory bandwidth of the architecture's fastest card, in GB/s for each compute unit."""
    tile_copies: int = 1
    """How many times over a matrix product's operands lie in registers, across lanes and warps."""
    likely_options: tuple[Options, ...] = ((),)
    """The sets of options that the tuner tries, the likeliest first."""


class Vendor:
    """A GPU vendor overrides what differs. Devices of any other kind get these defaults."""

    name = device_type = "cpu"
    runtime = ""
    """The attribute of `torch.version` that is set in this vendor's builds."""
    communication_backend: str | None = None
    visibility_variable: str | None = None
    graph_class: str | None = None
    has_ipex = False
    has_default_stream = True
    always_has_bf16 = True
    """If True, bf16 support is known without probing the card, which would start its runtime."""
    targets: Mapping[str, Chip] = {}
    """One card of each architecture, for compiling where there is no GPU."""
    compiler_options: Mapping[str, Collection[Any]] = {}
    """The options that a tuning row may pass to Triton's compiler, with their allowed values."""
    kernel_flags: Collection[str] = ()
    """accel's own boolean kernel options that only this vendor's tuning rows may hold."""

    def is_torch_build(self) -> bool:
        """Whether `device_type` means this vendor's GPUs in the installed build of torch."""
        return True

    def probe(self, properties: Any) -> tuple[str, Chip]:
        """A card's architecture and size, from `get_device_properties`."""
        raise NotImplementedError

    def capabilities(self, arch: str) -> Capabilities:
        return Capabilities()

    def spelt_for(self, triton: tuple[int, ...], value: Any) -> Any:
        """The value of a row's compiler option, as this release of Triton spells it."""
        return value

    def canonical_arch(self, typed: str) -> str:
        """The key of `targets` that a user's lower-case spelling stands for."""
        return typed

    def triton_target(self, arch: str) -> tuple[str, int | str] | None:
        """Triton's backend and architecture, or None if compiling needs the card itself."""
        return None
