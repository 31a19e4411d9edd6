"""Each library's call for a decode workload, on the same tensors.

A contender takes a workload and its first problem, does any planning, and returns a function from
a problem to a call. It returns None for a workload that the library does not take.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import accel
from accel._problem import Problem
from accel._workload import Workload

Prepare = Callable[[Problem], Callable[[], Tensor]]
Contender = Callable[[Workload, Problem], Prepare | None]

_DENSE_PAGE = 64  # FlashInfer sees a dense cache as consecutive pages of this size.


def ours(workload: Workload, first: Problem) -> Prepare:
    def prepare(p: Problem) -> Callable[[], Tensor]:
        return functools.partial(accel.attention, p.q, p.k, p.v, **p.options)

    return prepare


def _sdpa(workload: Workload, first: Problem) -> Prepare | None:
    if workload.page_size or workload.queries > 1 or len(set(workload.lens)) > 1:
        return None

    def prepare(p: Problem) -> Callable[[], Tensor]:
        q, k, v = (x.transpose(1, 2) for x in (p.q, p.k, p.v))
        return lambda: scaled_dot_product_attention(q, k, v, enable_gqa=True)

    return prepare


def _xformers(workload: Workload, first: Problem) -> Prepare | None:
    from xformers.ops import fmha

    fmha.common._built_with_cuda = True  # Its Triton op does not need its C++ library.
    if workload.page_size % 64:
        return None
    queries, lens = [workload.queries] * len(workload.lens), list(workload.lens)
    if workload.page_size:
        paged = fmha.attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
        mask = paged.from_seqlens(queries, lens, first.block_table, workload.page_size)
    else:
        padded = fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask
        mask = padded.from_seqlens(queries, max(lens), lens)
    heads, group, dim = workload.kv_heads, workload.q_heads // workload.kv_heads, workload.head_dim

    def prepare(p: Problem) -> Callable[[], Tensor]:
        q = p.q.view(1, -1, heads, group, dim)
        k, v = (x.view(1, -1, heads, 1, dim).expand(-1, -1, -1, group, -1) for x in (p.k, p.v))
        op = fmha.triton_splitk.FwOp
        return lambda: fmha.memory_efficient_attention_forward(q, k, v, mask, op=op)

    return prepare


def _flashinfer(path: str, workload: Workload, first: Problem) -> Prepare | None:
    import flashinfer

    page, dim, batch = workload.page_size or _DENSE_PAGE, workload.head_dim, len(workload.lens)
    is_taken = {
        "default": True,
        "xqa": workload.queries == 1 and page <= 128,
        "persistent": dim == 128,
        "fixed": len(set(workload.lens)) > 1,
    }
    if not is_taken[path]:
        return None
    lens, table = first.kv_lens, first.block_table
    assert lens is not None
    if table is None:
        table = torch.arange(first.k.shape[1] * batch // page).view(batch, -1).to(lens)
    counts = (lens + page - 1) // page
    pages = table[torch.arange(table.shape[1], device=lens.device) < counts[:, None]]
    page_offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    q_offsets = torch.arange(batch + 1).to(lens) * workload.queries
    scratch = torch.zeros(512 << 20, dtype=torch.uint8, device=lens.device)
    heads, is_causal = (workload.q_heads, workload.kv_heads), workload.queries > 1

    run: Any
    if path == "xqa":
        run = functools.partial(
            flashinfer.decode.xqa_batch_decode_with_kv_cache, workspace_buffer=scratch,
            block_tables=table, seq_lens=lens, max_seq_len=max(workload.lens), bmm1_scale=dim**-0.5,
        )  # fmt: skip
    elif path == "persistent":
        wrapper = flashinfer.BatchAttention("NHD")
        wrapper.plan(q_offsets, page_offsets, pages, lens, *heads, dim, dim, page, causal=True)
        run = wrapper.run
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch, "NHD", backend="fa2")
        wrapper.plan(
            q_offsets, page_offsets, pages, (lens - 1) % page + 1, *heads, dim, page,
            causal=is_causal, q_data_type=workload.dtype, kv_data_type=workload.dtype,
            fixed_split_size=2048 // page if path == "fixed" else None,
        )  # fmt: skip
        run = wrapper.run

    def prepare(p: Problem) -> Callable[[], Tensor]:
        cache = tuple(x.view(-1, page, workload.kv_heads, dim) for x in (p.k, p.v))
        return functools.partial(run, p.q.flatten(0, 1), cache)

    return prepare


SDPA_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "sdpa_flash": SDPBackend.FLASH_ATTENTION}
PEERS: dict[str, Contender] = {
    **dict.fromkeys(SDPA_BACKENDS, _sdpa),
    **{
        f"flashinfer_{path}": functools.partial(_flashinfer, path)
        for path in ("default", "xqa", "persistent", "fixed")
    },
    "xformers": _xformers,
}


def settings(name: str) -> Any:
    """A context for a contender's calls. Entering it is no part of their time."""
    return sdpa_kernel(SDPA_BACKENDS[name]) if name in SDPA_BACKENDS else contextlib.nullcontext()
