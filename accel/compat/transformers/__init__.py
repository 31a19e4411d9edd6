"""Hugging Face transformers: `attn_implementation="accel"`, and a quantised `Cache`."""

from ._cache import QuantizedKVCache
from ._register import register

__all__ = ["QuantizedKVCache", "register"]
