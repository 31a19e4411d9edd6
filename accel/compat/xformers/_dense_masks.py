"""Mixins for the mask within a sequence, then the biases with one sequence in each batch row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ._bias import AttentionBias, Keywords
from ._lengths import Device

if TYPE_CHECKING:
    from typing_extensions import Self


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


class LowerTriangularMask(TopLeftCausal):
    """A causal mask, aligned top left."""

    def __init__(self, device: Device = None) -> None:
        """`device` is ignored: the mask holds no tensor, so it works on any device."""

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """A causal mask, aligned top left, plus an additive bias."""

    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def _mask(self) -> Keywords:
        return {"causal": True, "align": "top_left", "bias": self._bias}

    def to(self, device: Device) -> Self:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(Causal):
    """A causal mask, aligned bottom right."""

    def make_local_attention(
        self, window_size: int
    ) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(Window, LowerTriangularFromBottomRightMask):
    """A causal sliding window, aligned bottom right."""

    _window_size: int


@dataclass
class LocalAttentionFromBottomRightMask(Local):
    """`window_left` keys before a query's own and `window_right` after, aligned bottom right."""

    window_left: int
    window_right: int
