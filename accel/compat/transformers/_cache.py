"""A transformers `Cache` whose keys and values the kernels read as quantised codes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

import accel
from accel._common.checks import check_count
from accel._quant.formats import find_format
from ._opaque import Opaque

_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_GROWTH_STEP = 256
_HEAD_SIZE_OF_EVERY_FORMAT = 64

Encoding = tuple[str, int]  # A format's name, and the number of scale groups in a head.


class Stored(Opaque):
    """A layer's keys or values, of which the first `length` slots are in use."""

    MISUSE = (
        "QuantizedKVCache needs attn_implementation='accel', and a model that passes its cached "
        "keys and values straight to attention"
    )

    def __init__(self, cache: accel.QuantizedKV, length: int) -> None:
        self.cache, self.length = cache, length

    def to(self, device: torch.device | str | int) -> Stored:
        """Models call `to` when a layer reuses another layer's keys and values."""
        return Stored(self.cache.to(device), self.length)

    def check_full(self) -> None:
        """Refuses a cache with unused slots, for a call that has no mask to hide them."""
        if self.length != self.cache.shape[1]:
            raise ValueError("QuantizedKVCache: expected causal attention, or an attention_mask")


class QuantizedKVCache(Cache):  # type: ignore[misc]
    """A growing cache in one of `accel.quantize_kv`'s formats, for `attn_implementation="accel"`.

    Args:
        config: the model's configuration.
        format: the keys' format, and the values' too unless `value_format` is given.
        groups: the scale groups in each head, for whichever of keys and values is "int4".
        capacity: the number of tokens to allocate at first. Growing further copies the cache.
    """

    def __init__(
        self,
        config: Any,
        format: str = "int8",
        *,
        value_format: str | None = None,
        groups: int = 1,
        capacity: int = 0,
    ) -> None:
        if config.is_encoder_decoder:
            raise ValueError("config: expected a decoder-only model, got an encoder-decoder")
        decoder = config.get_text_config(decoder=True)
        for kind in getattr(decoder, "layer_types", None) or ():
            if kind not in _LAYER_TYPES:
                raise ValueError(f"config: expected layers among {_LAYER_TYPES}, got {kind!r}")
        check_count("capacity", capacity, 0)
        formats = format, format if value_format is None else value_format
        if not all(isinstance(name, str) for name in formats):
            raise TypeError(f"format, value_format: expected names, got {formats}")
        grouped = [f for f in formats if len(find_format(f).group_counts) > 1]
        keys, values = [(f, groups if f in grouped or not grouped else 1) for f in formats]
        for encoding in (keys, values):  # Refuse a bad encoding now, not in the first forward pass.
            _empty((0, 0, 1, _HEAD_SIZE_OF_EVERY_FORMAT), encoding, torch.device("cpu"))
        layers = [_Layer(keys, values, capacity) for _ in range(decoder.num_hidden_layers)]
        super().__init__(layers=layers)


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    """One layer's cache. Its shape changes only when it grows, so decode steps share one plan."""

    is_sliding = False  # Every token is kept, and the mask skips tokens outside the window.
    is_croppable = True
    supports_early_init = False

    keys: accel.QuantizedKV
    values: accel.QuantizedKV

    def __init__(self, keys: Encoding, values: Encoding, capacity: int) -> None:
        super().__init__()
        self._encodings, self._least_slots = (keys, values), capacity
        self._length = 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.device, slots = key_states.device, self._slots_for(key_states.shape[2])
        self.keys, self.values = (
            _empty((x.shape[0], slots, x.shape[1], x.shape[3]), encoding, x.device)
            for x, encoding in zip((key_states, value_states), self._encodings, strict=True)
        )
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor] | tuple[Stored, Stored]:
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            raise ValueError("QuantizedKVCache: no gradient passes through it; use torch.no_grad()")
        start, end = self._length, self._length + key_states.shape[2]
        if start == 0:
            self.lazy_initialization(key_states, value_states)
        elif end > self.keys.shape[1]:
            slots = self._slots_for(end)
            pairs = zip((self.keys, self.values), self._encodings, strict=True)
            self.keys, self.values = (_grown(cache, slots, encoding) for cache, encoding in pairs)
        k, v = key_states.transpose(1, 2), value_states.transpose(1, 2)
        if k.dtype != v.dtype:  # Under autocast, RoPE can promote the keys to a wider dtype.
            k, v = k.float(), v.float()
        accel.append_kv(self.keys, self.values, k, v, start)
        self._length = end
        if start == 0:  # The prompt's unquantised K and V are at hand, and are faster to read.
            return key_states, value_states
        return Stored(self.keys, end), Stored(self.values, end)

    def _slots_for(self, tokens: int) -> int:
        """The capacity that the layer will have once it holds `tokens` tokens."""
        slots = self.keys.shape[1] if self._length else self._least_slots
        if tokens <= slots:
            return slots
        return -(-(tokens + tokens // 8) // _GROWTH_STEP) * _GROWTH_STEP

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._slots_for(self._length + query_length) if self._length else query_length, 0

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self._length = 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove: expected 0 or less, got {tokens_to_remove}")
        self._length = max(self._length + int(tokens_to_remove), 0)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._length:
            rows = torch.as_tensor(indices, device=self.device)
            self.keys, self.values = self.keys[rows], self.values[rows]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._length:
            self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))


def _empty(shape: tuple[int, ...], encoding: Encoding, device: torch.device) -> accel.QuantizedKV:
    format, groups = encoding
    return accel.empty_kv(shape, format, groups=groups, device=device)


def _grown(cache: accel.QuantizedKV, slots: int, encoding: Encoding) -> accel.QuantizedKV:
    batch, old_slots, heads, dim = cache.shape
    grown = _empty((batch, slots, heads, dim), encoding, cache.device)
    for old, new in ((cache.data, grown.data), (cache.scales, grown.scales)):
        if old is not None and new is not None:
            new[:, :old_slots] = old
    return grown
