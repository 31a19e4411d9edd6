"""Each library's call for a decode workload, on the same tensors.

A contender takes a workload and its first call, does any planning, and returns a function from an
`AttentionCall` to a thunk to time. It returns None if the library does not support the workload.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import accel
from accel._calls.attention import AttentionCall
from accel._quant.cache import Cache, data_of, parts_of
from accel._samples.workload import Workload

Prepare = Callable[[AttentionCall], Callable[[], Tensor]]
Contender = Callable[[Workload, AttentionCall], Prepare | None]

_DENSE_PAGE = 64  # FlashInfer sees a dense cache as consecutive pages of this size.
_XFORMERS_CACHES = (None, "fp8", "int4", "int4_g4", "xformers_fp8", "xformers_int4")


def ours(workload: Workload, first: AttentionCall) -> Prepare:
    def prepare(call: AttentionCall) -> Callable[[], Tensor]:
        return functools.partial(accel.attention, call.q, call.k, call.v, **call.options)

    return prepare


def ours_invariant(workload: Workload, first: AttentionCall) -> Prepare:
    return lambda call: ours(workload, first)(call._replace(batch_invariant=True))


def _sdpa(workload: Workload, first: AttentionCall) -> Prepare | None:
    if workload.page_size or workload.queries > 1 or len(set(workload.lens)) > 1:
        return None
    if workload.cache or workload.value_dim:
        return None

    def prepare(call: AttentionCall) -> Callable[[], Tensor]:
        q, k, v = (x.transpose(1, 2) for x in (call.q, data_of(call.k), data_of(call.v)))
        return lambda: scaled_dot_product_attention(q, k, v, enable_gqa=True)

    return prepare


def _xformers_rows(cache: Cache) -> tuple[Tensor, Tensor | None]:
    """A cache in xformers' layout, and for fp8 the int32 words that hold each scale and shift."""
    data, scales, format = parts_of(cache)
    if scales is None:
        return data, None
    if scales.dtype == torch.float32:
        scales = torch.cat([scales, torch.zeros_like(scales)], -1)
    codes, words = (x.contiguous().view(torch.int32) for x in (data, scales.half()))
    return (torch.cat([words, codes], -1), None) if format == "int4" else (codes, words)


def _xformers(workload: Workload, first: AttentionCall) -> Prepare | None:
    from xformers.ops import fmha

    fmha.common._built_with_cuda = True  # xformers' Triton op runs without its C++ library.
    return through_xformers(fmha, workload, first)


def through_xformers(fmha: Any, workload: Workload, first: AttentionCall) -> Prepare | None:
    """`fmha` is `xformers.ops.fmha` or `accel.compat.xformers`."""
    if workload.page_size % 64 or workload.value_dim or workload.cache not in _XFORMERS_CACHES:
        return None
    queries, lens = [workload.queries] * len(workload.lens), list(workload.lens)
    if workload.page_size:
        paged = fmha.attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
        mask = paged.from_seqlens(queries, lens, first.block_table, workload.page_size)
    else:
        padded = fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask
        mask = padded.from_seqlens(queries, max(lens), lens)
    heads, group, dim = workload.kv_heads, workload.q_heads // workload.kv_heads, workload.head_dim

    splitk, groups = fmha.triton_splitk, getattr(first.k, "groups", 1)
    op = type("Grouped", (splitk.FwOp,), {"NUM_GROUPS": groups}) if groups > 1 else splitk.FwOp

    def shared(x: Tensor) -> Tensor:
        return x.view(1, -1, heads, 1, x.shape[-1]).expand(-1, -1, -1, group, -1)

    def prepare(call: AttentionCall) -> Callable[[], Tensor]:
        q = call.q.view(1, -1, heads, group, dim)
        (k, k_words), (v, v_words) = _xformers_rows(call.k), _xformers_rows(call.v)
        k, v = shared(k), shared(v)
        if k_words is None or v_words is None:
            return lambda: fmha.memory_efficient_attention_forward(q, k, v, mask, op=op)
        words = {
            "k_fp8_scale_shift": shared(k_words)[..., 0],
            "v_fp8_scale_shift": shared(v_words)[..., 0],
        }
        forward = fmha._memory_efficient_attention_forward
        return lambda: forward(splitk.InputsFp8(q, k, v, mask, **words), op=op)

    return prepare


class _Pages(NamedTuple):
    """A batch as FlashInfer describes it."""

    size: int
    lens: Tensor
    table: Tensor
    q_offsets: Tensor
    offsets: Tensor
    numbers: Tensor


def _pages(workload: Workload, first: AttentionCall) -> _Pages:
    page, batch = workload.page_size or _DENSE_PAGE, len(workload.lens)
    lens, table = first.kv_lens, first.block_table
    assert lens is not None
    if table is None:
        table = torch.arange(first.k.shape[1] * batch // page).view(batch, -1).to(lens)
    counts = (lens + page - 1) // page
    numbers = table[torch.arange(table.shape[1], device=lens.device) < counts[:, None]]
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    q_offsets = torch.arange(batch + 1).to(lens) * workload.queries
    return _Pages(page, lens, table, q_offsets, offsets, numbers)


def _scratch(like: Tensor) -> Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device=like.device)


def _flashinfer(path: str, workload: Workload, first: AttentionCall) -> Prepare | None:
    import flashinfer

    dim = workload.head_dim
    is_taken = {
        "default": True,
        "xqa": workload.queries == 1 and workload.page_size <= 128,
        "persistent": dim == 128 and workload.cache is None,
        "fixed": len(set(workload.lens)) > 1,
    }
    if not is_taken[path] or workload.value_dim or workload.cache not in (None, "fp8_static"):
        return None
    page, lens, table, q_offsets, offsets, pages = _pages(workload, first)
    heads, is_causal = (workload.q_heads, workload.kv_heads), workload.queries > 1
    data, scales, _ = parts_of(first.k)
    cache_scale = 1.0 if scales is None else float(scales[0])

    run: Any
    if path == "xqa":
        run = functools.partial(
            flashinfer.decode.xqa_batch_decode_with_kv_cache, workspace_buffer=_scratch(lens),
            block_tables=table, seq_lens=lens, max_seq_len=max(workload.lens),
            bmm1_scale=dim**-0.5 * cache_scale, bmm2_scale=cache_scale,
        )  # fmt: skip
    elif path == "persistent":
        wrapper = flashinfer.BatchAttention("NHD")
        wrapper.plan(q_offsets, offsets, pages, lens, *heads, dim, dim, page, causal=True)
        run = wrapper.run
    else:
        kind = flashinfer.BatchPrefillWithPagedKVCacheWrapper
        wrapper = kind(_scratch(lens), "NHD", backend="fa2")
        wrapper.plan(
            q_offsets, offsets, pages, (lens - 1) % page + 1, *heads, dim, page,
            causal=is_causal, q_data_type=workload.dtype, kv_data_type=data.dtype,
            fixed_split_size=2048 // page if path == "fixed" else None,
        )  # fmt: skip
        run = wrapper.run
        if scales is not None:
            run = functools.partial(run, k_scale=cache_scale, v_scale=cache_scale)

    def prepare(call: AttentionCall) -> Callable[[], Tensor]:
        cache = tuple(data_of(x).view(-1, page, workload.kv_heads, dim) for x in (call.k, call.v))
        return functools.partial(run, call.q.flatten(0, 1), cache)

    return prepare


def _flashinfer_mla(backend: str, workload: Workload, first: AttentionCall) -> Prepare | None:
    import flashinfer

    if not workload.value_dim or workload.cache:
        return None
    page, lens, _, q_offsets, offsets, pages = _pages(workload, first)
    sizes = [workload.value_dim, workload.head_dim - workload.value_dim]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_scratch(lens), backend=backend)
    wrapper.plan(
        q_offsets, offsets, pages, lens, workload.q_heads, *sizes, page, workload.queries > 1,
        workload.head_dim**-0.5, workload.dtype, workload.dtype,
    )  # fmt: skip

    def prepare(call: AttentionCall) -> Callable[[], Tensor]:
        q, cache = call.q.flatten(0, 1), data_of(call.k).view(-1, page, workload.head_dim)
        return functools.partial(wrapper.run, *q.split(sizes, -1), *cache.split(sizes, -1))

    return prepare


SDPA_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "sdpa_flash": SDPBackend.FLASH_ATTENTION}
PEERS: dict[str, Contender] = {
    **dict.fromkeys(SDPA_BACKENDS, _sdpa),
    **{
        f"flashinfer_{path}": functools.partial(_flashinfer, path)
        for path in ("default", "xqa", "persistent", "fixed")
    },
    **{f"flashinfer_mla_{x}": functools.partial(_flashinfer_mla, x) for x in ("fa2", "fa3")},
    "xformers": _xformers,
}


def settings(name: str) -> Any:
    """The context in which to run a contender. Entering the context is not timed."""
    return sdpa_kernel(SDPA_BACKENDS[name]) if name in SDPA_BACKENDS else contextlib.nullcontext()
