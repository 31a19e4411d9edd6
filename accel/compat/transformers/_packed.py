"""Attention over sequences packed into a batch's rows, as `DataCollatorWithFlattening` makes."""

import torch
from torch import Tensor

import accel
from ._masks import Options
from ._positions import Packed


def attend_rows(q: Tensor, k: Tensor, v: Tensor, packed: Packed, options: Options) -> Tensor:
    """Self-attention within each of the sequences that `position_ids` marked."""
    rows = q.shape[:2]
    q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
    offsets, longest = packed
    out = attend_packed(q, k, v, (offsets, offsets), (longest, longest), options)
    return out.view(*rows, *out.shape[2:])


def attend_packed(
    q: Tensor,
    k: Tensor | accel.QuantizedKV,
    v: Tensor | accel.QuantizedKV,
    offsets: tuple[Tensor | None, Tensor | None],
    longest: tuple[int | None, int | None],
    options: Options,
) -> Tensor:
    """`offsets` and `longest` are (query, key) pairs of `cu_seqlens` and of `max_seqlen`."""
    q_offsets, k_offsets = offsets
    if q_offsets is None or k_offsets is None:
        raise ValueError("cu_seq_lens_q, cu_seq_lens_k: expected both or neither")
    if q.shape[0] != 1 or "kv_lens" in options or "kv_starts" in options:
        raise ValueError("cu_seq_lens_q: expected a batch of one row, with no padding or past")
    max_q, max_k = (n if n is None else int(n) for n in longest)
    if "bias" in options:
        if max_q is None or max_k is None:
            raise ValueError("max_length_q, max_length_k: expected both with cu_seq_lens_q")
        bias = options["bias"].expand(1, -1, q.shape[1], k.shape[1])[0]
        rows, columns = _tokens(q_offsets, max_q, q.shape[1]), _tokens(k_offsets, max_k, k.shape[1])
        # Gather each sequence's diagonal block, so that work is not quadratic in the row's length.
        options["bias"] = bias[:, rows[:, :, None], columns[:, None, :]].transpose(0, 1)
    result = accel.attention(
        q[0], k[0], v[0], cu_seqlens_q=q_offsets, cu_seqlens_k=k_offsets,
        max_seqlen_q=max_q, max_seqlen_k=max_k, **options,
    )  # fmt: skip
    return output_of(result)[None]


def output_of(result: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _tokens(offsets: Tensor, longest: int, total: int) -> Tensor:
    return (offsets[:-1, None] + torch.arange(longest, device=offsets.device)).clamp(max=total - 1)
