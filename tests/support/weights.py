"""Random block-scaled weights, and their products in fp64."""

import itertools

import torch

import accel
from tests.support.harness import DEVICE, randn


def mx_weights(*shape, format="mxfp4"):
    """Neighbouring blocks differ in scale, so that a misplaced one shows."""
    *rows, k = shape
    sizes = 2.0 ** torch.randint(-3, 3, (*rows, k // 32, 1), device=DEVICE)
    values = (randn(*rows, k // 32, 32) * sizes).flatten(-2)
    return accel.quantize_mx(values, format, backend="reference")


def exact_product(x, w, bias=None):
    x = x.double() if isinstance(x, torch.Tensor) else x.dequantize(torch.float64)
    return x @ w.dequantize(torch.float64).T + (0 if bias is None else bias.double())


def exact_grouped(x, w, offsets, bias=None):
    ends, x = offsets.tolist(), x.double()
    parts = [
        x[start:end] @ w[e].dequantize(torch.float64).T + (0 if bias is None else bias[e].double())
        for e, (start, end) in enumerate(itertools.pairwise([0, *ends]))
        if start < end
    ]
    return torch.cat([*parts, x[ends[-1] :, :0] @ x.new_zeros(0, w.shape[1])])
