"""How far a result may be from the reference."""

from collections.abc import Iterable

import torch
from torch import Tensor

# Bounds on the relative error: a few roundings of each dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def relative_error(result: Tensor, expected: Tensor) -> float:
    """max over sequences of |result - expected| / |expected|, in the L2 norm. NaN propagates.

    Taking the worst sequence keeps a short sequence's large values from hiding another's error.
    """
    result, expected = result.to(expected).flatten(1), expected.flatten(1)
    difference = torch.where(result == expected, 0, result - expected).norm(dim=1)
    return float((difference / expected.nan_to_num(neginf=0).norm(dim=1).clamp(min=1e-30)).max())


def worst_error(results: Iterable[Tensor | None], expected: Iterable[Tensor | None]) -> float:
    pairs = zip(results, expected, strict=True)
    errors = [relative_error(a, b) for a, b in pairs if a is not None and b is not None]
    return float(torch.tensor(errors).max())  # Python's max could drop a NaN.
