"""Quantised caches by name, for building, tuning, checking and timing."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from accel._quant import codec
from accel._quant.allocate import DeviceLike, Scale, allocate
from accel._quant.cache import encoding_of
from accel._quant.formats import FORMATS
from accel._quant.kv import QuantizedKV

_DISTINCT_TOKENS = 4099


def _own(
    format: str, groups: int, scale: Scale, shape: Sequence[int], device: DeviceLike
) -> QuantizedKV:
    return allocate("shape", shape, format, groups, scale, device, torch.zeros)


def _engine(shape: Sequence[int], device: DeviceLike) -> QuantizedKV:
    """An fp8 cache as serving engines hold it: contiguous, with one scale."""
    return QuantizedKV(torch.zeros(shape, dtype=torch.float8_e4m3fn, device=device), 1 / 64)


def _xformers(format: str, shape: Sequence[int], device: DeviceLike) -> QuantizedKV:
    *rows, dim = shape
    words = partial(torch.zeros, dtype=torch.int32, device=device)
    if FORMATS[format].bits == 4:
        return QuantizedKV.from_xformers(words(*rows, 1 + dim // 8), format)
    return QuantizedKV.from_xformers(words(*rows, dim // 4), format, scale_shift=words(rows))


CACHES: dict[str, Callable[[Sequence[int], DeviceLike], QuantizedKV]] = {
    **{name: partial(_own, name, 1, "token") for name in FORMATS},
    **{
        f"{name}_g{n}": partial(_own, name, n, "token")
        for name, format in FORMATS.items()
        for n in format.group_counts[1:]
    },
    "fp8_static": _engine,
    "xformers_int4": partial(_xformers, "int4"),
    "xformers_fp8": partial(_xformers, "fp8"),
}


def fill_randomly(cache: QuantizedKV) -> QuantizedKV:
    """Fills `cache` with normal samples. A few thousand tokens repeat, as quantising is slow."""
    encoding, data = encoding_of(cache), cache.data
    if encoding is None or data.is_meta:
        return cache
    count = min(_DISTINCT_TOKENS, max(1, data.shape[:-2].numel()))
    values = torch.randn(count, *cache.shape[-2:], device=data.device)
    codes, scales = codec.encode(values, encoding, cache.scales)
    chosen = torch.randint(count, data.shape[:-2], device=data.device)
    data.view(torch.uint8).copy_(codes.view(torch.uint8)[chosen])
    if encoding.per_token and cache.scales is not None and scales is not None:
        cache.scales.copy_(scales[chosen])
    return cache
