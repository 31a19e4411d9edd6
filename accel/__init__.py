"""A hardware abstraction layer for PyTorch, with fast attention on whatever device is at hand."""

from accel._accelerator import Accelerator
from accel._functional import attention, explain, merge
from accel._get_accelerator import get_accelerator
from accel.op_builder.backend import BackendError, FallbackWarning, Plan
from accel.op_builder.builder import OpBuilder
from accel.op_builder.splitk_attn import SplitKAttentionBuilder

__version__ = "0.1.0"

__all__ = [
    "Accelerator",
    "BackendError",
    "FallbackWarning",
    "OpBuilder",
    "Plan",
    "SplitKAttentionBuilder",
    "attention",
    "explain",
    "get_accelerator",
    "merge",
]
