"""xformers' split-K op, whose settings become `accel.attention` options, and its merges."""

from __future__ import annotations

import functools
import math
import warnings
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ._bias import PagedKeys, Sequences
from ._lowering import attend, check_packing
from ._merge import merge_attentions_varargs, merge_attentions_varargs_backward
from ._merge import merge_into as merge_attentions
from .common import AttentionFwOpBase, Context, Inputs

__all__ = [
    "FwOp",
    "FwOp_Map",
    "FwOp_S1",
    "FwOp_S2",
    "FwOp_S4",
    "FwOp_S8",
    "FwOp_S16",
    "FwOp_S32",
    "FwOp_S64",
    "FwOp_S128",
    "Inputs",
    "InputsFp8",
    "merge_attentions",
    "merge_attentions_varargs",
    "merge_attentions_varargs_backward",
]

_CALL_SETTINGS = ("NAME", "NUM_GROUPS", "SPLIT_K", "SPLIT_K_EARLY_EXIT")
_TILE_SETTINGS = ("AUTOTUNE", "BLOCK_M", "BLOCK_N", "MAX_BLOCK_M", "NUM_STAGES", "NUM_WARPS")
_PROGRAMS_TO_FILL_A_GPU, _FEWEST_KEYS_IN_A_SPLIT, _MOST_SPLITS = 512, 128, 64


@dataclass
class InputsFp8(Inputs):
    """fp8 K and V packed in int32. Scales are int32 `[B, M, (G,) H]`: an fp16 scale and shift."""

    k_fp8_scale_shift: Tensor | None = None
    v_fp8_scale_shift: Tensor | None = None

    def _scale_words(self) -> tuple[Tensor | None, Tensor | None]:
        return self.k_fp8_scale_shift, self.v_fp8_scale_shift


class FwOp(AttentionFwOpBase):
    """The split-K forward op. Configure it by subclassing, or with `get_operator`."""

    NAME = "triton_splitKF"
    SUPPORTS_DROPOUT = False

    SPLIT_K: ClassVar[int | None] = None
    NUM_GROUPS: ClassVar[int] = 1  # Scale groups in each row of an int4 cache.
    NUM_GROUPS_VALUES: ClassVar[list[int]] = [1, 2, 4, 8]
    SPLIT_K_EARLY_EXIT: ClassVar[bool] = False  # No effect: empty splits cost accel nothing.

    # Tile settings of xformers' kernel. accel ignores them, and warns if a subclass changes one.
    AUTOTUNE: ClassVar[bool] = False
    BLOCK_M: ClassVar[int] = 16
    BLOCK_N: ClassVar[int] = 64
    MAX_BLOCK_M: ClassVar[int] = 32
    NUM_STAGES: ClassVar[int] = 1
    NUM_WARPS: ClassVar[int] = 2

    _has_own_split_k: ClassVar[bool] = False
    _takes_every_call = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = vars(cls)
        bases = [base for base in cls.__mro__ if base not in FwOp.__mro__]
        overridden = {name for base in bases for name in vars(base) if not name.startswith("_")}
        cls._has_own_split_k = "get_split_k" in overridden
        cls._takes_every_call = overridden <= {*_CALL_SETTINGS, *_TILE_SETTINGS}
        changed = [n for n in _TILE_SETTINGS if n in own and own[n] != getattr(FwOp, n)]
        if changed:
            warnings.warn(
                f"{', '.join(changed)}: no effect, since accel takes its tiles from a tuning "
                "table. `accel tune` measures one for this card",
                stacklevel=2,
            )

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        reasons = super().not_supported_reasons(d)
        if cls.NUM_GROUPS not in cls.NUM_GROUPS_VALUES:
            reasons.append(f"NUM_GROUPS: expected 1, 2, 4 or 8, got {cls.NUM_GROUPS}")
        if cls.SPLIT_K is not None and cls.SPLIT_K < 1:
            reasons.append(f"SPLIT_K: expected None or at least 1, got {cls.SPLIT_K}")
        if not reasons:
            try:
                check_packing(d, cls.NUM_GROUPS)
            except ValueError as error:
                reasons.append(str(error))
        return reasons

    @classmethod
    def get_split_k(
        cls, B: int, G: int, H: int, Mk: int, Mq: int, page_size: int, is_paged: bool = False
    ) -> int:
        """A reasonable `SPLIT_K` for these sizes.

        Attention calls only a subclass's override. Otherwise the kernel splits by the true lengths.
        """
        programs = max(B * G * H * ((Mq + 15) // 16), 1)
        keys = max(_FEWEST_KEYS_IN_A_SPLIT, page_size if is_paged else 0)
        return max(min(_PROGRAMS_TO_FILL_A_GPU // programs, Mk // keys, _MOST_SPLITS), 1)

    @classmethod
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[Tensor, Context | None]:
        splits = cls.SPLIT_K
        if splits is None and cls._has_own_split_k:
            splits = cls.get_split_k(*_split_k_arguments(inp))
        return attend(inp, needs_gradient, cls.NUM_GROUPS, splits)

    @classmethod
    def get_operator(
        cls,
        splitk: int,
        *,
        block_m: int | None = None,
        block_n: int | None = None,
        num_warps: int | None = None,
        num_stages: int | None = None,
        split_k_early_exit: bool | None = None,
    ) -> type[FwOp]:
        """A subclass with the given settings. Equal settings return the same class."""
        base: type = cls
        splits = {"SPLIT_K": splitk, "SPLIT_K_EARLY_EXIT": split_k_early_exit}
        tiles = {"BLOCK_M": block_m, "BLOCK_N": block_n}
        return _subclass(base, **splits, **tiles, NUM_WARPS=num_warps, NUM_STAGES=num_stages)


@functools.cache
def _subclass(base: type, **settings: int | None) -> type[FwOp]:
    given = {name: value for name, value in settings.items() if value is not None}
    splits = settings["SPLIT_K"]
    return type(f"FwOp_S{splits}", (base,), {"NAME": f"triton_splitK{splits}", **given})


def _split_k_arguments(inp: Inputs) -> tuple[int, int, int, int, int, int, bool]:
    """The arguments of `get_split_k`. As in xformers, H counts a group's distinct KV heads."""
    key, bias = inp.key, inp.attn_bias
    batch, queries, keys = key.shape[0], inp.query.shape[1], key.shape[1]
    groups = math.prod(key.shape[2:-2])
    heads = key.shape[-2] if key.dim() > 3 and key.stride(-2) else 1
    if isinstance(bias, Sequences):
        batch = bias.q_seqinfo.seqstart.shape[0] - 1
        queries, keys = bias.q_seqinfo.max_seqlen, bias.k_seqinfo.max_seqlen
    if isinstance(bias, PagedKeys):
        keys = bias.block_tables.shape[1] * bias.page_size
        return batch, groups, heads, keys, queries, bias.page_size, True
    return batch, groups, heads, keys, queries, 0, False


FwOp_Map = {n: FwOp.get_operator(n) for n in (1, 2, 4, 8, 16, 32, 48, 64, 72, 80, 96, 112, 128)}
FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = (
    FwOp_Map[2**power] for power in range(8)
)
