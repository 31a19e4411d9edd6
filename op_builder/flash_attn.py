"""The attention op for prefill and training, and its builder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from accel._checks import FLOATS, check_shape, check_tensor
from accel._workload import Workload
from accel.op_builder import flash_checks, flash_jobs
from accel.op_builder.backends import ATTENTION
from accel.op_builder.builder import Check, Job, OpBuilder, kernel_files
from accel.op_builder.splitk_attn import AttentionOp


class FlashAttentionOp(AttentionOp):
    # Megatron-DeepSpeed would prefer an attribute named flash_attn_func, so there must be none.
    def flash_attn_func_v2(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """DeepSpeed's call: tensors are `[B, H, S, D]`, and a causal mask is aligned top left."""
        for name, x in (("q", q), ("k", k), ("v", v)):
            check_tensor(name, x, FLOATS, q)
            check_shape(name, x, ("batch", None), ("heads", None), ("tokens", None), ("dim", None))
        options = {
            "dropout_p": dropout_p,
            "scale": softmax_scale,
            "causal": is_causal,
            "align": "top_left",
        }
        out: Tensor = self._attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), options)
        return out.transpose(1, 2)


class FlashAttentionBuilder(OpBuilder):
    NAME = "flash_attn"
    BUILD_VAR = "ACCEL_BUILD_FLASH_ATTN"
    _OTHER_BUILD_VARS = ("DS_BUILD_FlashAttention",)

    def sources(self) -> list[str]:
        return kernel_files(
            "flash.py", "flash_backward.py", "flash_jvp.py", "flash_tiles.py", "flash_reads.py",
            "dropout.py", "addressing.py", "scores.py", "softmax.py", "keys.py", "values.py",
            "codes.py", "scales.py",
        )  # fmt: skip

    def create(self) -> FlashAttentionOp:
        return FlashAttentionOp()

    def backends(self) -> Mapping[str, Sequence[str]]:
        return {backend.name: backend.unavailable(self.device) for backend in ATTENTION.backends}

    def jobs(self) -> list[Job]:
        return flash_jobs.for_models(())

    def _model_jobs(self, model: Workload) -> list[Job]:
        return flash_jobs.for_models([model])

    def _coverage_jobs(self) -> list[Job]:
        return flash_jobs.for_coverage()

    def checks(self) -> list[Check]:
        return flash_checks.checks()
