"""The model that estimates rows, and how an estimate is fitted to the compiler's output."""

import collections
import itertools
import statistics
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from accel._calls.validate import validate
from accel._platform.device import TARGETS
from accel._platform.vendors import find_vendor
from accel._samples.workload import Workload
from accel._tuning import model, table
from accel._tuning.config import Config
from accel._tuning.kernels import TUNED_KERNELS, honoured
from accel._tuning.lookup import SHIPPED, shipped_row
from accel.kernels.runtime.usage import Usage, loop_spills
from accel.op_builder.attention.backends import splitk
from accel.op_builder.common.fitting import fitted
from accel.op_builder.scaled_matmul.jobs import usual
from accel.op_builder.scaled_matmul.plan import configs_of
from ci.compile_kernels import is_kept

H100 = TARGETS["sm90"]
KEYS = [
    (op, tuple(zip(fields, values, strict=True)))
    for op, (fields, _) in TUNED_KERNELS.items()
    for values in itertools.product(*fields.values())
]
UNKNOWN = [("sm86", "sm130"), ("gfx1100", "gfx1151"), ("gfx942", "gfx960"), ("arc", "xe")]
CARDS = [
    *TARGETS.values(),
    *(replace(TARGETS[like], arch=arch) for like, arch in UNKNOWN),
    replace(H100, shared_memory=100_000),
]


def decode(cache):
    return ("cache", cache), ("head_dim", 128), ("rows", 16), ("paged", False)


@pytest.mark.parametrize("card", CARDS, ids=str)
def test_every_estimate_could_be_saved_as_a_row(card, tmp_path):
    vendor, rows = find_vendor(card.vendor), []
    for op, key in KEYS:
        estimate = model.estimate(card, op, key)
        assert len(set(estimate.configs)) == len(estimate.configs)
        rows += [replace(estimate, config=config) for config in estimate.configs]
        found = shipped_row(card, op, key)
        assert found.measured or found.configs == estimate.configs
    assert all(honoured(x.op, vendor, x.config.options) == x.config.options for x in rows)
    table.write(tmp_path / "rows.json", rows)
    assert len(table.read(tmp_path / "rows.json", card.vendor, "")) == len(rows)


def test_the_model_finds_the_tiles_that_tuning_did_on_the_h100_or_the_h200():
    def tile(config):
        flags = {flag for flag in ("cudnn", "dequantize", "wgmma") if config.has(flag)}
        return config.block_m, config.block_n, config.num_warps, flags

    found = collections.defaultdict(list)
    for path in SHIPPED.glob("sm90-*.json"):
        for row in table.read(path, "cuda", ""):
            found[row.op, row.key].append(tile(row.config))
    is_same = collections.defaultdict(list)
    for (op, key), tiles in found.items():
        estimate = tile(model.estimate(H100, op, key).config)
        assert estimate[-1] == tiles[0][-1]
        is_same[op].append(estimate in tiles)
    assert all(all(same) for op, same in is_same.items() if op.startswith("flash"))
    assert statistics.mean(is_same[splitk.OP]) >= 0.8


def test_more_bandwidth_keeps_more_bytes_in_flight():
    arches = "sm90", "sm100"
    rows = [model.estimate(TARGETS[arch], splitk.OP, decode("16-bit")) for arch in arches]
    assert [row.config.programs_per_unit for row in rows] == [1, 2]


def test_less_shared_memory_holds_fewer_programs():
    cards = H100, replace(H100, shared_memory=100_000)
    rows = [model.estimate(card, splitk.OP, decode("8-bit")) for card in cards]
    assert [row.config.programs_per_unit for row in rows] == [8, 4]


@pytest.mark.parametrize("shared_memory", [60_000, 100_000, 150_000, H100.shared_memory])
@pytest.mark.parametrize("rows", [64, 128, 256])
def test_the_wgmma_loop_is_estimated_only_where_its_tiles_fit(rows, shared_memory):
    key = ("weights", "4-bit"), ("activations", "16-bit"), ("rows", rows)
    x = model.estimate(replace(H100, shared_memory=shared_memory), "scaled_matmul", key).config
    tiles = x.num_stages * x.block_k * (2 * x.block_m + x.block_n // 2)
    assert not x.has("wgmma") or tiles <= shared_memory


def choose(usages, programs=1, card=H100):
    """Fits kernels with `usages`, and returns the index chosen, its programs and the compiles."""
    configs = [Config(16, 256 >> i, 4, 3, programs) for i in range(len(usages))]
    by_keys, compiled = {x.block_n: usage for x, usage in zip(configs, usages, strict=True)}, set()

    def lower(config):
        compiled.add(config.block_n)
        kernel = SimpleNamespace(
            fits=lambda *_: True, usage=lambda *_: by_keys[config.block_n] or 1 / 0
        )
        return SimpleNamespace(config=config, kernel=kernel)

    config = fitted(lower, configs, card, torch.device("meta")).config
    return list(by_keys).index(config.block_n), config.programs_per_unit, len(compiled)


@pytest.mark.parametrize(
    ("spills", "chosen", "compiles"),
    [([0, 0], 0, 1), ([1, 40, 0, 0], 2, 3), ([90, 30, 50], 1, 3), ([90], 0, 1)],
)
def test_the_first_setting_with_no_spill_in_its_loop_is_taken(spills, chosen, compiles):
    assert choose([Usage(0, 255, 99, n) for n in spills]) == (chosen, 1, compiles)


def test_no_more_programs_are_launched_than_a_compute_unit_holds():
    assert choose([Usage(0, 168)] * 2, programs=4) == (0, 3, 1)
    assert choose([Usage(100 << 10, 64)] * 2, programs=4) == (0, 2, 1)


def test_a_setting_that_would_leave_one_wave_on_each_scheduler_is_passed_over():
    assert choose([Usage(0, 268), Usage(0, 200)], 4, TARGETS["gfx942"]) == (1, 2, 2)


def test_spills_never_change_a_batch_invariant_calls_tiles(monkeypatch):
    monkeypatch.setattr("accel.kernels.runtime.kernel.Kernel.fits", lambda *_: True)
    spilling = iter([Usage(0, 255, 99, 99), Usage()])
    monkeypatch.setattr("accel.kernels.runtime.kernel.Kernel.usage", lambda *_: next(spilling))
    configs, plain = (
        [Config(16, 64, 4, 3, 1), Config(16, 32, 4, 3, 1)],
        Workload((64,)).call("meta"),
    )
    calls = plain._replace(batch_invariant=True), plain
    assert [splitk.fitted(x, validate(x), H100, configs).config for x in calls] == configs


def test_only_the_spills_that_are_named_are_kept():
    assert is_kept("gfx1100: flash_jvp, 8/2 heads of 128, bfloat16")
    assert not is_kept("gfx942: flash_jvp, 8/2 heads of 128, bfloat16")
    assert not is_kept("gfx1100: 32/8 heads of 128, bfloat16")
    in_fp32 = "sm80: 64/8 heads of 128, float32"
    assert [is_kept(in_fp32, triton) for triton in [(3, 6), (3, 9)]] == [False, True]


@pytest.mark.parametrize(
    ("label", "product", "spill"),
    [
        (".L_x_1:", "HMMA.16816.F32", "LDL.LU R2, [R1]"),
        (".L_x_1:", "HGMMA.64x64x16.F32", "STL [R1], R0"),
        (".LBB0_4:", "v_wmma_f32_16x16x16_bf16", "scratch_load_b32 v1 ; 4-byte Folded Reload"),
    ],
)
def test_only_the_spills_among_the_products_count(label, product, spill):
    assert loop_spills("\n".join([spill, label, product, spill, spill, label, spill]), 7) == 2
    assert loop_spills("\n".join([spill, label, "FFMA"]), 7) == 7


def test_a_row_for_a_gluon_loop_is_only_for_calls_that_the_loop_can_serve():
    pytest.importorskip("triton", "3.6")
    from accel.kernels.matmul.launch import gluon_loop

    spec = usual(256, "mxfp4")
    (row,) = configs_of(spec, H100)
    assert gluon_loop(spec, H100, row) == "wgmma"
    assert configs_of(replace(spec, dtype=torch.float16), H100)[0].has("dequantize")
    capped = replace(row, options=(*row.options, ("maxnreg", 128)))
    for config in (capped, replace(row, block_n=256, num_warps=16)):
        assert gluon_loop(spec, H100, config) is None


def test_a_leaner_setting_that_does_not_compile_loses_nothing():
    assert choose([Usage(0, 255, 9, 9), None]) == (0, 1, 2)
