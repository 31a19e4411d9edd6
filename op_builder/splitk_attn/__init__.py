"""The builder of the attention op for decoding."""

from accel.kernels.native import library
from ..attention.dispatch import ATTENTION
from ..attention.op import AttentionOp
from ..builder import BuiltInBuilder
from . import checks, jobs, tune


class SplitKAttentionBuilder(BuiltInBuilder):
    NAME = "splitk_attn"
    _BACKENDS = tuple(ATTENTION.backends)
    _KERNEL_FILES = "splitk/*", "attention/*"
    _LIBRARY = library.ATTENTION
    _JOBS, _CHECKS = jobs, checks
    _tuning_tasks = staticmethod(tune.tasks)

    def create(self) -> AttentionOp:
        return AttentionOp()
