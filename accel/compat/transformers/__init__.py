"""Hugging Face transformers: `attn_implementation="accel"`, and a quantised `Cache`."""

from accel.compat.transformers._cache import QuantizedKVCache
from accel.compat.transformers._register import register

__all__ = ["QuantizedKVCache", "register"]
