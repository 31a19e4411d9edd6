"""The quantised formats, as plain data. An element's value is `code * scale + shift`."""

from __future__ import annotations

from dataclasses import dataclass

import torch

MX_BLOCK = 32
INT4_GROUPS = (1, 2, 4, 8)

# What a cache's scales are. Their dtype and rank say which.
UNSCALED = "unscaled"
PER_HEAD = "per head"
FP32 = "fp32"
BF16_PAIRS = "bf16 pairs"
FP16_PAIRS = "fp16 pairs"
E8M0 = "e8m0"

SCALE_KINDS = {
    torch.float32: FP32,
    torch.bfloat16: BF16_PAIRS,
    torch.float16: FP16_PAIRS,
    torch.uint8: E8M0,
}


@dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype
    """Of the tensor that holds the codes."""
    bits: int
    largest: float
    scale_dtypes: tuple[torch.dtype, ...]
    """Those that it can have. The first is what quantising gives it."""
    mantissa: int = 0
    bias: int = 0
    """With `mantissa`, describes a floating-point code. Both are 0 for an integer."""

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def top_exponent(self) -> int:
        """That of the largest power of two among its codes."""
        return int(self.largest).bit_length() - 1


_FP8_SCALES = (torch.float32, torch.float16)
FORMATS = {
    format.name: format
    for format in (
        Format("fp8", torch.float8_e4m3fn, 8, 448.0, _FP8_SCALES, 3, 7),
        Format("fp8_e4m3fnuz", torch.float8_e4m3fnuz, 8, 240.0, _FP8_SCALES, 3, 8),
        Format("fp8_e5m2", torch.float8_e5m2, 8, 57344.0, (torch.float32,), 2, 15),
        Format("int8", torch.int8, 8, 127.0, (torch.float32,)),
        Format("int4", torch.uint8, 4, 15.0, (torch.bfloat16, torch.float16)),
        Format("mxfp4", torch.uint8, 4, 6.0, (torch.uint8,), 1, 1),
    )
}
MX_FORMATS = {"mxfp4": "mxfp4", "mxfp8": "fp8"}
"""The block-scaled formats, and those of their codes."""
FP8_FORMATS = {f.dtype: f.name for f in FORMATS.values() if f.dtype.is_floating_point}


@dataclass(frozen=True)
class Encoding:
    """All that a kernel must know of how a cache is quantised."""

    format: str
    scales: str
    groups: int = 1
    """The runs of a head's elements that have a scale each."""

    @property
    def per_token(self) -> bool:
        return self.scales not in (UNSCALED, PER_HEAD)

    @property
    def has_shift(self) -> bool:
        return self.scales in (BF16_PAIRS, FP16_PAIRS)

    @property
    def largest_input(self) -> float:
        """Larger magnitudes saturate, so that no scale, shift or difference overflows."""
        limits = {FP16_PAIRS: 65504.0, E8M0: (2 - 2.0**-23) * 2.0**127}
        return limits.get(self.scales, 2.0**126)

    @property
    def least_scale(self) -> float:
        return 2.0**-24 if self.scales == FP16_PAIRS else 2.0**-126


def find_format(name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format: expected one of {', '.join(FORMATS)}, got {name!r}")
    return FORMATS[name]


def check_head_size(name: str, format: Format, dim: int, groups: int) -> None:
    """Each group of 4-bit codes fills whole 32-bit words."""
    step = {"int4": 8 * groups, "mxfp4": MX_BLOCK}.get(format.name, 1)
    if dim <= 0 or dim % step:
        label = f"int4 in {groups} groups" if format.name == "int4" and groups > 1 else format.name
        raise ValueError(
            f"{name}: expected a head size that is a positive multiple of {step} for {label}, "
            f"got {dim}"
        )
