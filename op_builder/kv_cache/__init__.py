"""The builder of the op that quantises and appends to KV caches."""

from accel.kernels.native import library
from ..builder import BuiltInBuilder
from . import checks, jobs
from .op import KVCacheOp


class KVCacheBuilder(BuiltInBuilder):
    NAME = "kv_cache"
    _KERNEL_FILES = ("append/*",)
    _LIBRARY = library.APPEND
    _JOBS, _CHECKS = jobs, checks

    def create(self) -> KVCacheOp:
        return KVCacheOp()
