"""The quantised formats, as plain data. An element's value is `code * scale + shift`."""

from dataclasses import dataclass

import torch

from accel._common.checks import one_of

MX_BLOCK = 32

# The kinds of scale that a cache can have. The scales' dtype and rank identify the kind.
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
    """The dtype of the tensor that holds the codes."""
    bits: int
    largest: float
    scale_dtypes: tuple[torch.dtype, ...]
    """The dtypes that the scales may have. Quantising produces the first."""
    mantissa: int = 0
    bias: int = 0
    """A float code has `mantissa` bits and the exponent bias `bias`. Both are 0 for an integer."""
    nan_code: int = 0
    has_infinity: bool = False
    is_unsigned: bool = False
    """Whether codes count up from 0, so that each group needs a shift."""
    group_counts: tuple[int, ...] = (1,)
    """The numbers of groups that a user may split a head into."""
    group_size: int = 0
    """The elements per scale, if the format fixes that number. Otherwise 0."""

    @property
    def least(self) -> float:
        return 0.0 if self.is_unsigned else -self.largest

    @property
    def float_name(self) -> str:
        return f"e{self.bits - 1 - self.mantissa}m{self.mantissa}"

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def top_exponent(self) -> int:
        """floor(log2(largest)): 2 for E2M1, and 8 for E4M3."""
        return int(self.largest).bit_length() - 1


_FP8_SCALES, _PAIRS = (torch.float32, torch.float16), (torch.bfloat16, torch.float16)
_SINGLE = (torch.float32,)
FORMATS = {
    format.name: format
    for format in (
        Format("fp8", torch.float8_e4m3fn, 8, 448.0, _FP8_SCALES, 3, 7, 0x7F),
        Format("fp8_e4m3fnuz", torch.float8_e4m3fnuz, 8, 240.0, _FP8_SCALES, 3, 8, 0x80),
        Format("fp8_e5m2", torch.float8_e5m2, 8, 57344.0, _SINGLE, 2, 15, 0x7F, has_infinity=True),
        Format("int8", torch.int8, 8, 127.0, _SINGLE),
        Format("int4", torch.uint8, 4, 15.0, _PAIRS, is_unsigned=True, group_counts=(1, 2, 4, 8)),
        Format("mxfp4", torch.uint8, 4, 6.0, (torch.uint8,), 1, 1, group_size=MX_BLOCK),
    )
}
MX_FORMATS = {"mxfp4": "mxfp4", "mxfp8": "fp8"}
"""Maps each block-scaled format to the format of its codes."""
TYPED_FORMATS = {f.dtype: f.name for f in FORMATS.values() if f.dtype != torch.uint8}
"""The formats that the dtype of their codes identifies."""
FP8_FORMATS = {f.dtype: f.name for f in FORMATS.values() if f.dtype.is_floating_point}


@dataclass(frozen=True)
class Encoding:
    """How a cache is quantised: everything that a kernel needs to decode it."""

    format: str
    scales: str
    groups: int = 1
    """The number of groups in a head. Each group of adjacent elements has its own scale."""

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


def scales_per_group(dtype: torch.dtype) -> int:
    """16-bit scales come in pairs: a scale and a shift."""
    return 2 if dtype.itemsize == 2 else 1


def find_format(name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format: expected one of {', '.join(FORMATS)}, got {name!r}")
    return FORMATS[name]


def check_head_size(name: str, format: Format, dim: int, groups: int) -> None:
    """Each group of 4-bit codes must fill whole 32-bit words."""
    step = format.group_size or (8 * groups if format.bits == 4 else 1)
    if dim <= 0 or dim % step:
        label = format.name + f" in {groups} groups" * (groups > 1 and not format.group_size)
        raise ValueError(
            f"{name}: expected a head size that is a positive multiple of {step} for {label}, "
            f"got {dim}"
        )


def check_groups(format: Format, groups: object) -> None:
    if isinstance(groups, bool) or not isinstance(groups, int) or groups not in format.group_counts:
        expected = one_of(format.group_counts)
        raise ValueError(f"groups: expected {expected} for {format.name}, got {groups!r}")
