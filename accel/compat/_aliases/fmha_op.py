"""What `xformers.ops.fmha.flash` and `cutlass` hold. accel's kernels stand in for both."""

from torch import Tensor

from accel.compat.xformers._lowering import attend
from accel.compat.xformers.common import AttentionFwOpBase, Context, Inputs

__all__ = ["BwOp", "FwOp"]


class FwOp(AttentionFwOpBase):
    """The same as `op=None`."""

    NAME = "accelF"
    _takes_every_call = True

    @classmethod
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[Tensor, Context | None]:
        return attend(inp, needs_gradient)


BwOp = None  # accel chooses the backward kernel, which is what None asks for.
