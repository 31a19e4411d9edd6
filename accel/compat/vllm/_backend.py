"""What the backend can serve. vLLM checks a configuration against this class at start-up."""

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf
from vllm.v1.kv_cache_interface import KVQuantMode

from accel.kernels.runtime.sizes import MAX_BLOCK
from ._impl import FP8_DTYPES, OWN_DTYPES, AccelImpl
from ._metadata import AccelMetadataBuilder
from ._register import NAME
from ._rows import OWN_ROWS


class AccelBackend(AttentionBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_DTYPES, *OWN_DTYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[AccelImpl]:
        return AccelImpl

    @staticmethod
    def get_builder_cls() -> type[AccelMetadataBuilder]:
        return AccelMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """Makes room for the scales of accel's own formats."""
        if spec.kv_quant_mode != KVQuantMode.CUSTOM:
            return spec
        rows = {rows.format.dtype: rows for rows in OWN_ROWS}[spec.dtype]
        size = rows.row_bytes(spec.head_size, spec.head_size_v)
        return dataclasses.replace(spec, state_content_bytes=size)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_BLOCK

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= MAX_BLOCK

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, **configuration: Any) -> list[str]:
        reasons: list[str] = super().validate_configuration(**configuration)
        if configuration.get("use_batch_invariant") and configuration.get("has_sliding_window"):
            # Tiles start at the first query's window, so the sums depend on how a prompt is cut.
            reasons.append("batch invariance not supported with a sliding window")
        return reasons
