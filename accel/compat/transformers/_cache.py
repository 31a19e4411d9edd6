"""A transformers `Cache` whose keys and values the kernels read as quantised codes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache

from accel._common.checks import check_count
from accel._quant.formats import find_format
from ._hybrid import HybridLayer
from ._latent import LatentLayer
from ._layer import Encoding, Layer

_LAYER_TYPES = (
    "full_attention", "sliding_attention", "chunked_attention", "hybrid", "hybrid_sliding",
    "linear_attention", "conv", "moe", "mlp",
)  # fmt: skip
_HEAD_SIZE_OF_EVERY_FORMAT = 64
_RECENT_FOR_4_BITS = 128


class QuantizedKVCache(Cache):  # type: ignore[misc]
    """A cache in one of `accel.quantize_kv`'s formats, for `attn_implementation="accel"`.

    Args:
        config: the model's configuration.
        format: the keys' format, and the values' too unless `value_format` is given.
        groups: the scale groups in each head, for whichever of keys and values is "int4".
        capacity: the number of tokens to allocate at first. Given one, decode steps can be compiled
            as with a static cache. Growing further copies the cache.
        recent: how many of the newest tokens each query reads unrounded. The default is 128 if
            either format has 4 bits, and otherwise 0.
    """

    def __init__(
        self,
        config: Any,
        format: str = "int8",
        *,
        value_format: str | None = None,
        groups: int = 1,
        capacity: int = 0,
        recent: int | None = None,
    ) -> None:
        if config.is_encoder_decoder:
            raise ValueError("config: expected a decoder-only model, got an encoder-decoder")
        decoder = config.get_text_config(decoder=True)
        for kind in getattr(decoder, "layer_types", None) or ():
            if kind not in _LAYER_TYPES:
                raise ValueError(f"config: expected layers among {_LAYER_TYPES}, got {kind!r}")
        check_count("capacity", capacity, 0)
        encodings = _encodings(format, value_format, groups)
        if recent is None:
            has_4_bits = any(find_format(encoding.format).bits == 4 for encoding in encodings)
            recent = _RECENT_FOR_4_BITS if has_4_bits else 0
        check_count("recent", recent, 0)
        is_latent = getattr(decoder, "kv_lora_rank", None) is not None
        if is_latent and encodings[0] != encodings[1]:
            raise ValueError("value_format: expected None for MLA, whose K and V share a latent")

        def quantised(stock: Any) -> Any:
            if not hasattr(stock, "is_sliding"):  # The layer has no keys or values.
                return stock
            if is_latent:
                return LatentLayer(encodings, capacity, recent, None)
            settings = encodings, capacity, recent, getattr(stock, "sliding_window", None)
            if hasattr(stock, "number_of_states"):
                return HybridLayer(*settings, states=stock.number_of_states)
            return Layer(*settings)

        super().__init__(layers=[quantised(x) for x in DynamicCache(config=config).layers])
        if not self._attention_layers():
            raise ValueError("config: expected a model with attention layers, got none")

    def _attention_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    def _counting_layer(self, layer_idx: int) -> Layer:
        """Only attention layers count tokens, so the first of them answers for other layers."""
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        return layer if isinstance(layer, Layer) else self._attention_layers()[0]

    def get_seq_length(self, layer_idx: int = 0) -> int | Tensor:
        return self._counting_layer(layer_idx).get_seq_length()

    def get_query_offset(self, layer_idx: int = 0) -> int | Tensor:
        return self._counting_layer(layer_idx).get_query_offset()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if self.is_compileable:  # `generate` makes masks outside the graph, which cannot grow.
            for layer in self._attention_layers():
                layer.reserve(query_length)
        return self._counting_layer(layer_idx).get_mask_sizes(query_length)

    def crop(self, tokens_to_remove: int) -> None:
        """Changes nothing if any layer refuses. Recurrent layers go first, as they may."""
        for layer in self._attention_layers():
            layer.check_crop(tokens_to_remove)
        for layer in sorted(self.layers, key=lambda layer: isinstance(layer, Layer)):
            layer.crop(tokens_to_remove)

    def batch_select_indices(self, indices: Tensor) -> None:
        """Recurrent layers have no such method, but their `reorder_cache` takes any rows."""
        first = self._attention_layers()[0]
        if first.batch:
            rows = torch.arange(first.batch, device=first.device)
            self.reorder_cache(rows[torch.as_tensor(indices, device=first.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        batch = self._attention_layers()[0].batch
        self.batch_select_indices(torch.arange(batch).repeat_interleave(repeats))


def _encodings(format: str, value_format: str | None, groups: int) -> tuple[Encoding, Encoding]:
    formats = format, format if value_format is None else value_format
    if not all(isinstance(name, str) for name in formats):
        raise TypeError(f"format, value_format: expected names, got {formats}")
    grouped = [f for f in formats if len(find_format(f).group_counts) > 1]
    keys, values = [Encoding(f, groups if f in grouped or not grouped else 1) for f in formats]
    for encoding in (keys, values):  # Refuse a bad encoding now, not in the first forward pass.
        encoding.empty((0, 0, 1, _HEAD_SIZE_OF_EVERY_FORMAT), torch.device("cpu"))
    return keys, values
