"""What an attention backend is, and the plan that it makes for a call."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from accel._calls.attention import QUANTIZED, AttentionCall, AttentionSpec, Result
from accel._platform.device import Device
from accel._tuning.config import Config
from accel._tuning.table import Row
from accel.kernels.attention.arguments import Extras
from accel.kernels.runtime.sizes import MAX_LENGTH
from ...common.choice import unavailable

SHARED_FEATURES = frozenset(
    {
        "kv_lens", "kv_starts", "block_table", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q",
        "max_seqlen_k", "scale", "causal", "window", "align", "bias", "alibi_slopes", "softcap",
        "draft_mask", "draft_depths", "sinks", "return_lse", "num_splits", "batch_invariant",
        "prefixes", QUANTIZED,
    }
)  # fmt: skip


@dataclass(frozen=True)
class Plan:
    """How an attention call runs. Planning never reads a tensor's values."""

    backend: str
    _run: Callable[..., Result] = field(repr=False, compare=False)
    rejected: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Why each of the other backends does not serve the call."""
    tiles: Config | None = None
    table_row: Row | None = None
    scratch_bytes: int = 0
    notes: Sequence[str] = ()
    _takes_only_addresses: bool = field(default=False, repr=False, compare=False)
    """Whether `_run` reads only the addresses of q, k and v, and not their shapes or strides."""
    _takes_out: bool = field(default=False, repr=False, compare=False)
    """Whether `_run` takes, after the call, a contiguous and aligned tensor for the output."""
    _grow: Callable[..., Plan | None] | None = field(default=None, repr=False, compare=False)
    """Adapts the plan to another number of keys, or returns None. The arguments are the plan, the
    number of keys, k's strides, v's strides, and the bias's (shape, strides) or None."""

    def __str__(self) -> str:
        lines = [("backend", self.backend)]
        lines += [
            (x, str(y)) for x, y in (("tiles", self.tiles), ("table row", self.table_row)) if y
        ]
        lines += [("note", note) for note in self.notes]
        lines += [(f"not {name}", "; ".join(why)) for name, why in self.rejected.items()]
        return "\n".join(f"{label + ':':<15}{text}" for label, text in lines)


class Stage(NamedTuple):
    """The launches that serve one `Part` of a call, into results that the caller allocates."""

    run: Callable[[AttentionCall, Extras], None]
    tiles: Config
    table_row: Row | None
    scratch_bytes: int
    notes: list[str]


class Backend(abc.ABC):
    name: str
    features: Collection[str]
    """The supported features. A call that uses any other is refused, so no option is ignored."""

    def limits(self, spec: AttentionSpec) -> list[str]:
        """Why the call cannot be served on any device. `torch.compile` traces this method."""
        return [f"does not support {name}" for name in spec.features if name not in self.features]

    def why_not(self, spec: AttentionSpec, device: Device) -> list[str]:
        return unavailable(self.name, device) or self.limits(spec)

    def why_slower(self, call: AttentionCall, spec: AttentionSpec, device: Device) -> list[str]:
        """Why a later backend is faster for this call. Yielding to it is not a fall-back."""
        return []

    @abc.abstractmethod
    def plan(self, call: AttentionCall, spec: AttentionSpec, device: Device) -> Plan:
        """Raises BackendError for a failure that only an attempt reveals, such as a build error."""


def length_faults(spec: AttentionSpec) -> list[str]:
    is_too_long = max(spec.slots, spec.queries * spec.group, spec.batch) >= MAX_LENGTH
    return [f"does not support {MAX_LENGTH} or more keys, query rows or sequences"] * is_too_long


def usable(configs: Sequence[Config], spec: AttentionSpec) -> Sequence[Config]:
    """Spills can depend on the batch, and a batch-invariant call's tiles must not."""
    return configs[:1] if spec.uses("batch_invariant") else configs
