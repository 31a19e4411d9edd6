"""The Gluon kernels that a row asks for with `mma` or `wgmma`."""

import itertools
from dataclasses import replace
from unittest.mock import Mock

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
pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("deadline")]
configs = pytest.mark.parametrize(
    "config",
    [
        Config(16, 128, 4, 1, 4, MMA, 256),
        Config(16, 128, 8, 3, 2, WGMMA, 256),
        Config(32, 64, 8, 2, 2, WGMMA, 256),
        Config(64, 128, 8, 4, 1, WGMMA, 256),
        Config(128, 128, 8, 2, 1, WGMMA, 128),
        Config(256, 128, 8, 3, 1, WGMMA, 128),
    ],
    ids=str,
)


def bound(config, call, device=None):
    """The kernel takes the call whatever its rows, as an expert may get any number of them."""
    device, spec = device or describe(DEVICE), validate_matmul(call)
    lowering = plan.gluon_lowering(replace(spec, rows=(1,)), device, config)
    return lowering(spec, device, config).bind(DEVICE)


def multiply(config, *operands, **options):
    """On a card that claims 3 compute units, each persistent program takes many tiles."""
    call, card, results = as_matmul_call(*operands, **options), describe(DEVICE), []
    for device in (card, replace(card, compute_units=3)):
        first, second = (bound(config, call, device)(call) for _ in range(2))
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
def test_an_fp32_result(config):
    x, w = randn(300, 1056, dtype=BF16), mx_weights(200, 1056)
    for out in multiply(config, x, w, out_dtype=torch.float32):
        assert_matches(out, exact_product(x, w))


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
def test_more_experts_than_a_warp_has_threads(config):
    offsets = torch.randint(0, 4, (128,), device=DEVICE).cumsum(0)
    x, w = randn(400, 96, dtype=BF16), mx_weights(128, 77, 96)
    for out in multiply(config, x, w, offsets=offsets):
        assert_matches(out, exact_grouped(x, w, offsets))


@configs
@pytest.mark.parametrize("ends", [[-5, 3, 9], [30, 2, 40], [40, 0, 40], [3, 9, 1 << 30]])
def test_bad_offsets_hang_nothing_and_spoil_no_later_call(config, ends):
    x, w, good = randn(40, 2880, dtype=BF16), mx_weights(3, 77, 2880), ints([1, 20, 40])
    call = as_matmul_call(x, w, offsets=good)
    run = bound(config, call)
    run(call._replace(offsets=ints(ends)))
    assert_matches(run(call), exact_grouped(x, w, good))


@configs
def test_a_chain_of_products_reads_what_the_one_before_wrote(config):
    """Each launch starts while the previous one runs, so it must wait before it loads x."""
    x, w = randn(config.block_m, 2880, dtype=BF16), mx_weights(2880, 2880)
    call, chain, graph = as_matmul_call(x, w), [x], torch.cuda.CUDAGraph()
    run = bound(config, call)
    run(call)
    with torch.cuda.graph(graph):
        for _ in range(4):
            chain.append(run(call._replace(x=chain[-1])))
    x.normal_()
    graph.replay()
    for given, out in itertools.pairwise(chain):
        assert_matches(out, exact_product(given, w))


@pytest.mark.parametrize(
    ("rows", "lowering"),
    [(1, "matmul.mma.launch.MmaMatmul"), (128, "hopper.matmul.launch.HopperMatmul")],
)
def test_the_portable_kernel_serves_if_a_gluon_one_does_not_build(
    rows, lowering, monkeypatch, forgetful
):
    monkeypatch.setattr(f"accel.kernels.{lowering}.__init__", Mock(side_effect=RuntimeError(rows)))
    x, w = randn(rows, 256, dtype=BF16), mx_weights(77, 256)
    with pytest.warns(accel.FallbackWarning, match="in place of the Gluon one"):
        assert_matches(accel.scaled_matmul(x, w), exact_product(x, w))
