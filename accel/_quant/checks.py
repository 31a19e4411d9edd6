"""Checks the codes and scales that a user wraps as a `QuantizedKV`."""

import torch
from torch import Tensor

from accel._common.checks import check_number, check_tensor
from .formats import FORMATS, TYPED_FORMATS, Format, check_head_size, find_format


def named_format(data: Tensor, name: str | None) -> Format:
    if isinstance(data, Tensor) and data.dtype.is_floating_point and data.dtype.itemsize > 1:
        raise TypeError(
            f"data: expected codes, got {data.dtype}. An unquantised cache takes no scales; "
            "accel.quantize_kv quantises one"
        )
    check_tensor("data", data, (*TYPED_FORMATS, torch.uint8), data)
    if data.dim() < 2:
        raise ValueError(f"data: expected shape [..., heads, dim], got {list(data.shape)}")
    if name is None:
        if data.dtype == torch.uint8:
            raise ValueError(f"format: raw bytes need one of {', '.join(FORMATS)}, got None")
        name = TYPED_FORMATS[data.dtype]
    format = find_format(name)
    if data.dtype not in (format.dtype, torch.uint8):
        raise TypeError(f"data: expected dtype {format.dtype} for {name}, got {data.dtype}")
    return format


def checked_scales(scales: Tensor | float | None, data: Tensor, format: Format) -> Tensor | None:
    if torch.float32 in format.scale_dtypes and not isinstance(scales, Tensor):
        if scales is None:
            return None
        check_number("scales", scales)
        if not torch.finfo(torch.float32).tiny <= scales < torch.finfo(torch.float32).max:
            raise ValueError(
                f"scales: expected a positive, finite number in fp32's range, got {scales}"
            )
        return data.new_full(data.shape[-2:-1], scales, dtype=torch.float32)

    scales = check_tensor("scales", scales, format.scale_dtypes, data)
    rows = list(data.shape[:-1])
    if scales.dtype == torch.float32:
        if scales.dim() <= 1 and scales.numel() in (1, rows[-1]):
            return scales.expand(rows[-1])
        if list(scales.shape) == rows:
            return scales[..., None]
        widths, others = [1], f"[], [heads={rows[-1]}], {rows} or "
    elif format.group_size:
        dim = format.per_byte * data.shape[-1]
        check_head_size("data", format, dim, 1)
        widths, others = [dim // format.group_size], ""
    else:
        widths, others = [2 * n for n in format.group_counts], ""
    if list(scales.shape[:-1]) != rows or scales.shape[-1] not in widths:
        shapes = " or ".join([str([*rows, width]) for width in widths])
        raise ValueError(
            f"scales: expected shape {others}{shapes} in {scales.dtype}, got {list(scales.shape)}"
        )
    return scales
