"""Lowers an append to `AppendCall` in append.cpp."""

from collections.abc import Callable

from torch import Tensor

from accel._calls.append import (
    AppendCall,
    append_tensors,
    batch_of,
    capacity_of,
    is_packed,
    mark_written,
)
from accel._quant.cache import Cache, encoding_of
from accel._quant.formats import FORMATS
from . import abi
from .library import APPEND

_ENCODING_FIELDS = 12


def _encoding(cache: Cache | None) -> list[int | float]:
    """`Encoding` in encode.h."""
    encoding = None if cache is None else encoding_of(cache)
    if encoding is None:
        return [0] * _ENCODING_FIELDS
    format = FORMATS[encoding.format]
    return [
        format.bits, format.mantissa, format.bias, format.nan_code, format.top_exponent,
        format.is_unsigned, encoding.groups, encoding.per_token,
        *map(float, (format.least, format.largest, encoding.largest_input, encoding.least_scale)),
    ]  # fmt: skip


def bind(call: AppendCall) -> Callable[[AppendCall], Tensor | None]:
    """The function to run on each call that has the layouts and options of `call`."""
    k, q, cos = call.k, call.q, call.rotary_cos
    fields = [
        *abi.cache_fields(call.k_cache), *abi.cache_fields(call.v_cache),
        *(abi.field(x, 4) for x in (k, call.v, q)),
        *map(abi.field, (call.kv_lens, call.block_table, call.cu_seqlens, call.slot_mapping)),
        *(abi.field(x, 2) for x in (call.positions, cos, call.rotary_sin)),
        abi.ABSENT if q is None else abi.contiguous_field(q.dtype, q.shape, 4),
    ]  # fmt: skip
    rows = 1 if is_packed(call) else k.shape[0]
    numbers = [
        batch_of(call), rows, k.shape[-3], k.shape[-2], 0 if q is None else q.shape[-2],
        k.shape[-1], 0 if call.v is None else call.v.shape[-1], capacity_of(call),
        *call.k_cache.shape[:2], *((0, 0) if cos is None else cos.shape),
        bool(call.rotary_interleaved), *_encoding(call.k_cache), *_encoding(call.v_cache),
    ]  # fmt: skip
    launch, packed = abi.launcher(APPEND, fields), abi.pack(fields, numbers)

    def run(call: AppendCall) -> Tensor | None:
        tensors, rotated = (
            append_tensors(call),
            None if call.q is None else call.q.new_empty(call.q.shape),
        )
        launch(
            packed + abi.pack([], [call.start]), [x for x in (*tensors, rotated) if x is not None]
        )
        mark_written(tensors)
        return rotated

    return run
