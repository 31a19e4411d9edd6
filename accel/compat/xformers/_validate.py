"""Checks a call with xformers' names and exception types. `accel.attention` checks the rest."""

import torch
from torch import Tensor

from accel._common.checks import FLOATS
from ._bias import AttentionBias, Sequences
from .attn_bias import _KNOWN_BIASES, LowerTriangularMaskWithTensorBias

Bias = Tensor | AttentionBias | None
Shape = tuple[int, ...]


def validate(
    query: Tensor, key: Tensor, value: Tensor, bias: Bias, p: float, out_dtype: torch.dtype | None
) -> tuple[Shape, Shape, Shape]:
    """Returns the shapes of query, key and value as tuples, which slice faster than torch.Size."""
    q, k, v = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    dtype, cache_dtype = query.dtype, key.dtype
    is_packed = cache_dtype == torch.int32
    if value.dtype != cache_dtype or not (cache_dtype == dtype or is_packed):
        raise ValueError(
            f"key, value: expected both in query's {dtype} or both packed in torch.int32, "
            f"got {cache_dtype} and {value.dtype}"
        )
    if dtype not in FLOATS:
        raise NotImplementedError(f"query: expected a float of 16 bits or more, got {dtype}")
    if not 3 <= len(q) <= 5:
        raise ValueError(f"query: expected shape BMK, BMHK or BMGHK, got {list(q)}")
    fits_query = len(k) == len(q) and k[0] == q[0] and k[2:-1] == q[2:-1]
    if not fits_query or k[:-1] != v[:-1] or k[-1] != (v[-1] if is_packed else q[-1]):
        raise ValueError(
            f"key, value: expected shapes that match query's {list(q)}, got {list(k)} and "
            f"{list(v)}. Nothing broadcasts, so expand shared heads"
        )
    if not 0 <= p < 1:
        raise ValueError(f"p: expected a probability in [0, 1), got {p}")
    if out_dtype is not None:
        check_output_dtype(out_dtype)

    if bias is None:
        return q, k, v
    if type(bias) not in _KNOWN_BIASES:
        if not isinstance(bias, Tensor):
            raise NotImplementedError(
                "attn_bias: expected a tensor or a class of accel.compat.xformers.attn_bias, got "
                f"{type(bias).__module__}.{type(bias).__name__}. Its materialize() gives a tensor"
            )
        _check_tensor_bias(bias, q, k)
    elif isinstance(bias, Sequences):
        if q[0] != 1:
            raise ValueError(f"query: expected a batch of 1 with {type(bias).__name__}, got {q[0]}")
        bias._check_queries(q[1])
        bias._check_keys(k[1])
    elif isinstance(bias, LowerTriangularMaskWithTensorBias):
        _check_tensor_bias(bias._bias, q, k)
    return q, k, v


def check_output_dtype(dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise ValueError(f"output_dtype: expected a float of 16 bits or more, got {dtype}")


def _check_tensor_bias(bias: Tensor, q: Shape, k: Shape) -> None:
    shape, expected = tuple(bias.shape), (q[0], *q[2:-1], q[1], k[1])
    omits_one_group = len(q) == 5 and q[2] == 1 and shape == (q[0], *expected[2:])
    if not omits_one_group and shape != expected:
        raise ValueError(f"attn_bias: expected shape {list(expected)}, got {list(shape)}")
    if bias.dtype not in FLOATS:
        raise ValueError(f"attn_bias: expected additive floats, got {bias.dtype}")
