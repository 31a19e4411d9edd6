"""Unfused reference attention, in fp32 or fp64. It works under every torch transform."""

import functools

import torch
from torch import Tensor

from .blocks import Block, Terms
from .blockwise import accumulator
from .products import product_for


def _exponentials(logits: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """exp(logits - row_max), `row_max`, and `row_sum`, which is 1 for a row of all -inf."""
    fixed = logits.detach()
    has_logits = logits.shape[axis] > 0
    row_max = fixed.amax(axis, True) if has_logits else fixed.sum(axis, True) - torch.inf
    is_empty = row_max == -torch.inf
    weights = (logits - row_max.masked_fill(is_empty, 0)).exp()
    return weights, row_max, weights.sum(axis, keepdim=True).masked_fill(is_empty, 1)


def softmax_with_lse(logits: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """A row of all -inf logits gets weights of 0, an LSE of -inf, and finite derivatives."""
    weights, row_max, row_sum = _exponentials(logits, axis)
    return weights / row_sum, (row_max + row_sum.log()).squeeze(axis)


def _logits(block: Block, product: Tensor) -> Tensor:
    """Turns Q @ K.T into scores, with any sink as a last column."""
    scores = product * block.scale
    if block.softcap is not None:
        scores = block.softcap * (scores / block.softcap).tanh()
    if block.addend is not None:
        scores = scores + block.addend.to(scores.dtype)
    if block.keep is not None:
        scores = torch.where(block.keep, scores, -torch.inf)
    return scores if block.sinks is None else _with_column(scores, block.sinks)


def _with_column(scores: Tensor, column: Tensor) -> Tensor:
    return torch.cat([scores, column.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1)


def _of_values(block: Block, weights: Tensor) -> Tensor:
    """What multiplies V: `weights` without the sink's column, after dropout, with heads folded."""
    if block.sinks is not None:
        weights = weights[..., :-1]
    return (weights if block.dropout is None else weights * block.dropout).flatten(2, 3)


def attend(block: Block) -> tuple[Tensor, Tensor]:
    dtype, rows = accumulator(block.q.dtype), block.q.shape[2:4]
    product = block.q.flatten(2, 3).to(dtype) @ block.k.to(dtype).mT
    weights, lse = softmax_with_lse(_logits(block, product.unflatten(2, rows)), -1)
    splits = min(block.splits, max(block.k.shape[2], 1))
    kept = _of_values(block, weights).chunk(splits, -1)
    pieces = zip(kept, block.v.chunk(splits, -2), strict=True)
    out = functools.reduce(torch.add, [part @ v.to(dtype) for part, v in pieces])
    return out.unflatten(2, rows), lse


def tangents(block: Block, moving: Terms) -> tuple[Tensor, Tensor]:
    """The tangents of the output and the LSE, given those of the block's terms.

    With weights P, the scores' tangent dS and A = P * dS, the first is P dV + A V - sum(A) O and
    the second is sum(A). Every second derivative is a backward pass through this function. Its time
    goes in passes over the scores, so products are joined and only the results are normalised.
    """
    multiply, rows, dim = product_for(block.q), block.q.shape[2:4], block.v.shape[-1]

    def by_group(a: Tensor, b: Tensor) -> Tensor:
        return multiply(a, b).unflatten(2, rows)

    product = by_group(block.q.flatten(2, 3), block.k.mT)
    slope = None
    if block.softcap is not None:
        slope = 1 - (product * (block.scale / block.softcap)).tanh().square()
    weights, _, row_sum = _exponentials(_logits(block, product), -1)
    del product

    d_scores = weights.new_zeros(()).expand(*weights.shape[:-1], block.k.shape[2])
    pairs = (moving.q, block.k), (block.q, moving.k)
    if factors := [(q, k) for q, k in pairs if q is not None and k is not None]:
        queries, keys = (torch.cat(side, -1) for side in zip(*factors, strict=True))
        d_scores = by_group((queries.to(weights.dtype) * block.scale).flatten(2, 3), keys.mT)
        d_scores = d_scores if slope is None else d_scores * slope
    if moving.addend is not None:
        d_scores = d_scores + moving.addend.to(weights.dtype)
    if block.sinks is not None:
        d_sinks = torch.zeros_like(block.sinks) if moving.sinks is None else moving.sinks
        d_scores = _with_column(d_scores, d_sinks)
    d_weights = weights * d_scores

    values = block.v if moving.v is None else torch.cat([block.v, moving.v], -1)
    sums = by_group(_of_values(block, weights), values) / row_sum
    d_lse = d_weights.sum(-1, keepdim=True) / row_sum
    d_out = by_group(_of_values(block, d_weights), block.v) / row_sum - d_lse * sums[..., :dim]
    return d_out if moving.v is None else d_out + sums[..., dim:], d_lse[..., 0]


def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merges partial results that are stacked on axis 0."""
    is_empty = lses.isinf()
    logits = lses.to(accumulator(lses.dtype)).masked_fill(is_empty, -torch.inf)
    weights, lse = softmax_with_lse(logits, 0)
    out = (outs.masked_fill(is_empty.mT[..., None], 0) * weights.mT[..., None]).sum(0)
    return out.to(outs.dtype).contiguous(), lse.to(lses.dtype).contiguous()
