"""A cache layer for multi-head latent attention (MLA)."""

import torch
from torch import Tensor

from ._layer import Layer
from ._slots import dequantized
from ._stored import Stored


class LatentLayer(Layer):
    """Its "keys" are the latents, and its "values" are the rotary keys.

    The model expands the latents before attention, so it is given them dequantised: every slot if
    the layer may be compiled, as a static cache does, and otherwise only the slots in use.
    """

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self.is_compileable:
            return super().get_mask_sizes(query_length)
        return self._length.read() + query_length, 0

    def _hand_over(self, stored: Stored, new: Tensor) -> Tensor:
        cache = stored.cache if self.is_compileable else stored.cache[:, : stored.end]
        tokens = dequantized(cache, new.dtype)
        if stored.tail is not None:
            # All queries read one tensor, so it has the first one's recent tokens and all later.
            size = self._recent - 1 + new.shape[1]
            ages = stored.end - 1 - torch.arange(tokens.shape[1], device=tokens.device)
            newest = stored.tail[:, -1 - ages.clamp(0, size - 1)].to(new.dtype)
            tokens = torch.where((ages < size)[:, None, None], newest, tokens)
        return tokens.transpose(1, 2)
