"""What a quantised layer hands to the attention hook, and attention over it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import accel
from accel._quant.cache import Cache
from ._masks import Options
from ._opaque import Opaque
from ._slots import ring_table


class Stored(Opaque):
    """A layer's keys or values, as a mask of `positions` columns sees them.

    Args:
        end: the number of tokens so far, this pass's included.
        known_end: `end`, if the host knows it.
        tail: the newest tokens before they were rounded, if `recent` is not 0.
        recent: how many tokens each query reads from `tail`, counting its own.
    """

    MISUSE = (
        "QuantizedKVCache needs attn_implementation='accel', and a model that passes its cached "
        "keys and values straight to attention"
    )

    def __init__(
        self,
        cache: Cache,
        positions: int,
        end: int | Tensor,
        known_end: int | None,
        tail: Tensor | None,
        recent: int,
    ) -> None:
        self.cache, self.positions, self.tail, self.recent = cache, positions, tail, recent
        self.end, self.known_end = end, known_end

    def to(self, device: torch.device | str | int) -> Stored:
        """Models call `to` when a layer reuses another layer's keys and values."""
        end = self.end.to(device) if isinstance(self.end, Tensor) else self.end
        tail = None if self.tail is None else self.tail.to(device)
        return Stored(self.cache.to(device), self.positions, end, self.known_end, tail, self.recent)

    def options_for(self, mask: Tensor) -> Options:
        """Options for a caller's own mask, which need not cover the unused slots."""
        if mask.shape[-1] == self.known_end:
            mask = torch.nn.functional.pad(mask, (0, self.positions - mask.shape[-1]))
        return {"bias": mask, "kv_lens": self.lengths()}

    def check(self, options: Options, is_local: bool) -> None:
        """Refuses a call that would read unused slots, or tokens that a ring has forgotten."""
        is_full = self.known_end == self.positions and "align" not in options
        if "kv_lens" not in options and "bias" not in options and not is_full:
            raise ValueError("QuantizedKVCache: expected causal attention, or an attention_mask")
        end = self.positions if self.known_end is None else self.known_end
        if end > self.cache.shape[1] and not is_local:
            raise ValueError(
                "attention_mask: QuantizedKVCache has forgotten the tokens outside this layer's "
                "window, so the layer needs the model's own mask; pass a 2-D attention_mask"
            )

    def lengths(self, less: int = 0) -> Tensor:
        """`end - less` for each row of the batch, or 0 if that is negative."""
        batch = self.cache.shape[0]
        if isinstance(self.end, Tensor):
            return (self.end - less).clamp(min=0).repeat(batch)
        return torch.full((batch,), max(self.end - less, 0), device=self.cache.device)


def attend_stored(q: Tensor, key: Stored, value: Stored, options: Options) -> Any:
    """`accel.attention` for `q`, which is `[B, S, H, D]`."""
    table = ring_table(key.cache, key.positions)
    if key.tail is None or value.tail is None:
        return accel.attention(q, key.cache, value.cache, block_table=table, **options)

    tails = key.tail.to(q.dtype), value.tail.to(q.dtype)
    left = options.get("window", (None, None))[0]
    if left is not None and left < key.recent:
        return accel.attention(q, *tails, **_over_tail(key, tails[0].shape[1], options))
    wide = torch.promote_types(q.dtype, torch.float32)
    options = {**options, "return_lse": True, "out_dtype": wide}
    near = accel.attention(q, *tails, **_over_tail(key, tails[0].shape[1], options))
    far = accel.attention(q, key.cache, value.cache, block_table=table, **_over_codes(key, options))
    return accel.merge([far[0], near[0]], [far[1], near[1]])[0].to(q.dtype)


def _over_tail(key: Stored, size: int, options: Options) -> Options:
    """`options` for each query's `recent` newest keys, which are among the tail's `size` slots."""
    options, device = {**options}, key.cache.device
    options.pop("kv_lens", None)
    left, right = options.get("window", (None, None))
    options["window"] = key.recent - 1 if left is None else min(left, key.recent - 1), right
    origin = key.end - size  # The position of the tail's first slot, which is negative at first.
    if "kv_starts" in options:
        options["kv_starts"] = (options["kv_starts"] - origin).clamp(0, size)
    elif isinstance(origin, Tensor) or origin < 0:
        options["kv_starts"] = (size - key.lengths()).clamp(min=0)
    if "bias" in options and options["bias"].shape[-1] > 1:
        columns = torch.arange(size, device=device) + origin
        options["bias"] = options["bias"].index_select(-1, columns.clamp(0, key.positions - 1))
    return options


def _over_codes(key: Stored, options: Options) -> Options:
    """`options` for each query's older keys.

    The last query sits at the last key. So with `recent` fewer keys, causal attention stops
    `recent` tokens short of each query.
    """
    options = {**options, "causal": True, "kv_lens": key.lengths(less=key.recent)}
    options.pop("sinks", None)  # The tail's softmax has them.
    if "kv_starts" in options:
        options["kv_lens"] = (options["kv_lens"] - options["kv_starts"]).clamp(min=0)
    if "window" in options:
        options["window"] = options["window"][0] - key.recent, 0
    return options
