"""The inputs of an attention call, and the base classes of an op."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from accel._common.checks import FLOATS
from accel._platform.vendors import GPU_TYPES
from ._bias import AttentionBias
from ._validate import validate
from .attn_bias import _KNOWN_BIASES

__all__ = ["AttentionFwOpBase", "AttentionOp", "AttentionOpBase", "Context", "Inputs"]


@dataclass
class Inputs:
    """The arguments of `memory_efficient_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Tensor | AttentionBias | None = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def scale_float(self) -> float:
        return 1 / math.sqrt(self.query.shape[-1]) if self.scale is None else self.scale

    @property
    def nbytes(self) -> int:
        """The total size of the storages behind query, key, value and any fp8 scales."""
        tensors = (self.query, self.key, self.value, *self._scale_words())
        return sum(x.untyped_storage().nbytes() for x in tensors if x is not None)

    def get_output_dtype(self) -> torch.dtype:
        if self.output_dtype is not None:
            return self.output_dtype
        dtype = self.query.dtype
        return torch.float32 if self.is_partial and dtype != torch.float64 else dtype

    def validate_inputs(self) -> None:
        validate(self.query, self.key, self.value, self.attn_bias, self.p, self.output_dtype)

    def _scale_words(self) -> tuple[Tensor | None, Tensor | None]:
        return None, None


@dataclass
class Context:
    """The results that a forward pass saves for the backward pass."""

    lse: Tensor
    out: Tensor
    # xformers' backward ops read these. accel has no such ops, and leaves the defaults.
    op_bw: type | None = None
    rng_state: Any = None
    qkv_share_storage: bool = False


class AttentionOpBase:
    """The inputs that an op supports: by default, all of accel's. A subclass may narrow them."""

    NAME: ClassVar[str]
    SUPPORTED_DEVICES: ClassVar[Collection[str]] = {"cpu", *GPU_TYPES}
    SUPPORTED_DTYPES: ClassVar[Collection[torch.dtype]] = set(FLOATS)
    SUPPORTED_MAX_K: ClassVar[float] = math.inf
    SUPPORTED_MIN_K: ClassVar[int] = 1
    SUPPORTED_ATTN_BIAS_TYPES: ClassVar[Collection[type]] = (type(None), Tensor, *_KNOWN_BIASES)
    CUDA_MINIMUM_COMPUTE_CAPABILITY: ClassVar[tuple[int, int]] = (0, 0)
    SUPPORTS_BMGHK: ClassVar[bool] = True
    SUPPORTS_CUSTOM_SCALE: ClassVar[bool] = True
    SUPPORTS_DIFFERENT_VALUE_EMBED: ClassVar[bool] = True
    SUPPORTS_DROPOUT: ClassVar[bool] = True
    SUPPORTS_OUTPUT_DTYPE: ClassVar[bool] = True
    SUPPORTS_PARTIAL: ClassVar[bool] = True
    VARLEN_LSE_PACKED: ClassVar[bool] = True

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)

    @classmethod
    def shape_not_supported_reasons(cls, Mq: int, Mkv: int, K: int, Kv: int) -> list[str]:
        least, most = cls.SUPPORTED_MIN_K, cls.SUPPORTED_MAX_K
        reasons = []
        if not (least <= K <= most and least <= Kv <= most):
            reasons.append(f"query, value: expected head sizes from {least} to {most}")
        if Kv != K and not cls.SUPPORTS_DIFFERENT_VALUE_EMBED:
            reasons.append("value: expected the head size of query")
        return reasons

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        try:
            validate(d.query, d.key, d.value, d.attn_bias, d.p, d.output_dtype)
        except (ValueError, NotImplementedError) as error:
            return [str(error)]
        query, dim = d.query, d.query.shape[-1]
        value_dim = dim if d.value.dtype == torch.int32 else d.value.shape[-1]
        bias_type = Tensor if isinstance(d.attn_bias, Tensor) else type(d.attn_bias)
        keeps_dtype = d.output_dtype is None or d.output_dtype == query.dtype
        needs = (
            ("query: its device", query.device.type in cls.SUPPORTED_DEVICES),
            ("query: its GPU", cls._takes_gpu_of(query)),
            ("query: its dtype", query.dtype in cls.SUPPORTED_DTYPES),
            ("query: BMGHK", cls.SUPPORTS_BMGHK or query.dim() < 5),
            ("attn_bias: its type", bias_type in cls.SUPPORTED_ATTN_BIAS_TYPES),
            ("p: dropout", cls.SUPPORTS_DROPOUT or d.p == 0),
            ("scale: a custom scale", cls.SUPPORTS_CUSTOM_SCALE or d.scale is None),
            ("output_dtype: a change", cls.SUPPORTS_OUTPUT_DTYPE or keeps_dtype),
            ("is_partial: partial attention", cls.SUPPORTS_PARTIAL or not d.is_partial),
        )
        reasons = cls.shape_not_supported_reasons(query.shape[1], d.key.shape[1], dim, value_dim)
        return reasons + [what + " is not supported" for what, is_met in needs if not is_met]

    @classmethod
    def _takes_gpu_of(cls, query: Tensor) -> bool:
        least = cls.CUDA_MINIMUM_COMPUTE_CAPABILITY
        if not least[0] or not query.is_cuda or torch.version.hip:
            return True
        return torch.cuda.get_device_capability(query.device) >= least


class AttentionFwOpBase(AttentionOpBase):
    """An op with a forward pass. `ERROR_ATOL` and `ERROR_RTOL` are xformers' own tolerances."""

    ERROR_ATOL: ClassVar[Mapping[torch.dtype, float]] = {
        torch.float32: 3e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2,
    }  # fmt: skip
    ERROR_RTOL: ClassVar[Mapping[torch.dtype, float]] = {
        torch.float32: 2e-5, torch.float16: 4e-4, torch.bfloat16: 5e-3,
    }  # fmt: skip

    # If the op supports every valid call without dropout, such calls skip `not_supported_reasons`.
    _takes_every_call: ClassVar[bool] = False

    @classmethod
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[Tensor, Context | None]:
        """The output, and with `needs_gradient` a context that holds the LSE."""
        raise NotImplementedError(f"op: {cls.__name__} has no apply")


AttentionOp = tuple[type[AttentionFwOpBase] | None, None]
