"""The public functions for block-scaled weights."""

import torch
from torch import Tensor

from accel._accelerators.lookup import op_finder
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
