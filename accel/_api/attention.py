"""The public attention functions: `attention`, `explain` and `merge`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor

from accel._accelerators.lookup import op_finder
from accel._calls.attention import AttentionCall
from accel._quant.cache import Cache
from accel.op_builder.attention.backends.base import Plan
from accel.op_builder.attention.op import AttentionOp

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from accel._calls.attention import Options

_op = op_finder("splitk_attn", AttentionOp())


@overload
def attention(
    q: Tensor, k: Cache, v: Cache, *, return_lse: Literal[False] = ..., **options: Unpack[Options]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Cache, v: Cache, *, return_lse: Literal[True], **options: Unpack[Options]
) -> tuple[Tensor, Tensor]: ...
def attention(q: Tensor, k: Cache, v: Cache, **options: Any) -> Any:
    """Attention on q's device and its current stream.

    q is `[B, Sq, Hq, D]`, k is `[B, Sk, Hkv, D]` and v is `[B, Sk, Hkv, Dv]`, with any strides.
    The call supports gradients, forward-mode tangents and second derivatives, and follows autocast.
    k and v may each be a `QuantizedKV` or an fp8 tensor.
    Returns `[B, Sq, Hq, Dv]` in q's dtype. A row that sees no key gives 0, with an LSE of -inf.

    Keyword Args:
        kv_lens, kv_starts: integer `[B]`. Sequence b's keys are the `kv_lens[b]` slots from
            `kv_starts[b]` of its own row or pages.
        block_table: integer `[B, max_pages]`. k and v are then `[pages, page_size, Hkv, D]`.
        cu_seqlens_q, cu_seqlens_k: integer `[B + 1]` offsets. Packed tensors are `[total, H, D]`.
        max_seqlen_q, max_seqlen_k: optional bounds on the packed lengths.
        scale: defaults to `D ** -0.5`.
        align: query i sits at p = i + keys - queries ("bottom_right"), or p = i ("top_left").
        causal: keeps keys j <= p.
        window: `(left, right)` keeps p - left <= j <= p + right. None leaves a side open.
        softcap, alibi_slopes, bias: applied in this order, after the scale. `bias` is additive, or
            boolean with True for keep, and broadcasts to `[B, Hq, Sq, Sk]`.
        draft_mask: boolean `[B, Sq, Sq]`, True for keep, over each sequence's last Sq keys.
        draft_depths: integer `[B, Sq]`. `window` and ALiBi then place draft tokens by their depth.
        sinks: `[Hq]` logits that join the softmax's denominator.
        prefixes: from `find_prefixes`. Each shared prefix is then read once; values are the same.
        dropout_p: the mask is drawn from torch's generator.
        return_lse: also returns the natural-log LSE, `[B, Hq, Sq]` (packed: `[Hq, total]`).
        out_dtype: defaults to q's. fp32 keeps partial results unrounded for `merge`.
        out: receives the result, and is returned. It may have any strides, but no gradients.
        batch_invariant: a sequence's result has the same bits whatever else is in the batch.
        num_splits, backend: override the choices that `explain` shows.
    """
    return _op(q)._attend(q, k, v, options)


def explain(q: Tensor, k: Cache, v: Cache, **options: Any) -> Plan:
    """Which backend serves this `attention` call, and why the others do not.

    `explain` compiles and loads the kernel without running it, so it also serves as a warm-up.
    """
    return _op(q).explain(q, k, v, **options)


def merge(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor], *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Combines attention over disjoint sets of keys into the output and LSE of their union.

    The parts are laid out as `attention` returns them, in lists or stacked on axis 0. A part whose
    LSE is +inf or -inf saw no key, and its output is ignored.
    """
    first = outs[0] if isinstance(outs, (list, tuple)) and outs else outs
    return _op(first).merge(outs, lses, backend=backend)


def _spell_out_options() -> None:
    """Makes `help` and completion list the keywords, which `AttentionCall` defines once."""
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in (AttentionCall._field_defaults | {"out": None}).items()
    ]
    for function in (attention, explain):
        tensors = list(inspect.signature(function).parameters.values())[:3]
        vars(function)["__signature__"] = inspect.Signature(tensors + parameters)


_spell_out_options()
