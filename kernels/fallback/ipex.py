"""Calls intel-extension-for-pytorch's CPU kernels. The caller must import IPEX first."""

import torch
from torch import Tensor

from accel._calls.attention import AttentionCall, AttentionSpec, Result
from accel._quant.cache import data_of
from . import sdpa
from .blocks import Block

# With some other page sizes, IPEX 2.8 gives wrong results and corrupts the heap.
_PAGE_SIZES = (16, 32, 64, 128)
# On AVX2, gathering pages for SDPA measured faster below this many keys, and always in 16 bits.
MIN_PAGED_KEYS = 2048


def attend(block: Block) -> Result:
    return sdpa.attend_with_lse(block, _fused)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, block: Block) -> Result:
    return torch.ops.torch_ipex.flash_attention(q, k, v, attention_mask=mask, scale=block.scale)


def suits_paged_decode(call: AttentionCall, spec: AttentionSpec) -> bool:
    k, v = call.k, call.v
    return (
        isinstance(k, Tensor)
        and isinstance(v, Tensor)
        and set(spec.features) - {"scale", "causal"} == {"block_table", "kv_lens"}
        and spec.page_size in _PAGE_SIZES
        and spec.dtype == torch.float32
        and spec.queries == 1
        and spec.batch > 0
        and k.stride() == v.stride()
        and k.shape == v.shape
        and (k.is_contiguous() or k.transpose(1, 2).is_contiguous())
    )


def paged_decode(call: AttentionCall, spec: AttentionSpec, lens: Tensor, table: Tensor) -> Tensor:
    """One decode step that reads the pages in place. No length may be 0."""
    q = call.q[:, 0].contiguous()
    k, v = (data_of(cache).transpose(1, 2) for cache in (call.k, call.v))
    out = torch.empty_like(q)
    kv_head = torch.arange(spec.q_heads, dtype=torch.int32, device=q.device) // spec.group
    torch.ops.torch_ipex.single_query_cached_kv_attention(
        out, q, k, v, kv_head, spec.scale,
        table.int().contiguous(), lens.int().contiguous(), spec.page_size, int(lens.max()),
        None, -1, 1.0, 1.0, -1.0,  # No ALiBi, window, cache scales or soft cap.
    )  # fmt: skip
    return out[:, None]
