"""The public functions and the module for block-scaled weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from accel._accelerators.lookup import op_finder
from accel._common.checks import FLOATS, check_count, check_saved_version, check_shape, check_tensor
from accel._quant import mx
from accel._quant.allocate import DeviceLike
from accel._quant.mx import QuantizedMX
from accel.op_builder.scaled_matmul.op import ScaledMatmulOp

_op = op_finder("scaled_matmul", ScaledMatmulOp())


def quantize_mx(w: Tensor, format: str, *, backend: str | None = None) -> QuantizedMX:
    """Quantises `[..., K]` to "mxfp4" or "mxfp8", in blocks of 32 along K.

    Values round to the nearest code, ties to even, and saturate. No gradient flows back to `w`.
    """
    return _op(w).quantize_mx(w, format, backend=backend)


def scaled_matmul(
    x: Tensor | QuantizedMX,
    w: QuantizedMX,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`x @ w.T + bias`, for x `[..., K]`, w `[N, K]` and bias `[N]`.

    Gradients flow to the bias, and to x if it is not quantised.

    Args:
        out_dtype: defaults to x's, or to bfloat16 if x is scaled.
        backend: "triton" or "native" for those kernels, or any other for plain torch.
    """
    op = _op(w._data if isinstance(w, QuantizedMX) else None)
    return op.scaled_matmul(x, w, bias, out_dtype=out_dtype, backend=backend)


def grouped_matmul(
    x: Tensor,
    w: QuantizedMX,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """Row t is `x[t] @ w[e].T + bias[e]`, where e is the expert that the row belongs to.

    Gradients flow to x and the bias. The weights of an expert with no rows are not read.

    Args:
        x: `[T, K]`, sorted by expert.
        w: `[E, N, K]`.
        offsets: int32 or int64 `[E]` on x's device: the row at which each expert ends. The rows
            after the last offset give 0.
        bias: `[E, N]`.
        backend: as for `scaled_matmul`.
    """
    op = _op(w._data if isinstance(w, QuantizedMX) else None)
    return op.grouped_matmul(x, w, offsets, bias, backend=backend)


class MXLinear(nn.Module):
    """Stands in for `nn.Linear`, with frozen, block-scaled weights.

    A new module holds zeros, to be filled by `load_state_dict`. `from_linear` and `from_weight`
    build a module from existing weights. `dtype` applies only to the bias.
    """

    __module__ = "accel"  # Saved models name the class, so its path must survive a file move.
    _version = 1  # The version of the state dict.
    blocks: Tensor
    scales: Tensor
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "mxfp4",
    ) -> None:
        super().__init__()
        self.in_features = check_count("in_features", in_features, 0)
        self.out_features, self.format = check_count("out_features", out_features, 0), format
        shape = out_features, mx.count_blocks("in_features", in_features), mx.block_bytes(format)
        # The buffers are uint8, so that `module.to(dtype)` leaves them alone.
        self.register_buffer("blocks", torch.zeros(shape, dtype=torch.uint8, device=device))
        self.register_buffer("scales", torch.zeros(shape[:2], dtype=torch.uint8, device=device))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_weight(cls, weight: QuantizedMX, bias: Tensor | None = None) -> MXLinear:
        """A module that shares memory with `weight` and `bias`."""
        if not isinstance(weight, QuantizedMX):
            raise TypeError(f"weight: expected a QuantizedMX, got {type(weight).__name__}")
        check_shape("weight", weight, ("out_features", None), ("in_features", None))
        module = cls(weight.shape[1], weight.shape[0], False, "meta", format=weight.format)
        module.blocks, module.scales = weight.blocks, weight.scales
        if bias is not None:
            check_tensor("bias", bias, FLOATS, weight)
            check_shape("bias", bias, ("out_features", module.out_features))
            module.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        return module

    @classmethod
    def from_linear(cls, linear: nn.Linear, format: str = "mxfp4") -> MXLinear:
        """A module with `linear`'s weight quantised, and its bias shared."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear: expected an nn.Linear, got {type(linear).__name__}")
        weight = quantize_mx(linear.weight, format)
        return cls.from_weight(weight, linear.bias).train(linear.training)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        # Formats such as safetensors keep no metadata.
        check_saved_version("MXLinear", metadata.get("version", 1), MXLinear._version)
        # Loading would cast fp8 codes to uint8 by value, so view them as bytes first.
        names = f"{prefix}blocks", f"{prefix}scales"
        for name, dtypes in zip(names, (mx.BLOCK_DTYPES, mx.SCALE_DTYPES), strict=True):
            if name in state:
                state[name] = check_tensor(name, state[name], dtypes, state[name]).view(torch.uint8)
        super()._load_from_state_dict(state, prefix, metadata, *others)

    @property
    def weight(self) -> QuantizedMX:
        return mx.assemble(self.blocks.flatten(1), self.scales, self.format)

    def forward(self, input: Tensor | QuantizedMX) -> Tensor:
        return scaled_matmul(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format}"
