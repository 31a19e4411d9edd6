"""A hardware abstraction layer for PyTorch, with fast attention on whatever device is at hand."""

from accel import distributed
from accel._accelerator import Accelerator
from accel._device import Device
from accel._functional import attention, explain, merge
from accel._get_accelerator import get_accelerator
from accel._kv_cache import append_kv, empty_kv, quantize_kv
from accel._matmul import MXLinear, quantize_mx, scaled_matmul
from accel._mx import QuantizedMX
from accel._quantized import QuantizedKV
from accel.op_builder.backend import BackendError, FallbackWarning, Plan
from accel.op_builder.builder import Check, Job, OpBuilder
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
    "get_accelerator",
    "merge",
    "quantize_kv",
    "quantize_mx",
    "scaled_matmul",
]
