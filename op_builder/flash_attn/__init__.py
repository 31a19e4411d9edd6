"""The builder of the attention op for prefill and training."""

from accel.kernels.native import library
from ..attention.dispatch import ATTENTION
from ..builder import BuiltInBuilder
from . import checks, jobs, tune
from .op import FlashAttentionOp


class FlashAttentionBuilder(BuiltInBuilder):
    NAME = "flash_attn"
    _OTHER_BUILD_VARS = ("DS_BUILD_FlashAttention",)
    _BACKENDS = tuple(ATTENTION.backends)
    _KERNEL_FILES = "flash/*", "hopper/*", "hopper/derivatives/*", "attention/*"
    _LIBRARY = library.ATTENTION
    _JOBS, _CHECKS = jobs, checks
    _tuning_tasks = staticmethod(tune.tasks)

    def create(self) -> FlashAttentionOp:
        return FlashAttentionOp()
