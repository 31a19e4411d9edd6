"""The number of tokens in one layer's cache."""

from __future__ import annotations

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

_OVERFLOW = (
    "QuantizedKVCache: more tokens than `capacity`. A cache cannot grow once you have compiled or "
    "captured a step with it"
)


class Length:
    """A count on the host. Compiled code would be specialised on each of its values."""

    def __init__(self) -> None:
        self.is_zero = True
        self._count = 0

    @property
    def known(self) -> int | None:
        """The count, if the host has it without a sync."""
        return self._count

    @property
    def offset(self) -> int | Tensor:
        """The count, in the form that a forward pass computes with."""
        return self._count

    def read(self) -> int:
        return self._count

    def announce(self, tokens: int) -> None:
        """Says that the next pass, which may be compiled, will add `tokens` tokens."""

    def check_room(self, tokens: int, capacity: int) -> None:
        """Refuses tokens that do not fit, if the host could not make room for them."""

    def advance(self, tokens: int) -> None:
        self.set(self._count + tokens)

    def set(self, count: int) -> None:
        self._count, self.is_zero = count, count == 0


class DeviceLength(Length):
    """A count in a tensor, which a compiled or captured step advances in place.

    The host follows the count, so that it can grow the cache without a sync. It counts a compiled
    pass that was announced, as `generate` announces each by making its mask. After any other traced
    pass the host has lost count for good, since a CUDA graph replays without running Python.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.tensor = torch.zeros((), dtype=torch.int64, device=device)
        self._is_lost = False
        # Compiled code reads only `_announced`, which is the same at every step.
        self._announced = self._uncounted = 0

    @property
    def known(self) -> int | None:
        if is_tracing() or self._is_lost:
            return 0 if self.is_zero else None
        self._count, self._uncounted = self._count + self._uncounted, 0
        return self._count

    @property
    def offset(self) -> int | Tensor:
        return 0 if self.is_zero else self.tensor.clone()

    def read(self) -> int:
        return int(self.tensor) if (count := self.known) is None else count

    def announce(self, tokens: int) -> None:
        self._announced = tokens

    def check_room(self, tokens: int, capacity: int) -> None:
        if self.known is None:  # A GPU would drop the tokens that do not fit, and say nothing.
            torch._assert_async(self.tensor + tokens <= capacity, _OVERFLOW)

    def advance(self, tokens: int) -> None:
        if not is_tracing() and (count := self.known) is not None:
            self._count = count + tokens
        elif torch.compiler.is_compiling() and self._announced == tokens:
            self._uncounted = tokens
        else:
            self._is_lost = True
        self.tensor.add_(tokens)
        self._announced, self.is_zero = 0, False

    def set(self, count: int) -> None:
        super().set(count)
        self._announced = self._uncounted = 0
        self.tensor.fill_(count)
