"""Unfused reference attention, in fp32 or fp64. It works under every torch transform."""

import functools

import torch
from torch import Tensor

from .blocks import Block, accumulator, softmax_with_lse


def attend(block: Block) -> tuple[Tensor, Tensor]:
    dtype, rows, keys = accumulator(block.q.dtype), block.q.shape[2:4], block.k.shape[2]
    product = block.q.flatten(2, 3).to(dtype) @ block.k.to(dtype).mT
    scores = product.unflatten(2, rows) * block.scale
    if block.softcap is not None:
        scores = block.softcap * (scores / block.softcap).tanh()
    if block.addend is not None:
        scores = scores + block.addend.to(dtype)
    if block.keep is not None:
        scores = torch.where(block.keep, scores, -torch.inf)
    if block.sinks is not None:
        scores = torch.cat([scores, block.sinks.to(dtype).expand(*scores.shape[:-1], 1)], -1)

    weights, lse = softmax_with_lse(scores, -1)
    weights = weights[..., :keys]
    if block.dropout_p:
        weights = torch.nn.functional.dropout(weights, block.dropout_p)
    splits = min(block.splits, max(keys, 1))
    pieces = zip(weights.flatten(2, 3).chunk(splits, -1), block.v.chunk(splits, -2), strict=True)
    out = functools.reduce(torch.add, [part @ v.to(dtype) for part, v in pieces])
    return out.unflatten(2, rows), lse


def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merges partial results that are stacked on axis 0."""
    is_empty = lses.isinf()
    logits = lses.to(accumulator(lses.dtype)).masked_fill(is_empty, -torch.inf)
    weights, lse = softmax_with_lse(logits, 0)
    out = (outs.masked_fill(is_empty.mT[..., None], 0) * weights.mT[..., None]).sum(0)
    return out.to(outs.dtype).contiguous(), lse.to(lses.dtype).contiguous()
