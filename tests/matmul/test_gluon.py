"""The Gluon kernel that a row asks for with `mma` or `wgmma`."""

import pytest
import torch

import accel
from accel._calls.matmul import as_matmul_call, validate_matmul
from accel._platform.device import describe
from accel._tuning.config import Config
from accel.op_builder.scaled_matmul import plan
from tests.support.harness import DEVICE, NAN, assert_matches, ints, randn
from tests.support.weights import exact_grouped, exact_product, mx_weights

BF16 = torch.bfloat16
MMA, WGMMA = (((flag, True), ("launch_pdl", True)) for flag in ("mma", "wgmma"))
pytestmark = pytest.mark.hopper
configs = pytest.mark.parametrize(
    "config",
    [
        Config(16, 128, 4, 1, 4, MMA, 256),
        Config(32, 64, 2, 1, 4, MMA, 128),
        Config(16, 64, 4, 3, 4, WGMMA, 256),
        Config(128, 128, 8, 3, 1, WGMMA, 128),
    ],
    ids=str,
)


def multiply(config, *operands, **options):
    call = as_matmul_call(*operands, **options)
    launch = plan.fitted(validate_matmul(call), describe(DEVICE), [config], DEVICE)
    assert launch.kernel.function.fn.__name__ == "gluon_matmul"
    first, second = (launch.bind(DEVICE)(call) for _ in range(2))
    assert torch.equal(first.view(torch.int16), second.view(torch.int16))
    return first


@configs
@pytest.mark.parametrize(("m", "n", "k"), [(3, 77, 96), (150, 200, 2880), (17, 4096, 4096)])
def test_dense_products(config, m, n, k):
    x, w, bias = randn(m, k, dtype=BF16), mx_weights(n, k), randn(n)
    assert_matches(multiply(config, x, w, bias), exact_product(x, w, bias))


@configs
def test_every_code_under_every_scale(config):
    blocks = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(16, 16).repeat(16, 1)
    scales = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    for shift in range(16):
        w = accel.QuantizedMX(blocks.roll(shift, 0)[:, None], scales[:, None])
        x = torch.eye(32, dtype=BF16, device=DEVICE)
        expected = x.double() @ w.dequantize(BF16).double().T
        torch.testing.assert_close(
            multiply(config, x, w).double(), expected, atol=0, rtol=0, equal_nan=True
        )


@configs
def test_grouped_products(config):
    sizes = ints([0, 17, 0, 150, 1, 0])
    offsets, x, w = sizes.cumsum(0), randn(190, 2880, dtype=BF16), mx_weights(6, 77, 2880)
    bias = randn(6, 77, dtype=BF16)
    x[168:], bias[sizes == 0], w.scales[sizes == 0] = NAN, NAN, 255
    out = multiply(config, x, w, bias, offsets=offsets)
    assert_matches(out, exact_grouped(x, w, offsets, bias))
