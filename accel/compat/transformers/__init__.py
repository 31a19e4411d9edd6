"""Hugging Face transformers: `attn_implementation="accel"`, a quantised cache, and MXFP models."""

from ._cache import QuantizedKVCache
from ._register import register
from ._weights.convert import quantize_model
from ._weights.load import load_mx

__all__ = ["QuantizedKVCache", "load_mx", "quantize_model", "register"]
