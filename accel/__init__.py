"""A hardware abstraction layer for PyTorch, with fast attention on whatever device is at hand."""

from accel import distributed
from accel._accelerators.base import Accelerator
from accel._accelerators.lookup import get_accelerator
from accel._api.attention import attention, explain, merge
from accel._api.kv_cache import append_kv, empty_kv, quantize_kv
from accel._api.layers import MXLinear
from accel._api.matmul import grouped_matmul, quantize_mx, scaled_matmul
from accel._calls.prefixes import find_prefixes
from accel._platform.device import Device
from accel._quant.kv import QuantizedKV
from accel._quant.mx import QuantizedMX
from accel.op_builder.attention.backends.base import Plan
from accel.op_builder.builder import OpBuilder
from accel.op_builder.common.errors import BackendError, FallbackWarning
from accel.op_builder.common.hooks import Check, Job
from accel.op_builder.flash_attn import FlashAttentionBuilder
from accel.op_builder.kv_cache import KVCacheBuilder
from accel.op_builder.scaled_matmul import ScaledMatmulBuilder
from accel.op_builder.splitk_attn import SplitKAttentionBuilder

__version__ = "0.1.0"

__all__ = [
    "Accelerator",
    "BackendError",
    "Check",
    "Device",
    "FallbackWarning",
    "FlashAttentionBuilder",
    "Job",
    "KVCacheBuilder",
    "MXLinear",
    "OpBuilder",
    "Plan",
    "QuantizedKV",
    "QuantizedMX",
    "ScaledMatmulBuilder",
    "SplitKAttentionBuilder",
    "append_kv",
    "attention",
    "distributed",
    "empty_kv",
    "explain",
    "find_prefixes",
    "get_accelerator",
    "grouped_matmul",
    "merge",
    "quantize_kv",
    "quantize_mx",
    "scaled_matmul",
]
