"""A block of attention through torch's fused kernels.

The query heads that share a KV head are folded into the query length, so the cache is read once.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from accel._calls.attention import COARSE_LSE, Result
from accel._common.torch_state import GRADIENTS, context_needs, is_traced
from . import reference
from .blocks import Block
from .blockwise import accumulator

Fused = Callable[[Tensor, Tensor, Tensor, Tensor | None, Block], Result]

# cuDNN takes tens of milliseconds to plan each new shape, and a decode step's shape is always new.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# sdpa_kernel sets process-wide state. Unlocked, one thread could restore another's choice for good.
_choosing_backends = threading.RLock()
# A bias that absorbs any score, like finfo.min, but stays finite when GPU kernels scale by log2(e).
_LOWEST_BIAS = -1e38

# Torch's own SDPA under a second name, so that an override of it that calls accel does not recurse.
_ATEN_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_library = torch.library.Library("accel", "FRAGMENT")
_library.define(str(_ATEN_SDPA._schema).removeprefix("aten::"))
_library.impl("scaled_dot_product_attention", _ATEN_SDPA.decompose, "CompositeImplicitAutograd")
scaled_dot_product_attention = torch.ops.accel.scaled_dot_product_attention.default


def _torch_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, block: Block) -> Result:
    def attend() -> Result:
        return scaled_dot_product_attention(q, k, v, mask, scale=block.scale), None

    if not q.is_cuda:
        return attend()
    lock = contextlib.nullcontext() if torch.compiler.is_compiling() else _choosing_backends
    with lock, sdpa_kernel(_WITHOUT_CUDNN):
        return attend()


def _cpu_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, block: Block) -> Result:
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(q, k, v, attn_mask=mask, scale=block.scale)


def attend(block: Block) -> Result:
    """Attends to a block that needs no soft cap, sink, dropout or LSE."""
    return _attend(block, _torch_fused)


def attend_with_lse(block: Block, fused: Fused = _cpu_fused) -> Result:
    """Attends to a CPU block: no soft cap, dropout or gradient, and one head size for K and V."""
    out, lse = _attend(block, fused)
    if block.sinks is None or lse is None or block.k.shape[2] == 0:
        return out, lse  # With no keys, `reference.attend` ran and has already added the sinks.
    logits = torch.stack(torch.broadcast_tensors(lse, block.sinks[..., 0].to(lse.dtype)))
    weights, lse = reference.softmax_with_lse(logits, 0)
    return out * weights[0, ..., None], lse


def _attend(block: Block, fused: Fused) -> Result:
    if block.k.shape[2] == 0 or block.q.shape[3] == 0:
        return reference.attend(block)
    rows = block.q.shape[2:4]
    dtype = block.q.dtype
    if block.addend is not None and block.addend.dtype != dtype:
        dtype = accumulator(dtype)  # The mask must have q's dtype, and must not be rounded.
    q, k, v = (_fusable(x.to(dtype)) for x in (block.q.flatten(2, 3), block.k, block.v))
    mask, is_empty = _mask(block, dtype)
    if block.addend is not None and mask is not None and _spoils_gradients(mask, q, k, v):
        return reference.attend(block)
    out, lse = fused(q, k, v, mask, block)
    if is_empty is not None:
        out = out.masked_fill(is_empty, 0)
        lse = None if lse is None else lse.masked_fill(is_empty[..., 0], -torch.inf)
    return out.unflatten(2, rows), None if lse is None else lse.unflatten(2, rows)


def _spoils_gradients(mask: Tensor, *others: Tensor) -> bool:
    """Whether a fused backward pass may rebuild the weights from a coarsely rounded LSE.

    A row's LSE is near its largest bias, which only a CPU can read without a sync.
    """
    needs = context_needs((mask, *others))
    if GRADIENTS not in needs:
        return False
    if not mask.is_cpu or needs != (GRADIENTS,) or is_traced():
        return True
    return not mask.detach().amax(-1).abs().max() < COARSE_LSE


def _fusable(x: Tensor) -> Tensor:
    """Copies `x` if needed: fused kernels assume a unit last stride, and aligned rows on a GPU."""
    may_pass = x.is_cpu or torch.compiler.is_compiling() or is_aligned(x)
    return x if has_rows(x) and may_pass else x.clone(memory_format=torch.contiguous_format)


def has_rows(x: Tensor) -> bool:
    """Whether only the last axis has stride 1. Fused kernels give outputs their inputs' layout."""
    outer = zip(x.shape[:-1], x.stride()[:-1], strict=True)
    return x.stride(-1) == 1 and all(size == 1 or stride != 1 for size, stride in outer)


def is_aligned(x: Tensor) -> bool:
    return all(n * x.element_size() % 16 == 0 for n in (x.storage_offset(), *x.stride()[:-1]))


def _mask(block: Block, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """The additive mask for folded heads, and the rows with no key, left unmasked to avoid NaN."""
    if block.addend is None and block.keep is None:
        return None, None
    mask = block.q.new_zeros((), dtype=dtype)
    if block.addend is not None:
        mask = block.addend.to(dtype)
        if dtype != torch.float16 and not mask.is_cpu:
            mask = torch.where(mask.isinf(), mask, mask.clamp(min=_LOWEST_BIAS))
    if block.keep is not None:
        mask = torch.where(block.keep, mask, -torch.inf)
    is_empty = mask.detach().amax(-1, keepdim=True) == -torch.inf
    return _folded(mask.masked_fill(is_empty, 0), block), _folded(is_empty, block)


def _folded(x: Tensor, block: Block) -> Tensor:
    if x.shape[2] > 1 or x.shape[3] > 1:
        x = x.expand(-1, -1, *block.q.shape[2:4], -1)
    return x.flatten(2, 3)
