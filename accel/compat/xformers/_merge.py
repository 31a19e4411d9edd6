"""xformers' forms of `accel.merge`, which differ in their order of axes."""

from collections.abc import Sequence

import torch
from torch import Tensor

import accel
from ._errors import FailedCheck
from ._validate import check_output_dtype

Parts = Tensor | Sequence[Tensor]


def merge_attentions(
    attn_split: Parts,
    lse_split: Parts,
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Combines the results of `memory_efficient_attention_partial` over disjoint sets of keys.

    The parts are `[B, M, (G,) H, K]` and `[B, (G,) H, M]`, in lists or stacked on axis 0.
    Returns the output, and the LSE or None.
    """
    outs, lses = _stacked("attn_split", attn_split), _stacked("lse_split", lse_split)
    if not write_lse and torch.is_grad_enabled() and (outs.requires_grad or lses.requires_grad):
        raise ValueError("write_lse: expected True for parts that require a gradient")
    out, lse = _merged(outs, lses, output_dtype)
    return out, lse if write_lse else None


def merge_into(
    attn_out: Tensor, lse_out: Tensor | None, attn_split: Tensor, lse_split: Tensor
) -> None:
    """Merges `[B, G, H, parts, M, K]` and `[B, G, H, parts, M]`, outside autograd.

    Writes `attn_out` (`[B, M, G, H, K]`) and, if given, `lse_out` (`[B, G, H, M]`).
    """
    if (rank := attn_split.dim()) != 6:
        raise ValueError(f"attn_split: expected [B, G, H, parts, M, K], got {rank} axes")
    batch, groups, heads, _, queries, dim = attn_split.shape
    _check_shape("lse_split", lse_split, attn_split.shape[:-1])
    _check_shape("attn_out", attn_out, (batch, queries, groups, heads, dim))
    if lse_out is not None:
        _check_shape("lse_out", lse_out, (batch, groups, heads, queries))
    with torch.no_grad():
        outs, lses = attn_split.permute(3, 0, 4, 1, 2, 5), lse_split.movedim(3, 0)
        out, lse = _merged(outs, lses, attn_out.dtype)
        attn_out.copy_(out)
        if lse_out is not None:
            lse_out.copy_(lse)


def merge_attentions_varargs(
    attn_split: Sequence[Tensor],
    lse_split: Sequence[Tensor],
    write_lse: bool,
    output_dtype: torch.dtype | None,
    B: int,
    M: int,
    G: int,
    H: int,
    Kq: int,
) -> list[Tensor]:
    """Merges parts of `[B, G, H, M, Kq]` and `[B, G, H, M]`, with gradients.

    Returns the output, `[B, M, G, H, Kq]`, and with `write_lse` the LSE.
    """
    outs, lses = _stacked("attn_split", attn_split), _stacked("lse_split", lse_split)
    _check_shape("attn_split", outs, (len(attn_split), B, G, H, M, Kq))
    out, lse = _merged(outs.movedim(4, 2), lses, output_dtype)
    return [out, lse] if write_lse else [out]


def merge_attentions_varargs_backward(
    attn_split: Sequence[Tensor],
    lse_split: Sequence[Tensor],
    attn_out: Tensor,
    lse_out: Tensor,
    grad_attn: Tensor,
    grad_lse: Tensor,
) -> tuple[list[Tensor], list[Tensor]]:
    """The gradients of each part's output and LSE, given the gradients of the merged pair."""
    outs, lses = _stacked("attn_split", attn_split), _stacked("lse_split", lse_split)
    if attn_out.dim() != 5:
        raise ValueError(f"attn_out: expected [B, M, G, H, K], got {list(attn_out.shape)}")
    merged = attn_out.movedim(1, 3)
    _check_shape("attn_split", outs, (len(attn_split), *merged.shape))
    _check_shape("lse_split", lses, outs.shape[:-1])
    _check_shape("lse_out", lse_out, merged.shape[:-1])
    _check_shape("grad_attn", grad_attn, attn_out.shape)
    _check_shape("grad_lse", grad_lse, lse_out.shape)

    shares, grad = share_of(lses, lse_out), grad_attn.movedim(1, 3)
    pulls = ((outs.to(shares.dtype) - merged) * grad).sum(-1) + grad_lse
    d_lses = torch.where(lses.isinf(), 0, shares * pulls)  # An empty part may hold NaN.
    d_outs = [d.to(x.dtype) for d, x in zip(shares[..., None] * grad, attn_split, strict=True)]
    return d_outs, [d.to(x.dtype) for d, x in zip(d_lses, lse_split, strict=True)]


def share_of(part_lse: Tensor, whole_lse: Tensor) -> Tensor:
    """A part's weight in a merge, exp(part_lse - whole_lse). An infinite LSE means no keys."""
    return torch.where(part_lse.isinf() | whole_lse.isinf(), 0, (part_lse - whole_lse).exp())


def _check_shape(name: str, x: Tensor, shape: Sequence[int]) -> None:
    if tuple(x.shape) != tuple(shape):
        raise FailedCheck(f"{name}: expected shape {list(shape)}, got {list(x.shape)}")


def _stacked(name: str, parts: Parts) -> Tensor:
    if len(parts) == 0:
        raise ValueError(f"{name}: expected at least one part, got none")
    if isinstance(parts, Tensor):
        return parts
    for part in parts:
        _check_shape(name, part, parts[0].shape)
    return torch.stack(list(parts))


def _merged(outs: Tensor, lses: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """Merges outputs `[parts, B, M, (G,) H, K]` with LSEs `[parts, B, (G,) H, M]`."""
    if outs.dim() not in (5, 6):
        raise ValueError(f"attn_split: expected parts of BMHK or BMGHK, got {list(outs.shape[1:])}")
    parts, batch, queries, *heads, _ = outs.shape
    _check_shape("lse_split", lses, (parts, batch, *heads, queries))
    dtype = outs.dtype if dtype is None else dtype
    check_output_dtype(dtype)
    # `accel.merge` rounds to the parts' dtype, so a wider result needs wider parts.
    wide_outs = outs.to(torch.promote_types(outs.dtype, dtype))
    wide_lses = lses.to(torch.promote_types(lses.dtype, torch.float32))
    out, lse = accel.merge(wide_outs.flatten(3, -2), wide_lses.flatten(2, -2))
    return out.reshape(outs.shape[1:]).to(dtype), lse.reshape(lses.shape[1:]).to(lses.dtype)
