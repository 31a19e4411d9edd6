"""flash-attn 2's functions, on any device.

As in flash-attn, masks are aligned bottom right, a negative window side is unbounded, a query that
sees no key has an LSE of +inf, and bad input raises RuntimeError.
"""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import accel
from accel._calls.attention import AttentionCall
from accel._calls.indices import checked_attention
from accel._calls.validate import validate
from accel._common.checks import INTEGERS, check_count, check_number, check_shape, check_tensor
from accel._common.torch_state import autocast

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Options = dict[str, Any]
_LOWEST_INT64 = -(1 << 63)

# For error messages: accel's argument names, mapped to flash-attn's.
_NAMES = {"scale": "softmax_scale", "window": "window_size"}
_CACHE_NAMES = _NAMES | {"kv_lens": "cache_seqlens", "kv_starts": "cache_leftpad"}
_ROW_NAMES = {"block_table": "cache_batch_idx"}
_KV_NAMES = {"k": "k_cache", "v": "v_cache"}
_APPENDED_NAMES = {"kv_lens": "(cache_seqlens + new tokens)"}


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: Sequence[int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """q is `[B, Sq, H, D]`, and k and v are `[B, Sk, Hk, D]`."""
    try:
        terms = _terms(softmax_scale, causal, window_size, softcap, alibi_slopes)
        return _attend(q, k, v, terms, dropout_p, deterministic, return_attn_probs)
    except (TypeError, ValueError) as error:
        raise _renamed(error, _NAMES) from error


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: Sequence[int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    """q, k and v are `[total, H, D]`. With `block_table`, k and v are `[blocks, page, Hk, D]`."""
    try:
        options = _terms(softmax_scale, causal, window_size, softcap, alibi_slopes)
        options.update(cu_seqlens_q=cu_seqlens_q, max_seqlen_q=_as_int(max_seqlen_q))
        if block_table is None:
            options.update(cu_seqlens_k=cu_seqlens_k, max_seqlen_k=_as_int(max_seqlen_k))
        else:
            lengths = check_tensor("cu_seqlens_k", cu_seqlens_k, INTEGERS, q).diff()
            options.update(block_table=block_table, kv_lens=lengths)
        return _attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)
    except (TypeError, ValueError) as error:
        raise _renamed(error, _NAMES | {"kv_lens": "the steps of cu_seqlens_k"}) from error


def flash_attn_qkvpacked_func(qkv: Tensor, *arguments: Any, **options: Any) -> Any:
    """qkv is `[B, S, 3, H, D]`. Other arguments are as for `flash_attn_func`."""
    q, k, v = _unpacked("qkv", qkv, 3, 5)
    return flash_attn_func(q, k, v, *arguments, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    """kv is `[B, Sk, 2, Hk, D]`. Other arguments are as for `flash_attn_func`."""
    k, v = _unpacked("kv", kv, 2, 5)
    return flash_attn_func(q, k, v, *arguments, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *arguments: Any, **options: Any
) -> Any:
    """qkv is `[total, 3, H, D]`. Other arguments are as for `flash_attn_varlen_func`."""
    q, k, v = _unpacked("qkv", qkv, 3, 4)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(q, k, v, *lengths, *arguments, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    """kv is `[total, 2, Hk, D]`. Other arguments are as for `flash_attn_varlen_func`."""
    k, v = _unpacked("kv", kv, 2, 4)
    return flash_attn_varlen_func(q, k, v, *arguments, **options)


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None, num_splits: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Appends k and v, if given, at `cache_seqlens`, then attends. There is no backward pass."""
    names = _CACHE_NAMES if cache_batch_idx is None else _CACHE_NAMES | _ROW_NAMES
    is_attending = False
    try:
        options = _terms(softmax_scale, causal, window_size, softcap, alibi_slopes)
        if num_splits and not _is_off("num_splits", num_splits := _as_number(num_splits)):
            options["num_splits"] = num_splits
        batch, rows = _batch_of(q), _batch_of(k_cache, "k_cache")
        if cache_batch_idx is not None:  # Treat each cache row as one long page, to avoid a gather.
            if block_table is not None:
                raise ValueError("cache_batch_idx: expected None with block_table")
            block_table = _per_sequence("cache_batch_idx", cache_batch_idx, q)[:, None]
        if block_table is not None:
            options["block_table"] = check_tensor("block_table", block_table, INTEGERS, q)
        elif rows > batch and _batch_of(v_cache, "v_cache") == rows:
            k_cache, v_cache = k_cache[:batch], v_cache[:batch]
        start = end = _as_lengths(cache_seqlens, q, k_cache, block_table)
        rotates = rotary_cos is not None or rotary_sin is not None
        if k is not None or v is not None:
            if k is None or v is None or start is None:
                raise ValueError("k, v, cache_seqlens: expected all three, to append")
            _batch_of(k, "k")
            end = start + k.shape[1]
        elif rotates:
            raise ValueError("rotary_cos, rotary_sin: these need the new k and v")
        if cache_leftpad is not None:
            options["kv_starts"] = _per_sequence("cache_leftpad", cache_leftpad, q)
        if end is not None:
            options["kv_lens"] = end if cache_leftpad is None else end - cache_leftpad
        if return_softmax_lse:
            options["return_lse"] = True

        with torch.no_grad():
            if k is not None and start is not None:
                is_attending = True
                cache_seqlens = _checked_first(cache_seqlens, q, k_cache, v_cache, options, rotates)
                is_attending = False
                operands = k_cache, v_cache, k, v, cache_seqlens
                append = functools.partial(accel.append_kv, *operands, block_table=block_table)
                if rotates:
                    rotary: _Options = {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
                    rotary["rotary_interleaved"] = bool(rotary_interleaved)
                    is_spread = "causal" in options or "window" in options
                    q = _append_rotating(append, q, k.shape[1], start, rotary, is_spread)
                else:
                    append()
            is_attending = True
            result = accel.attention(q, k_cache, v_cache, **options)
            return _with_flash_lse(*result) if return_softmax_lse else result
    except (TypeError, ValueError) as error:
        if is_attending:
            names = names | _KV_NAMES | ({} if k is None else _APPENDED_NAMES)
        raise _renamed(error, names) from error


def _checked_first(
    cache_seqlens: Any, q: Tensor, k_cache: Tensor, v_cache: Tensor, options: _Options,
    rotates: bool,
) -> Any:  # fmt: skip
    """Raises whatever attending would, before the cache is written. Returns `cache_seqlens`."""
    if rotates:  # Plan for the rotated queries' layout, so that attending finds the same plan.
        q = torch.empty_like(q, memory_format=torch.contiguous_format)
    # A CPU checks indices too, but its append sees neither the left padding nor earlier pages.
    has_indices = "kv_starts" in options or "block_table" in options
    if not torch.compiler.is_compiling():
        accel.explain(q, k_cache, v_cache, **options)
        if has_indices and q.is_cpu:
            call = AttentionCall(*autocast(q, k_cache, v_cache), **options)
            checked_attention(call, validate(call))
        return cache_seqlens
    call = AttentionCall(*autocast(q, k_cache, v_cache), **options)
    spec = validate(call)
    if not (has_indices and q.is_cpu):
        return cache_seqlens
    # A compiler orders ops only by their inputs, so the append must take one from the check.
    return cache_seqlens + (checked_attention(call, spec).kv_lens - options["kv_lens"])


def _terms(
    scale: float | None, causal: bool, window: Sequence[int], softcap: float, slopes: Tensor | None
) -> _Options:
    """Options for `accel.attention`. Unused ones are left out, to keep a plain call fast."""
    options: _Options = {"causal": True} if causal else {}
    if scale is not None:
        options["scale"] = _as_number(scale)
    if (sides := _sides(window)) != (None, None):
        options["window"] = sides
    if softcap and not _is_off("softcap", softcap := _as_number(softcap)):
        options["softcap"] = softcap
    if slopes is not None:  # flash-attn gives slopes no gradient, and one would rule out Triton.
        options["alibi_slopes"] = slopes.detach() if isinstance(slopes, Tensor) else slopes
    return options


def _sides(window: Any) -> tuple[int | None, int | None]:
    if type(window) is tuple and window == (-1, -1):  # The default, which must be quick.
        return None, None
    pair = window.tolist() if hasattr(window, "tolist") else window
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"window_size: expected a pair (left, right), got {window!r}")
    sides = [check_count("window_size", _as_number(n), _LOWEST_INT64) for n in pair]
    left, right = [None if n < 0 else n for n in sides]
    return left, right


def _is_off(name: str, value: Any) -> bool:
    check_number(name, value)
    return bool(value <= 0)


def _as_number(value: Any) -> Any:
    """flash-attn takes a tensor of one element for a number. A learnt one is left to be refused."""
    is_number = isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
    return value.item() if is_number else value


def _attend(
    q: Tensor, k: Tensor, v: Tensor, options: _Options, dropout_p: float, deterministic: bool,
    return_attn_probs: bool,
) -> Any:  # fmt: skip
    if dropout_p:
        options["dropout_p"] = _as_number(dropout_p)
    if return_attn_probs:
        if dropout_p:
            raise NotImplementedError("return_attn_probs: the dropout mask is never formed")
        result = accel.attention(q, k, v, return_lse=True, **options)
        return *_with_flash_lse(*result), q.new_empty(0)
    if deterministic and not getattr(q, "is_cpu", True):
        # Asking for the LSE rules out vendors' fused kernels, which sum gradients in any order.
        return accel.attention(q, k, v, return_lse=True, **options)[0]
    return accel.attention(q, k, v, **options)


def _with_flash_lse(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    return out, lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)


def _renamed(error: Exception, names: dict[str, str]) -> RuntimeError:
    return RuntimeError(re.sub(r"^\w+", lambda word: names.get(word[0], word[0]), str(error)))


def _as_int(bound: Any) -> Any:
    """Callers often pass the tensor `lengths.max()` as a bound, and flash-attn accepts it."""
    return int(bound) if isinstance(bound, Tensor) else bound


def _unpacked(name: str, packed: Tensor, count: int, rank: int) -> Sequence[Tensor]:
    if not isinstance(packed, Tensor) or packed.dim() != rank or packed.shape[-3] != count:
        found = list(packed.shape) if isinstance(packed, Tensor) else type(packed).__name__
        raise RuntimeError(f"{name}: expected {rank} axes, ending [{count}, H, D], got {found}")
    return packed.unbind(-3)


def _batch_of(x: Any, name: str = "q") -> int:
    shape: Sequence[int] = getattr(x, "shape", ())
    if len(shape) != 4:
        raise ValueError(f"{name}: expected a tensor of shape [batch, tokens, heads, dim]")
    return shape[0]


def _per_sequence(name: str, values: Tensor, q: Tensor) -> Tensor:
    check_shape(name, check_tensor(name, values, INTEGERS, q), ("batch", q.shape[0]))
    return values


def _as_lengths(
    lengths: Tensor | int | None, q: Tensor, cache: Tensor, table: Tensor | None
) -> Tensor | None:
    if lengths is None or isinstance(lengths, Tensor):
        return lengths
    capacity = cache.shape[1] * (1 if table is None else table.shape[-1])
    if check_count("cache_seqlens", lengths, 0) > capacity:
        raise ValueError(f"cache_seqlens: expected 0 to {capacity}, got {lengths}")
    return torch.full(q.shape[:1], lengths, dtype=torch.int32, device=q.device)


def _append_rotating(
    append: Callable[..., Any], q: Tensor, new_tokens: int, start: Tensor, rotary: _Options,
    is_spread: bool,
) -> Tensor:  # fmt: skip
    """Appends, and returns q with query i rotated to `start + i` if `is_spread`, else `start`."""
    queries = q.shape[1]
    if queries == new_tokens and (is_spread or queries == 1):
        rotated: Tensor = append(q=q, **rotary)
        return rotated
    steps = torch.arange(queries, device=q.device) * is_spread
    rotated = torch.zeros_like(q, memory_format=torch.contiguous_format)
    accel.append_kv(rotated, None, q, None, 0, positions=start[:, None] + steps, **rotary)
    append(**rotary)  # Last, as rotating q may still refuse the call.
    return rotated


def _spell_out(packed: Callable[..., Any], unpacked: Callable[..., Any], first: str) -> None:
    """Lists the parameters that `packed` passes on. Callers inspect them to learn what it takes."""
    signature, passed_on = inspect.signature(packed), dict(inspect.signature(unpacked).parameters)
    own = list(signature.parameters.values())[:-2]
    passed_on.pop("block_table", None)  # Packed K and V cannot be paged.
    others = list(passed_on.values())[list(passed_on).index(first) :]
    vars(packed)["__signature__"] = signature.replace(parameters=own + others)


_spell_out(flash_attn_qkvpacked_func, flash_attn_func, "dropout_p")
_spell_out(flash_attn_kvpacked_func, flash_attn_func, "dropout_p")
_spell_out(flash_attn_varlen_qkvpacked_func, flash_attn_varlen_func, "dropout_p")
_spell_out(flash_attn_varlen_kvpacked_func, flash_attn_varlen_func, "cu_seqlens_q")
