"""Quantising and dequantising in plain torch. The kernels give the same bits."""

import torch
from torch import Tensor

from .formats import BF16_PAIRS, E8M0, FORMATS, FP16_PAIRS, Encoding, Format

_NAN_E8M0 = 255


def decode(data: Tensor, scales: Tensor | None, encoding: Encoding, dtype: torch.dtype) -> Tensor:
    exact = torch.float64 if dtype == torch.float64 else torch.float32
    values: Tensor = _code_values(data, FORMATS[encoding.format]).to(exact)
    if scales is None:
        return values.to(dtype)
    if not encoding.per_token:
        return (values * scales[:, None]).to(dtype)
    values = values.unflatten(-1, (encoding.groups, values.shape[-1] // encoding.groups))
    if encoding.has_shift:
        values = values * scales[..., 0::2, None] + scales[..., 1::2, None]
        # A scale that was rounded up must not carry the largest value to infinity.
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    else:
        values = values * (_from_e8m0(scales) if encoding.scales == E8M0 else scales)[..., None]
    return values.flatten(-2).to(dtype)


def encode(x: Tensor, encoding: Encoding, given: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The codes and the scales. `given` holds the per-head scales, if scales are not per token."""
    format, limit = FORMATS[encoding.format], encoding.largest_input
    x = x.detach().float().clamp(-limit, limit)
    if not encoding.per_token:
        return _to_codes(x if given is None else x / given[:, None], format), given

    x = x.unflatten(-1, (encoding.groups, x.shape[-1] // encoding.groups))
    if encoding.scales == E8M0:
        stored = _to_e8m0(x.abs().amax(-1, keepdim=True), format)
        x = x / _from_e8m0(stored)
    else:
        pair_dtypes = {BF16_PAIRS: torch.bfloat16, FP16_PAIRS: torch.float16}
        dtype = pair_dtypes.get(encoding.scales, x.dtype)
        shift, top = torch.zeros_like(x[..., :1]), x.abs().amax(-1, keepdim=True)
        if format.is_unsigned:
            lowest = x.amin(-1, keepdim=True) + 0.0  # Backends order 0 and -0 differently.
            shift, top = _as_shift(lowest, dtype), x.amax(-1, keepdim=True)
        scale = ((top - shift) * (1 / format.largest)).clamp(min=encoding.least_scale).to(dtype)
        stored = torch.cat([scale, shift.to(dtype)], -1) if encoding.has_shift else scale
        x = (x - shift) / scale
    return _to_codes(x.flatten(-2), format), stored.flatten(-2)


def _as_shift(lowest: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds a group's minimum. Coarse bf16 rounds down, or the shift could exceed every value."""
    if dtype == torch.float16:
        return lowest.to(dtype).float()
    rounded = (lowest.view(torch.int32) + 0xFFFF * (lowest < 0).int()) & -0x10000
    return rounded.view(torch.float32)


def _code_values(data: Tensor, format: Format) -> Tensor:
    if format.bits == 8:
        return data
    codes = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    if not format.mantissa:
        return codes
    # Shifted into an fp16's fields, an E2M1 code reads as its value * 2 ** -14.
    wide = codes.to(torch.int16)
    return (((wide & 7) << 9) | ((wide & 8) * -4096)).view(torch.float16) * 2.0**14


def _to_codes(x: Tensor, format: Format) -> Tensor:
    """Rounds to the nearest, with ties to even, and saturates."""
    x = x.clamp(format.least, format.largest)
    if format.dtype.is_floating_point:
        return x.to(format.dtype)
    x = x.nan_to_num(0.0)
    codes = (_to_e2m1(x) if format.mantissa else x.round()).to(format.dtype)
    return codes if format.bits == 8 else codes[..., 0::2] | (codes[..., 1::2] << 4)


def _to_e2m1(x: Tensor) -> Tensor:
    size = x.abs()
    code = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    return torch.where(size < 2, (size * 2).round(), code) + 8 * x.signbit()


def _to_e8m0(largest: Tensor, format: Format) -> Tensor:
    """The OCP rule: scale = 2 ** (floor(log2(largest)) - format.top_exponent)."""
    exponent = ((largest.view(torch.int32) >> 23) - format.top_exponent).clamp(min=0)
    return torch.where(largest.isnan(), _NAN_E8M0, exponent).to(torch.uint8)


def _from_e8m0(scales: Tensor) -> Tensor:
    powers = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
    return torch.where(scales == _NAN_E8M0, torch.nan, powers)
