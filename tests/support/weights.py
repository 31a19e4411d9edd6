"""Random block-scaled weights."""

import torch

import accel
from tests.support.harness import DEVICE, randn


def mx_weights(*shape, format="mxfp4"):
    """Neighbouring blocks differ in scale, so that a misplaced one shows."""
    *rows, k = shape
    sizes = 2.0 ** torch.randint(-3, 3, (*rows, k // 32, 1), device=DEVICE)
    values = (randn(*rows, k // 32, 32) * sizes).flatten(-2)
    return accel.quantize_mx(values, format, backend="reference")
