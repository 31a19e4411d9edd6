"""Dropout's seed, and in plain torch the mask that `flash/dropout.py` derives from it.

The mask depends only on the seed and a weight's indices, so every pass of every backend drops the
same weights, however it cuts the call into blocks.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from accel._calls.attention import AttentionCall
from accel._common.torch_state import may_recompute_anything, transforms_active

_SEEDS = 1 << 62
_LOW_BITS = (1 << 32) - 1


def new_seed(call: AttentionCall) -> Tensor | None:
    """Drawing the seed on the device avoids a sync, and renews it at a graph replay."""
    if not call.dropout_p:
        return None
    if torch.compiler.is_compiling() and may_recompute_anything() and not transforms_active():
        # The compiler restores the generator before it repeats a draw, but only a checkpointed one.
        seed: Tensor = checkpoint(_draw, call.q, use_reentrant=False)
        return seed
    return torch.randint(_SEEDS, (), device=call.q.device)


def _draw(like: Tensor) -> Tensor:
    """Inductor would replace `randint` with ops of its own, which are not checkpointed."""
    return torch.ops.aten.random.to(torch.empty((), dtype=torch.int64, device=like.device), _SEEDS)


def threshold(dropout_p: float) -> int:
    """A weight is dropped if its hash, of 31 bits, is below this."""
    return int(dropout_p * 2**31)


def is_kept(
    seed: Tensor, dropout_p: float, sequence: Tensor, head: Tensor, query: Tensor, key: Tensor
) -> Tensor:
    """The indices are int64, count from the start of their sequence, and broadcast together."""
    key0, key1 = (x.int() for x in _philox(seed, query, head, sequence))
    bits = key.int() + key0
    bits = (bits ^ _shifted(bits, 16)) * 0x7FEB352D
    bits = (bits ^ _shifted(bits, 15) ^ key1) * 0x5BD1E995
    bits = (bits ^ _shifted(bits, 16)) * 0x2C1B3C6D
    return _shifted(bits, 1) >= threshold(dropout_p)


def _shifted(bits: Tensor, count: int) -> Tensor:
    """A logical shift. Torch's shifts take only signed types, and extend the sign."""
    return (bits >> count) & (_LOW_BITS >> count)


def _philox(seed: Tensor, c0: Tensor, c1: Tensor, c2: Tensor) -> tuple[Tensor, Tensor]:
    """The first two words of Philox-4x32-10, each in the low half of an int64."""
    k0, k1, c3 = seed, seed >> 32, torch.zeros_like(c2)
    for _ in range(10):
        first, second = (c0 & _LOW_BITS) * 0xD2511F53, (c2 & _LOW_BITS) * 0xCD9E8D57
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second, (first >> 32) ^ c3 ^ k1, first
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1
