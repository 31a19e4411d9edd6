"""The model that estimates rows."""

import collections
import itertools
import statistics
from dataclasses import replace

import pytest

from accel._platform.device import TARGETS
from accel._platform.vendors import find_vendor
from accel._tuning import model, table
from accel._tuning.kernels import TUNED_KERNELS, honoured
from accel._tuning.lookup import SHIPPED, shipped_row
from accel.op_builder.attention.backends import splitk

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
        flags = {flag for flag in ("cudnn", "dequantize", "mma", "wgmma") if config.has(flag)}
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


@pytest.mark.parametrize("rows", [16, 32, 64, 128, 256])
def test_the_model_finds_the_hopper_matmuls_measured_rows(rows):
    key = ("weights", "4-bit"), ("activations", "16-bit"), ("rows", rows)
    row = shipped_row(H100, "scaled_matmul", key)
    found = model.estimate(H100, "scaled_matmul", key).config
    assert row.measured
    assert replace(found, options=tuple(sorted(found.options))) == row.config


@pytest.mark.parametrize("shared_memory", [60_000, 100_000, 150_000, H100.shared_memory])
@pytest.mark.parametrize("rows", [64, 128, 256])
def test_the_hopper_matmul_is_estimated_only_where_its_tiles_fit(rows, shared_memory):
    key = ("weights", "4-bit"), ("activations", "16-bit"), ("rows", rows)
    x = model.estimate(replace(H100, shared_memory=shared_memory), "scaled_matmul", key).config
    tiles = x.num_stages * x.block_k * (2 * x.block_m + x.block_n // 2)
    assert not x.has("wgmma") or tiles <= shared_memory


@pytest.mark.parametrize(
    ("bits", "rows", "shared_memory", "tile", "may_decode"),
    [
        (4, 32, 100_000, (32, 128), False),
        (4, 512, 100_000, (64, 128), True),
        (8, 256, H100.shared_memory, (256, 128), True),
        (8, 256, 100_000, (64, 128), True),
    ],
)
def test_shared_memory_decides_a_matmuls_tile(bits, rows, shared_memory, tile, may_decode):
    key = ("weights", f"{bits}-bit"), ("activations", "16-bit"), ("rows", rows)
    x = model.estimate(replace(H100, shared_memory=shared_memory), "scaled_matmul", key).config
    assert ((x.block_m, x.block_k), x.has("dequantize")) == (tile, may_decode)
