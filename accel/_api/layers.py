"""Modules whose weights are frozen and block-scaled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel._common.checks import FLOATS, check_count, check_saved_version, check_shape, check_tensor
from accel._quant import mx
from accel._quant.allocate import DeviceLike
from accel._quant.mx import QuantizedMX
from .matmul import quantize_mx, scaled_matmul


class MXModule(nn.Module):
    """Holds one block-scaled weight as the uint8 buffers `blocks` and `scales`, at first zeros."""

    _version = 1  # The version of the state dict.
    _dtype = torch.float32  # A module pickled by an earlier release has none of its own.
    blocks: Tensor
    scales: Tensor

    def __init__(
        self, shape: Sequence[int], format: str, device: DeviceLike, dtype: torch.dtype | None
    ) -> None:
        nn.Module.__init__(self)  # `nn.Linear`'s constructor would allocate unquantised weights.
        self.format, self._dtype = format, dtype or torch.get_default_dtype()
        shape = *shape[:-1], mx.count_blocks("in_features", shape[-1]), mx.block_bytes(format)
        self.register_buffer("blocks", torch.zeros(shape, dtype=torch.uint8, device=device))
        self.register_buffer("scales", torch.zeros(shape[:-1], dtype=torch.uint8, device=device))

    @property
    def weight(self) -> QuantizedMX:
        weight = mx.assemble(self.blocks.flatten(-2), self.scales, self.format)
        weight._dtype = self._dtype
        return weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Keeps the codes as bytes, which `Module.type` would cast, and notes a new dtype."""

        def keeping_bytes(tensor: Tensor) -> Tensor:
            if tensor.dtype != torch.uint8:
                return fn(tensor)
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == torch.uint8 else tensor.to(probe.device)

        self._dtype = fn(self.blocks.new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(keeping_bytes, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        # Formats such as safetensors keep no metadata.
        check_saved_version(type(self).__name__, metadata.get("version", 1), MXModule._version)
        # Loading would cast fp8 codes to uint8 by value, so view them as bytes first.
        names = f"{prefix}blocks", f"{prefix}scales"
        for name, dtypes in zip(names, (mx.BLOCK_DTYPES, mx.SCALE_DTYPES), strict=True):
            if name in state:
                state[name] = check_tensor(name, state[name], dtypes, state[name]).view(torch.uint8)
        super()._load_from_state_dict(state, prefix, metadata, *others)


class MXLinear(MXModule, nn.Linear):  # type: ignore[misc]
    """An `nn.Linear` with frozen, block-scaled weights.

    A new module holds zeros, to be filled by `load_state_dict`. `from_linear` and `from_weight`
    build a module from existing weights. `dtype` is the bias's, and what `weight.dtype` reports.
    """

    __module__ = "accel"  # Saved models name the class, so its path must survive a file move.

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
        in_features = check_count("in_features", in_features, 0)
        out_features = check_count("out_features", out_features, 0)
        super().__init__((out_features, in_features), format, device, dtype)
        self.in_features, self.out_features = in_features, out_features
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_weight(cls, weight: QuantizedMX, bias: Tensor | None = None) -> MXLinear:
        """A module that shares memory with `weight` and `bias`."""
        if not isinstance(weight, QuantizedMX):
            raise TypeError(f"weight: expected a QuantizedMX, got {type(weight).__name__}")
        check_shape("weight", weight, ("out_features", None), ("in_features", None))
        dtype = weight.dtype if bias is None else check_tensor("bias", bias, FLOATS, weight).dtype
        module = cls(weight.shape[1], weight.shape[0], False, "meta", dtype, format=weight.format)
        module.blocks, module.scales = weight.blocks, weight.scales
        if bias is not None:
            check_shape("bias", bias, ("out_features", module.out_features))
            module.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        return module

    @classmethod
    def from_linear(cls, linear: nn.Linear, format: str = "mxfp4") -> MXLinear:
        """A module with `linear`'s weight quantised, and its bias shared.

        An `MXLinear` is returned as it is, so that weights are never rounded twice.
        """
        if isinstance(linear, MXLinear):
            return linear
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear: expected an nn.Linear, got {type(linear).__name__}")
        module = cls.from_weight(quantize_mx(linear.weight, format), linear.bias)
        module._dtype = linear.weight.dtype
        return module.train(linear.training)

    def reset_parameters(self) -> None:
        """Does nothing: `nn.Linear`'s would try to redraw the frozen weights."""

    def forward(self, input: Tensor | QuantizedMX) -> Tensor:
        return scaled_matmul(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"
