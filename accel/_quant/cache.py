"""Helpers that treat plain and quantised caches alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .formats import FP8_FORMATS, Encoding
from .kv import QuantizedKV, assemble, own_encoding

Cache = Tensor | QuantizedKV


def parts_of(cache: Cache) -> tuple[Tensor, Tensor | None, str | None]:
    """The data, scales and format. `from_parts` is the inverse."""
    if isinstance(cache, QuantizedKV):
        return cache._data, cache._scales, cache._format
    return cache, None, None


def data_of(cache: Cache) -> Tensor:
    return cache._data if isinstance(cache, QuantizedKV) else cache


def format_of(cache: Cache | None) -> str | None:
    return cache._format if isinstance(cache, QuantizedKV) else None


def from_parts(data: Tensor, scales: Tensor | None, format: str | None) -> Cache:
    return data if format is None else assemble(data, scales, format)


def normalised(cache: Cache) -> Cache:
    """Wraps a bare fp8 tensor as a quantised cache with no scales."""
    if isinstance(cache, Tensor) and cache.dtype in FP8_FORMATS:
        return assemble(cache, None, FP8_FORMATS[cache.dtype])
    return cache


def encoding_of(cache: Cache) -> Encoding | None:
    cache = normalised(cache)
    return own_encoding(cache) if isinstance(cache, QuantizedKV) else None


def rearranged(cache: Cache, change: Callable[..., Tensor], *arguments: Any) -> Cache:
    """Applies a function that only moves or zeroes tokens, to codes and scales alike.

    torch.compile keeps a slice symbolic as one of the `arguments`, but not in a closure.
    """
    cache = normalised(cache)
    if isinstance(cache, Tensor):
        return change(cache, *arguments)
    data, scales = cache._data, cache._scales
    if scales is not None and scales.dim() > 1:
        scales = change(scales, *arguments)
    codes = change(data.view(torch.uint8), *arguments)  # Few of torch's kernels take fp8.
    return assemble(codes.view(data.dtype), scales, cache._format)
