"""Checks an attention call and summarises it. Every error names the argument at fault."""

import torch
from torch import Tensor

from accel._common.checks import (
    FLOATS,
    INTEGERS,
    check_count,
    check_flag,
    check_number,
    check_out_dtype,
    check_shape,
    check_tensor,
)
from accel._common.torch_state import (
    GRADIENTS,
    SLOPE_GRADIENTS,
    TANGENTS,
    TERM_TANGENTS,
    context_needs,
    has_tangents,
)
from accel._quant.cache import Cache, encoding_of
from accel._quant.formats import FP8_FORMATS
from accel._quant.kv import QuantizedKV
from .attention import (
    OPTION_TENSORS,
    QUANTIZED,
    AttentionCall,
    AttentionSpec,
    Window,
    options_of,
    tensors_of,
)
from .prefixes import COLUMNS

_WIDEST_WINDOW = 1 << 40  # Wider than any cache, and far from overflowing int64.
_LARGEST_FP32 = 3e38
# The optional tensors that are not listed here hold integer indices.
_DTYPES = {
    "bias": (*FLOATS, torch.bool),
    "draft_mask": (torch.bool,),
    "alibi_slopes": FLOATS,
    "sinks": FLOATS,
}


def validate(call: AttentionCall) -> AttentionSpec:
    """Checks shapes and options. Tensor values are never read."""
    _check_types(call)
    _check_options(call)
    batch, queries = _query_layout(call)
    slots, page_size = _key_layout(call, batch)
    q_heads, head_dim = call.q.shape[-2:]
    kv_heads, value_dim = call.v.shape[-2:]
    if head_dim == 0 or value_dim == 0:
        raise ValueError(f"q, v: expected head sizes above 0, got {head_dim} and {value_dim}")
    if q_heads == 0 or kv_heads == 0 or q_heads % kv_heads:
        expected = f"a positive multiple of k's {kv_heads} heads"
        raise ValueError(f"q: expected {expected}, got {q_heads} heads")

    left, right = window_sides(call.window)
    spec = AttentionSpec(
        dtype=call.q.dtype,
        out_dtype=call.out_dtype or call.q.dtype,
        batch=batch,
        queries=queries,
        slots=slots,
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        max_queries=_bound("q", call.max_seqlen_q, call.cu_seqlens_q, queries),
        max_keys=_bound("k", call.max_seqlen_k, call.cu_seqlens_k, slots),
        pages=call.k.shape[0] if page_size else 0,
        page_size=page_size,
        scale=head_dim**-0.5 if call.scale is None else float(call.scale),
        left=left,
        right=0 if call.causal else right,
        k_encoding=encoding_of(call.k),
        v_encoding=encoding_of(call.v),
        features=_features(call),
    )
    _check_score_terms(call, spec)
    return spec


def check_cache(name: str, cache: Cache, like: Tensor) -> None:
    """`cache` must be quantised, or have the dtype of `like`."""
    if isinstance(cache, QuantizedKV):
        data = check_tensor(name, cache.data, (cache.data.dtype,), like)
    elif isinstance(cache, Tensor) and cache.dtype in (torch.int8, torch.uint8, torch.int32):
        raise TypeError(f"{name}: got {cache.dtype}; wrap integer codes in an accel.QuantizedKV")
    else:
        is_fp8 = isinstance(cache, Tensor) and cache.dtype in FP8_FORMATS
        data = check_tensor(name, cache, FP8_FORMATS if is_fp8 else (like.dtype,), like)
    if data.dtype in FP8_FORMATS and data.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name}: fp8 codes have no gradient; detach them")


def _check_types(call: AttentionCall) -> None:
    q = call.q
    check_tensor("q", q, FLOATS, q)
    check_cache("k", call.k, q)
    check_cache("v", call.v, q)
    for name in OPTION_TENSORS:
        if (tensor := getattr(call, name)) is not None:
            check_tensor(name, tensor, _DTYPES.get(name, INTEGERS), q)


def _check_options(call: AttentionCall) -> None:
    check_flag("causal", call.causal)
    check_flag("return_lse", call.return_lse)
    check_flag("batch_invariant", call.batch_invariant)
    if call.align not in ("bottom_right", "top_left"):
        raise ValueError(f"align: expected 'bottom_right' or 'top_left', got {call.align!r}")
    if call.scale is not None:
        check_number("scale", call.scale)
        if not -_LARGEST_FP32 < call.scale < _LARGEST_FP32:
            raise ValueError(f"scale: expected a finite number, got {call.scale}")
    if call.softcap is not None:
        check_number("softcap", call.softcap)
        if not 1 / _LARGEST_FP32 < call.softcap < _LARGEST_FP32:
            raise ValueError(f"softcap: expected a positive number or None, got {call.softcap}")
    check_number("dropout_p", call.dropout_p)
    if not 0 <= call.dropout_p < 1:
        raise ValueError(f"dropout_p: expected a number in [0, 1), got {call.dropout_p}")
    if call.dropout_p and call.batch_invariant:
        raise ValueError(f"dropout_p: expected 0 with batch_invariant, got {call.dropout_p}")
    if call.num_splits is not None:
        check_count("num_splits", call.num_splits, 1)
    check_out_dtype(call.out_dtype)


def window_sides(window: Window | None) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window: expected a pair (left, right) or None, got {window!r}")
    name = "window (None leaves a side open)"
    left, right = [
        None if n is None else min(check_count(name, n, 0), _WIDEST_WINDOW) for n in window
    ]
    return left, right


def _query_layout(call: AttentionCall) -> tuple[int, int]:
    """The batch size and the length of q's token axis."""
    q, offsets = call.q, call.cu_seqlens_q
    if offsets is None:
        check_shape("q", q, ("batch", None), ("queries", None), ("heads", None), ("dim", None))
        return q.shape[0], q.shape[1]
    check_shape("q", q, ("total_queries", None), ("heads", None), ("dim", None))
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"cu_seqlens_q: expected shape [batch + 1], got {list(offsets.shape)}")
    return offsets.shape[0] - 1, q.shape[0]


def _key_layout(call: AttentionCall, batch: int) -> tuple[int, int]:
    """The number of key slots, and the page size (0 if the cache is not paged)."""
    k, table = call.k, call.block_table
    outer: list[tuple[str, int | None]]
    if call.cu_seqlens_k is not None:
        if table is not None:
            raise ValueError("cu_seqlens_k: expected None with block_table; pass kv_lens instead")
        check_shape("cu_seqlens_k", call.cu_seqlens_k, ("batch + 1", batch + 1))
        outer = [("total_keys", None)]
    elif table is not None:
        check_shape("block_table", table, ("batch", batch), ("max_pages", None))
        outer = [("pages", None), ("page_size", None)]
    else:
        outer = [("batch", batch), ("keys", None)]
    outer.append(("kv_heads", None))
    check_shape("k", k, *outer, ("dim", call.q.shape[-1]))
    shared = [(label, k.shape[axis]) for axis, (label, _) in enumerate(outer)]
    check_shape("v", call.v, *shared, ("value_dim", None))
    for name, tensor in (("kv_lens", call.kv_lens), ("kv_starts", call.kv_starts)):
        if tensor is not None:
            check_shape(name, tensor, ("batch", batch))

    if call.prefixes is not None:
        if table is None:
            raise ValueError(
                "prefixes: expected None without block_table, as only pages are shared"
            )
        check_shape("prefixes", call.prefixes, ("batch", batch), ("columns", COLUMNS))

    if table is None:
        return k.shape[-3], 0
    if k.shape[0] == 0 or k.shape[1] == 0:
        raise ValueError(f"k: expected at least one page of one slot, got {list(k.shape)}")
    return table.shape[1] * k.shape[1], k.shape[1]


def _bound(side: str, given: int | None, offsets: Tensor | None, total: int) -> int:
    if given is None:
        return total
    if offsets is None:
        raise ValueError(f"max_seqlen_{side}: expected None without cu_seqlens_{side}, got {given}")
    bound: int = check_count(f"max_seqlen_{side}", given, 0)
    return bound


def _check_score_terms(call: AttentionCall, spec: AttentionSpec) -> None:
    heads = ("heads", spec.q_heads)
    if call.sinks is not None:
        check_shape("sinks", call.sinks, heads)
    if call.alibi_slopes is not None:
        batch = [("batch", spec.batch)] if call.alibi_slopes.dim() > 1 else []
        check_shape("alibi_slopes", call.alibi_slopes, *batch, heads)
    if call.draft_mask is not None:
        queries = ("queries", spec.max_queries)
        check_shape("draft_mask", call.draft_mask, ("batch", spec.batch), queries, queries)
    if call.draft_depths is not None:
        if call.draft_mask is None or call.align != "bottom_right":
            raise ValueError("draft_depths: expected a draft_mask too, and align='bottom_right'")
        rows = ("batch", spec.batch), ("queries", spec.max_queries)
        check_shape("draft_depths", call.draft_depths, *rows)
    if call.bias is not None:
        shape, full = (call.bias.shape, (spec.batch, spec.q_heads, spec.max_queries, spec.max_keys))
        if len(shape) > 4 or any(
            shape[-axis] != 1 and shape[-axis] != full[-axis] for axis in range(1, len(shape) + 1)
        ):
            raise ValueError(
                f"bias: expected a shape that broadcasts to [batch, heads, queries, keys] = "
                f"{list(full)}, got {list(shape)}"
            )


def _features(call: AttentionCall) -> tuple[str, ...]:
    used = [name for name in options_of(call) if name != "backend"]
    if encoding_of(call.k) is not None or encoding_of(call.v) is not None:
        used.append(QUANTIZED)
    needs = context_needs(tensors_of(call))
    if GRADIENTS in needs and GRADIENTS in context_needs([call.alibi_slopes]):
        used.append(SLOPE_GRADIENTS)
    if TANGENTS in needs and has_tangents([call.bias, call.alibi_slopes, call.sinks]):
        used.append(TERM_TANGENTS)
    return (*used, *needs)
