"""`flash_attn.layers.rotary`, in plain torch.

`cos` and `sin` are `[positions, rotary_dim / 2]`, and turn the first `rotary_dim` elements of each
head in pairs: neighbours if `interleaved`, and otherwise i with i + rotary_dim / 2.
"""

import torch
from torch import Tensor

from accel.compat.flash_attn import _unpacked
from .flash_attn_3 import split_heads

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

Offsets = int | Tensor


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair by a right angle."""
    first, second = _pairs(x, interleaved)
    return _joined(-second, first, interleaved)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """x is `[..., S, H, D]`, and the tables have one row for each of its tokens."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1] or cos.shape != sin.shape:
        raise RuntimeError(
            f"cos, sin: expected one shape, with at most {x.shape[-1] // 2} columns, "
            f"got {list(cos.shape)} and {list(sin.shape)}"
        )
    first, second = _pairs(x[..., :width], interleaved)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    turned = _joined(first * cos - second * sin, second * cos + first * sin, interleaved)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: Offsets = 0, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    """x is `[B, S, H, D]`, or `[total, H, D]` with `cu_seqlens`. `max_seqlen` is only a bound."""
    if x.dim() != (4 if cu_seqlens is None else 3):
        expected = "[B, S, H, D], or [total, H, D] with cu_seqlens"
        raise RuntimeError(f"x: expected shape {expected}, got {list(x.shape)}")
    if cu_seqlens is not None:
        positions = _packed_positions(x.shape[0], cu_seqlens, seqlen_offsets)
    elif isinstance(seqlen_offsets, Tensor):
        positions = seqlen_offsets[:, None] + torch.arange(x.shape[1], device=x.device)
    elif 0 <= seqlen_offsets <= cos.shape[0] - x.shape[1]:
        positions = torch.arange(seqlen_offsets, seqlen_offsets + x.shape[1], device=x.device)
    else:
        last = seqlen_offsets + x.shape[1] - 1
        raise RuntimeError(f"cos: has no rows {seqlen_offsets} to {last}, of {cos.shape[0]}")
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table.detach()[positions].to(wide) for table in (cos, sin))
    out = apply_rotary_emb_torch(x, cos, sin, interleaved).to(x.dtype)
    return _written(x, out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, seqlen_offsets: Offsets = 0,
    cu_seqlens: Tensor | None = None, max_seqlen: int | None = None, interleaved: bool = False,
    inplace: bool = False, conjugate: bool = False,
) -> Tensor:  # fmt: skip
    """`apply_rotary_emb` outside autograd. `conjugate` turns the other way."""
    sin = -sin if conjugate else sin
    with torch.no_grad():
        return apply_rotary_emb(x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens)


def apply_rotary_emb_qkv_(
    qkv: Tensor, cos: Tensor, sin: Tensor, cos_k: Tensor | None = None, sin_k: Tensor | None = None,
    interleaved: bool = False, seqlen_offsets: Offsets = 0, num_heads_q: int | None = None,
) -> Tensor:  # fmt: skip
    """Turns q and k in place. qkv is `[B, S, 3, H, D]`, or `[B, S, num_heads_q + 2 Hk, D]`."""
    q, k, v = split_heads(qkv, num_heads_q)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, False, seqlen_offsets)
    return _written(qkv, torch.cat([q, k, v], 2).reshape(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: Offsets = 0
) -> Tensor:
    """Turns k in place. kv is `[B, S, 2, H, D]`."""
    k, v = _unpacked("kv", kv, 2, 5)
    k = apply_rotary_emb(k, cos, sin, interleaved, False, seqlen_offsets)
    return _written(kv, torch.stack([k, v], 2))


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables, and turns q and k in place. `scale_base` adds xPos's decay with distance.

    The private names are flash-attn's, because models' subclasses use them.
    """

    inv_freq: Tensor
    scale: Tensor | None
    _cos_cached: Tensor
    _sin_cached: Tensor
    _cos_k_cached: Tensor
    _sin_k_cached: Tensor

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False,
        scale_base: float | None = None, device: torch.device | str | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = None if scale_base is None else (self._depths(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        for table in ("_cos_cached", "_sin_cached", "_cos_k_cached", "_sin_k_cached"):
            setattr(self, table, None)

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: Offsets = 0,
        max_seqlen: int | None = None, num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
        """With `kv`, the first argument is q alone. Offsets in a tensor need `max_seqlen` once."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif not self._seq_len_cached:
            raise RuntimeError("max_seqlen: expected a bound, as seqlen_offset is a tensor")
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            tables = *of_q, *of_k
            return apply_rotary_emb_qkv_(qkv, *tables, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)

    def _depths(self, device: torch.device | str | None) -> Tensor:
        """Each pair's place in the head, from 0 to under 1."""
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._depths(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        held = self._cos_cached
        fits = held is not None and (held.device, held.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached:
            return
        # Casting the model rounds the buffer, and far positions need its full precision.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(device).pow((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (
                (cos / decay).to(dtype),
                (sin / decay).to(dtype),
            )
            cos, sin = cos * decay, sin * decay
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
        self._seq_len_cached = seqlen


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)


def _joined(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)


def _packed_positions(total: int, cu_seqlens: Tensor, offsets: Offsets) -> Tensor:
    """Each token's position. A token outside every sequence is given position 0."""
    tokens = torch.arange(total, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    sequences = torch.bucketize(tokens, cu_seqlens[1:-1].contiguous(), right=True)
    positions = tokens - (cu_seqlens[:-1] - offsets)[sequences]
    return positions * ((cu_seqlens[0] <= tokens) & (tokens < cu_seqlens[-1]))


def _written(x: Tensor, result: Tensor) -> Tensor:
    """Stores `result` in x, and returns the tensor that carries the result's gradient."""
    if not result.requires_grad:
        return x.copy_(result)
    # Autograd forbids writing to a leaf, or to a view from `unbind`, but flash-attn allows both.
    x.data.copy_(result.detach())
    return result
