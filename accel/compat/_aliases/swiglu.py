"""xformers' SwiGLU in plain torch. The parameters have xformers' names, so its checkpoints load."""

from torch import Tensor, nn
from torch.nn.functional import linear, silu

__all__ = ["SwiGLU", "swiglu"]


def swiglu(
    x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, w3: Tensor,
    b3: Tensor | None, *, op: None = None,
) -> Tensor:  # fmt: skip
    """`(silu(x W1ᵀ + b1) * (x W2ᵀ + b2)) W3ᵀ + b3`."""
    if op is not None:
        raise ValueError(f"op: expected None, got {op!r}. accel's SwiGLU is plain torch")
    return linear(silu(linear(x, w1, b1)) * linear(x, w2, b2), w3, b3)


class SwiGLU(nn.Module):
    """With `_pack_weights`, the layer `w12` holds the rows of `w1` and then those of `w2`."""

    def __init__(
        self, in_features: int, hidden_features: int, out_features: int | None = None,
        bias: bool = True, *, _pack_weights: bool = True,
    ) -> None:  # fmt: skip
        super().__init__()
        self.in_features = in_features
        self.hidden_features = hidden = hidden_features or in_features
        self.out_features = out_features or in_features
        self.w12 = nn.Linear(in_features, 2 * hidden, bias) if _pack_weights else None
        if not _pack_weights:
            self.w1, self.w2 = (nn.Linear(in_features, hidden, bias) for _ in range(2))
        self.w3 = nn.Linear(hidden, self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = (self.w1(x), self.w2(x)) if self.w12 is None else self.w12(x).chunk(2, -1)
        out: Tensor = self.w3(silu(gate) * up)
        return out
