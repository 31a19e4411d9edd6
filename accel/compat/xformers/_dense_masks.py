"""Masks within a sequence, and the biases with one sequence for each row of the batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ._bias import AttentionBias, Keywords
from ._lengths import Device

if TYPE_CHECKING:
    from typing_extensions import Self

# Masks within a sequence. A bias is one of these, a layout of sequences, or one of each.


class TopLeftCausal(AttentionBias):
    def _mask(self) -> Keywords:
        return {"causal": True, "align": "top_left"}


class Causal(AttentionBias):
    def _mask(self) -> Keywords:
        return {"causal": True}


class Window(AttentionBias):
    _window_size: int

    def __post_init__(self) -> None:
        if self._window_size < 1:
            raise ValueError(f"window_size: expected at least 1, got {self._window_size}")

    def _mask(self) -> Keywords:
        return {"window": (self._window_size - 1, 0)}


class Local(AttentionBias):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        for name, side in (("window_left", self.window_left), ("window_right", self.window_right)):
            if side < 0:
                raise ValueError(f"{name}: expected at least 0, got {side}")

    def _mask(self) -> Keywords:
        return {"window": (self.window_left, self.window_right)}


# One sequence for each row of the batch.


class LowerTriangularMask(TopLeftCausal):
    """Causal, from the top left."""

    def __init__(self, device: Device = None) -> None:
        """It holds no tensor, and so serves `device` and every other."""

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """Causal from the top left, and an additive bias."""

    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def _mask(self) -> Keywords:
        return {"causal": True, "align": "top_left", "bias": self._bias}

    def to(self, device: Device) -> Self:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(Causal):
    """Causal, from the bottom right."""

    def make_local_attention(
        self, window_size: int
    ) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(Window, LowerTriangularFromBottomRightMask):
    """A window, from the bottom right."""

    _window_size: int


@dataclass
class LocalAttentionFromBottomRightMask(Local):
    """So many keys on each side of a query's own, from the bottom right."""

    window_left: int
    window_right: int
