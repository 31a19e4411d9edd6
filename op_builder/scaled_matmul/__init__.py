"""The builder of the op that quantises to MXFP and multiplies by it."""

from accel.kernels.native import library
from ..builder import BuiltInBuilder
from . import checks, jobs, tune
from .op import ScaledMatmulOp


class ScaledMatmulBuilder(BuiltInBuilder):
    NAME = "scaled_matmul"
    _KERNEL_FILES = "matmul/**/*", "hopper/matmul/*", "hopper/rings", "append/*"
    _LIBRARY = library.MATMUL
    _JOBS, _CHECKS = jobs, checks
    _tuning_tasks = staticmethod(tune.tasks)

    def create(self) -> ScaledMatmulOp:
        return ScaledMatmulOp()

    def _model_jobs(self, model: object) -> None:
        """No jobs depend on a model: its attention shape says nothing about its weights."""
