"""A cache layer with both attention and a recurrent state, as in Falcon-H1 and Zamba2."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from ._layer import Layer


class HybridLayer(Layer, LinearAttentionLayer):  # type: ignore[misc]
    """Only the keys and values are quantised. Each method that both bases have serves both."""

    def __init__(self, *arguments: Any, states: int) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=states)
        Layer.__init__(self, *arguments)

    def lazy_initialization(self, *keys_and_values: Tensor, **states: Any) -> None:
        if keys_and_values:
            Layer.lazy_initialization(self, *keys_and_values)
        else:
            LinearAttentionLayer.lazy_initialization(self, **states)

    def activate_past_recording(self, **options: Any) -> None:
        Layer.activate_past_recording(self)
        LinearAttentionLayer.activate_past_recording(self, **options)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        Layer.crop(self, tokens_to_remove)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        Layer.reset(self)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        Layer.reorder_cache(self, beam_idx)
