"""Lowers a call in xformers' layouts to `accel.attention`, and reshapes the results back."""

from typing import Any

import torch
from torch import Tensor

import accel
from accel._common.torch_state import is_any_autocast_enabled
from accel.op_builder.attention.dispatch import FrontView
from accel.op_builder.attention.op import attend_view
from ._bias import AttentionBias, Axes, Keywords, Sequences
from ._errors import FailedCheck
from ._validate import Shape, validate
from .common import Context, Inputs


def attend(
    inp: Inputs, wants_lse: bool, groups: int = 1, splits: int | None = None
) -> tuple[Tensor, Context | None]:
    """`groups` is the number of scale groups in each row of an int4 cache."""
    query, key, value, bias = inp.query, inp.key, inp.value, inp.attn_bias
    q_shape, k_shape, v_shape = validate(query, key, value, bias, inp.p, inp.output_dtype)
    if is_any_autocast_enabled() and torch.is_autocast_enabled(query.device.type):
        with torch.autocast(query.device.type, enabled=False):  # xformers ignores autocast.
            return attend(inp, wants_lse, groups, splits)

    options = options_of(inp, splits)
    if wants_lse:
        options["return_lse"] = True
    q_axes, k_axes, shares_keys = q_shape[:2], k_shape[:2], False
    if isinstance(bias, Sequences):
        device = query.device
        q_axes = bias._lower_queries(q_shape[1], device, options)
        k_axes = bias._lower_keys(k_shape[1], device, options)
        shares_keys = bias._SHARES_KEYS

    k_words, v_words = inp._scale_words()
    result: Any
    if key.dtype == torch.int32 or groups != 1 or k_words is not None or v_words is not None:
        k, v = _packed_caches(inp, groups, _is_grouped(key, value), k_axes, shares_keys)
        q = _query_view(query, q_axes)
        result, value_dim = accel.attention(q, k, v, **options), q_shape[-1]
    else:
        view = FrontView(views, (q_axes, k_axes, shares_keys))
        result, value_dim = attend_view(query, key, value, options, view), v_shape[-1]

    out = result[0] if wants_lse else result
    if len(q_shape) != 4 or q_axes != q_shape[:2]:
        out = out.view(*q_shape[:-1], value_dim)
    if not wants_lse:
        return out, None
    lse = result[1]
    if len(q_axes) == 2 and isinstance(bias, Sequences):  # xformers packs the LSE: [H, B * M].
        lse = lse.transpose(0, 1).contiguous()
    return out, Context(lse.view(*lse_shape(q_shape)), out)


def views(
    query: Tensor, key: Tensor, value: Tensor, q_axes: Axes, k_axes: Axes, shares_keys: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v in accel's layout. `q_axes` and `k_axes` are the sizes before the head axis."""
    is_grouped = _is_grouped(key, value)
    k = _cache_view(key, is_grouped, k_axes, shares_keys)
    v = _cache_view(value, is_grouped, k_axes, shares_keys)
    return _query_view(query, q_axes), k, v


def _query_view(query: Tensor, axes: Axes) -> Tensor:
    shape = query.shape
    heads = shape[2] * shape[3] if len(shape) == 5 else shape[2] if len(shape) == 4 else 1
    return query.reshape(*axes, heads, shape[-1])


def _is_grouped(key: Tensor, value: Tensor) -> bool:
    """Whether a stride-0 H axis can be read as one KV head: not if each head needs a gradient."""
    if key.dim() <= 3 or key.stride()[-2] != 0 or value.stride()[-2] != 0:
        return False
    return not ((key.requires_grad or value.requires_grad) and torch.is_grad_enabled())


def lse_shape(q_shape: Shape) -> Shape:
    return q_shape[0], *(q_shape[2:-1] or (1,)), q_shape[1]


def options_of(inp: Inputs, splits: int | None) -> Keywords:
    """Options for `accel.attention`. Defaults are left out, since each option costs host time."""
    bias = inp.attn_bias
    options: Keywords = {}
    if bias is not None:
        options = bias._mask() if isinstance(bias, AttentionBias) else {"bias": bias}
    if "bias" in options:
        term = options["bias"]
        options["bias"] = term[:, None] if term.dim() == 3 else term.flatten(1, -3)
    if inp.scale is not None:
        options["scale"] = inp.scale
    if inp.p:
        options["dropout_p"] = inp.p
    if inp.is_partial or inp.output_dtype is not None:
        options["out_dtype"] = inp.get_output_dtype()
    if splits is not None:
        options["num_splits"] = splits
    return options


def _cache_view(x: Tensor, is_grouped: bool, axes: Axes, is_shared: bool) -> Tensor:
    """Reshapes `[B, M, (G, H,) last]` to `[*axes, kv_heads, last]`."""
    if (rank := x.dim()) == 5:
        x = x.select(3, 0) if is_grouped else x.flatten(2, 3)
    elif rank == 3:
        x = x.unsqueeze(2)
    elif is_grouped:
        x = x.narrow(2, 0, 1)
    batch, tokens, heads, last = x.shape
    if axes == (batch, tokens):
        return x
    if is_shared:
        return x.expand(*axes, -1, -1)
    if len(axes) == 2 and (used := axes[0] * axes[1]) != tokens:
        x = x[:, :used]  # A padded bias may cover only the cache's first rows.
    return x.view(*axes, heads, last)


def _packed_caches(
    inp: Inputs, groups: int, is_grouped: bool, axes: Axes, is_shared: bool
) -> list[accel.QuantizedKV]:
    check_packing(inp, groups)
    word_shape = (*inp.key.shape[:-1], 1)
    words = [x.view(word_shape) for x in inp._scale_words() if x is not None]
    is_grouped = is_grouped and all(x.stride()[-2] == 0 for x in words)
    rows = [_cache_view(x, is_grouped, axes, is_shared) for x in (inp.key, inp.value)]
    if not words:
        return [accel.QuantizedKV.from_xformers(x, "int4", groups=groups) for x in rows]
    format = "fp8_e4m3fnuz" if torch.version.hip and inp.key.is_cuda else "fp8"
    words = [_cache_view(x, is_grouped, axes, is_shared) for x in words]
    return [
        accel.QuantizedKV.from_xformers(x, format, scale_shift=scale_shift.select(-1, 0))
        for x, scale_shift in zip(rows, words, strict=True)
    ]


def check_packing(inp: Inputs, groups: int) -> None:
    """The cache's rows, its fp8 scales and `NUM_GROUPS` must describe one format."""
    key, dim = inp.key, inp.query.shape[-1]
    k_words, v_words = inp._scale_words()
    is_packed, is_fp8 = key.dtype == torch.int32, k_words is not None or v_words is not None
    if groups != 1 and (is_fp8 or not is_packed):
        raise FailedCheck(f"NUM_GROUPS: expected 1 unless the cache is int4, got {groups}")
    if is_fp8:
        if not is_packed:
            raise ValueError(f"key: expected torch.int32 with fp8 scales, got {key.dtype}")
        _check_words("k_fp8_scale_shift", k_words, tuple(key.shape[:-1]))
        _check_words("v_fp8_scale_shift", v_words, tuple(key.shape[:-1]))
        if key.shape[-1] * 4 != dim:
            raise FailedCheck(f"key: expected {dim} / 4 words in an fp8 row, got {key.shape[-1]}")
    elif is_packed and (key.shape[-1] - groups) * 8 != dim:
        raise FailedCheck(
            f"key: expected NUM_GROUPS + {dim} / 8 words in an int4 row, got {key.shape[-1]} "
            f"with NUM_GROUPS = {groups}"
        )


def _check_words(name: str, words: Tensor | None, rows: Shape) -> None:
    if words is None:
        raise FailedCheck(f"{name}: expected scales for both key and value, got None")
    shape = tuple(words.shape)
    omits_one_group = len(rows) == 4 and rows[2] == 1 and shape == (*rows[:2], rows[3])
    if words.dtype != torch.int32 or not (omits_one_group or shape == rows):
        raise ValueError(
            f"{name}: expected torch.int32 of shape {list(rows)}, got {words.dtype} {list(shape)}"
        )
