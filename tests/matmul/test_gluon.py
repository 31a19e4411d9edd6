"""The Gluon kernels that a row asks for with `mma`, `wgmma` or `tma`."""

import itertools
from dataclasses import replace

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
MMA, WGMMA, TMA = (((flag, True), ("launch_pdl", True)) for flag in ("mma", "wgmma", "tma"))
pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("deadline")]
configs = pytest.mark.parametrize(
    "config",
    [
        Config(16, 128, 4, 1, 4, MMA, 256),
        Config(32, 64, 2, 1, 4, MMA, 128),
        Config(16, 64, 4, 3, 4, WGMMA, 256),
        Config(128, 128, 8, 3, 1, WGMMA, 128),
        Config(16, 128, 8, 3, 2, TMA, 256),
        Config(32, 64, 8, 2, 2, TMA, 256),
        Config(64, 128, 8, 2, 2, TMA, 128),
        Config(256, 128, 8, 3, 1, TMA, 128),
    ],
    ids=str,
)


def multiply(config, *operands, **options):
    """On a card that claims 3 compute units, each persistent program takes many tiles."""
    call, card = as_matmul_call(*operands, **options), describe(DEVICE)
    name, results = "hopper_matmul" if config.has("tma") else "gluon_matmul", []
    for device in (card, replace(card, compute_units=3)):
        launch = plan.fitted(validate_matmul(call), device, [config], DEVICE)
        assert launch.kernel.function.fn.__name__ == name
        first, second = (launch.bind(DEVICE)(call) for _ in range(2))
        assert torch.equal(first.view(torch.int16), second.view(torch.int16))
        results.append(first)
    return results


@configs
@pytest.mark.parametrize(("m", "n", "k"), [(3, 77, 96), (150, 200, 2880), (17, 4096, 4096)])
def test_dense_products(config, m, n, k):
    x, w, bias = randn(m, k, dtype=BF16), mx_weights(n, k), randn(n)
    for out in multiply(config, x, w, bias):
        assert_matches(out, exact_product(x, w, bias))


@configs
def test_every_code_under_every_scale(config):
    blocks = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(16, 16).repeat(16, 1)
    scales = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    for shift in range(16):
        w = accel.QuantizedMX(blocks.roll(shift, 0)[:, None], scales[:, None])
        x = torch.eye(32, dtype=BF16, device=DEVICE)
        expected = x.double() @ w.dequantize(BF16).double().T
        for out in multiply(config, x, w):
            torch.testing.assert_close(out.double(), expected, atol=0, rtol=0, equal_nan=True)


@configs
def test_grouped_products(config):
    sizes = ints([0, 17, 0, 150, 1, 0])
    offsets, x, w = sizes.cumsum(0), randn(190, 2880, dtype=BF16), mx_weights(6, 77, 2880)
    bias = randn(6, 77, dtype=BF16)
    x[168:], bias[sizes == 0], w.scales[sizes == 0] = NAN, NAN, 255
    for out in multiply(config, x, w, bias, offsets=offsets):
        assert_matches(out, exact_grouped(x, w, offsets, bias))


@configs
@pytest.mark.parametrize("ends", [[-5, 3, 9], [30, 2, 40], [40, 0, 40], [3, 9, 1 << 30]])
def test_bad_offsets_hang_nothing_and_spoil_no_later_call(config, ends):
    x, w, good = randn(40, 2880, dtype=BF16), mx_weights(3, 77, 2880), ints([1, 20, 40])
    call = as_matmul_call(x, w, offsets=good)
    run = plan.fitted(validate_matmul(call), describe(DEVICE), [config], DEVICE).bind(DEVICE)
    run(call._replace(offsets=ints(ends)))
    assert_matches(run(call), exact_grouped(x, w, good))


@configs
def test_a_chain_of_products_reads_what_the_one_before_wrote(config):
    """Each launch starts while the previous one runs, so it must wait before it loads x."""
    x, w = randn(config.block_m, 2880, dtype=BF16), mx_weights(2880, 2880)
    call, chain, graph = as_matmul_call(x, w), [x], torch.cuda.CUDAGraph()
    run = plan.fitted(validate_matmul(call), describe(DEVICE), [config], DEVICE).bind(DEVICE)
    run(call)
    with torch.cuda.graph(graph):
        for _ in range(4):
            chain.append(run(call._replace(x=chain[-1])))
    x.normal_()
    graph.replay()
    for given, out in itertools.pairwise(chain):
        assert_matches(out, exact_product(given, w))


def test_the_portable_kernel_serves_if_a_gluon_one_does_not_build(monkeypatch, forgetful):
    monkeypatch.setattr("accel.kernels.matmul.gluon.kernel.gluon_matmul", None)
    x, w = randn(128, 256, dtype=BF16), mx_weights(77, 256)
    with pytest.warns(accel.FallbackWarning, match="in place of Hopper's"):
        assert_matches(accel.scaled_matmul(x, w), exact_product(x, w))
