"""Which kernel a matmul gets on an NVIDIA card, and with which tiles. Nothing is launched."""

from dataclasses import replace

import pytest
import torch

from accel._platform.device import TARGETS
from accel._tuning.config import Config
from accel.op_builder.scaled_matmul import plan, tune
from accel.op_builder.scaled_matmul.jobs import usual

pytest.importorskip("triton", "3.6")

H100 = TARGETS["sm90"]
WGMMA = Config(128, 128, 8, 5, 1, (("wgmma", True),), 128)


@pytest.fixture(autouse=True)
def compiling(monkeypatch):
    monkeypatch.setattr(plan.env, "interpreting", lambda: False)


def mxfp4(rows, **changes):
    return replace(usual(rows, "mxfp4"), **changes)


def lowered(spec, device=H100):
    """The Gluon kernel's launch, or None for the portable kernel."""
    config = plan.configs_of(spec, device)[0]
    lowering = plan.gluon_lowering(spec, device, config)
    assert lowering or not config.has("wgmma")
    return lowering and lowering(spec, device, config)


@pytest.mark.parametrize(
    ("arch", "spec", "kernel"),
    [
        ("sm90", mxfp4(8), "mma_matmul"),
        ("sm90", mxfp4(9), "hopper_matmul"),
        ("sm90", mxfp4(128, experts=32, offsets_dtype=torch.int32), "mma_matmul"),
        ("sm90", mxfp4(129, experts=32, offsets_dtype=torch.int32), "hopper_matmul"),
        ("sm90", mxfp4(1, dtype=torch.float16), None),
        ("sm90", mxfp4(64, x_format="mxfp4"), None),
        ("sm90", mxfp4(1, w_format="mxfp8"), None),
        ("sm90", mxfp4(1, k=0), None),
        ("sm90", mxfp4(64, n=0), None),
        ("sm86", mxfp4(8), "mma_matmul"),
        ("sm86", mxfp4(9), None),
        ("sm100", mxfp4(64), None),
        ("gfx942", mxfp4(1), None),
    ],
)
def test_the_kernel_that_serves_a_call(arch, spec, kernel):
    launch = lowered(spec, TARGETS[arch])
    assert (launch and launch.kernel.function.fn.__name__) == kernel


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
@pytest.mark.parametrize("rows", [1, 16, 256, 4096])
def test_a_gluon_row_leaves_the_portable_kernel_settings_of_its_own(arch, rows):
    configs = plan.configs_of(mxfp4(rows), TARGETS[arch], is_portable=True)
    assert configs
    assert not any(x.has("mma") or x.has("wgmma") for x in configs)
    assert configs[0].has("dequantize") == (rows >= 256)


@pytest.mark.parametrize(
    "change",
    [
        {"options": (*WGMMA.options, ("maxnreg", 128))},
        {"num_warps": 4},
        {"block_n": 64},
        {"num_stages": 1},
        {"num_stages": 6},
    ],
    ids=str,
)
def test_the_hopper_kernel_declines_a_setting_that_it_cannot_honour(change):
    assert plan.gluon_lowering(mxfp4(128), H100, WGMMA)
    assert not plan.gluon_lowering(mxfp4(128), H100, replace(WGMMA, **change))


@pytest.mark.parametrize("shared_memory", [100_000, 150_000, H100.shared_memory])
@pytest.mark.parametrize("rows", [16, 32, 64, 128, 256, 512])
def test_the_hopper_kernel_takes_each_setting_that_the_tuner_offers_it(rows, shared_memory):
    spec, card = mxfp4(rows), replace(H100, shared_memory=shared_memory)
    offered = [x for x in tune.candidates(card, plan.tuning_key(spec)) if x.has("wgmma")]
    assert bool(offered) == (rows <= 256 or card == H100)  # Only the tallest tile serves more.
    assert all(plan.gluon_lowering(spec, card, x) for x in offered)


@pytest.mark.parametrize(
    ("rows", "n", "block_n", "splits"),
    [(16, 2048, 64, 4), (64, 8192, 64, 1), (16, 28672, 128, 1), (128, 8192, 128, 2)],
)
def test_narrow_tiles_and_then_splits_fill_the_card(rows, n, block_n, splits):
    launch = lowered(mxfp4(rows, n=n))
    assert (launch._variant.block_n, launch.splits) == (block_n, splits)


@pytest.mark.parametrize(
    ("rows", "n", "is_fused"),
    [
        (257, 28672, False), (512, 28672, True), (2048, 28672, True), (4096, 28672, False),
        (1024, 8192, True), (1024, 5760, False), (2048, 5760, False), (512, 4096, True),
    ],
)  # fmt: skip
def test_the_largest_calls_and_those_that_fill_the_card_badly_decode_first(rows, n, is_fused):
    spec = mxfp4(rows, n=n)
    assert plan.decodes_first(spec, H100, plan.configs_of(spec, H100)[0]) != is_fused


@pytest.mark.parametrize(
    ("rows", "n", "is_fused"), [(129, 8192, True), (256, 1024, False), (257, 8192, False)]
)
def test_mxfp8_takes_the_tall_tile_only_on_large_weights(rows, n, is_fused):
    spec = replace(mxfp4(rows, n=n), w_format="mxfp8")
    assert plan.decodes_first(spec, H100, plan.configs_of(spec, H100)[0]) != is_fused


def test_mma_serves_the_fewest_rows_of_a_row_that_dequantizes():
    config = Config(16, 64, 4, 2, 1, (("dequantize", True), ("mma", True)), 64)
    assert [plan.decodes_first(mxfp4(rows), H100, config) for rows in (8, 9)] == [False, True]


def test_a_triton_without_gluon_is_tuned_on_what_its_calls_get(monkeypatch):
    spec = mxfp4(32)
    row = plan.configs_of(spec, H100)
    monkeypatch.setattr(plan.triton_support, "version", lambda: (3, 5))
    assert row[0].has("wgmma")
    assert plan.usable(spec, H100, row) == plan.configs_of(spec, H100, is_portable=True)
    assert not any(x.has("wgmma") for x in tune.candidates(H100, plan.tuning_key(spec)))


def test_a_lone_program_gets_all_of_a_compute_units_registers():
    (row,) = plan.configs_of(mxfp4(16), H100)
    lowering = plan.gluon_lowering(mxfp4(16), H100, row)
    kernels = (lowering(mxfp4(16), H100, replace(row, programs_per_unit=n)).kernel for n in (1, 2))
    assert [dict(kernel.options)["maxnreg"] for kernel in kernels] == [168, 80]


def test_many_rows_of_fp16_decode_the_weights_first():
    assert plan.configs_of(mxfp4(256, dtype=torch.float16), H100)[0].has("dequantize")
