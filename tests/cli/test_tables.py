import itertools
import warnings
from dataclasses import replace

import pytest

from accel._calls.validate import validate
from accel._platform.device import TARGETS
from accel._platform.vendors import find_vendor
from accel._samples.workload import Workload
from accel._tuning import table
from accel._tuning.config import Config
from accel._tuning.kernels import TUNED_KERNELS, honoured
from accel._tuning.lookup import SHIPPED, find_row, shipped_row, tuned_devices, user_table
from accel._tuning.table import Row
from accel.op_builder.attention.backends.flash_run import FORWARD
from accel.op_builder.flash_attn.extras import sample_extras
from tests.support.harness import ROOT

OP = "splitk_attn"
V1 = (ROOT / "tests/fixtures/table-v1.json").read_text()
CARD = replace(TARGETS["sm90"], name="Test card")
SHAPE = (("cache", "16-bit"), ("head_dim", 128), ("rows", 16), ("paged", False))
OPTIONS = (("launch_pdl", True), ("prefetch", False), ("maxnreg", 168))
V1_ROWS = [
    Row(OP, SHAPE, Config(16, 128, 8, 2, 3, OPTIONS), ("Test card", "3.6.0")),
    Row(OP, (("cache", "32-bit"),), Config(16, 32, 4, 1, 1, block_k=64), None),
]
CLASSES = TUNED_KERNELS[OP].fields
SHAPES = [
    tuple(zip(CLASSES, values, strict=True)) for values in itertools.product(*CLASSES.values())
]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_TUNING_DIR", str(tmp_path))
    return user_table(CARD)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_version_1_opens_whole(path, encoding, newline):
    path.write_text(V1, encoding, newline=newline)
    assert table.read(path, "cuda", "") == V1_ROWS


def test_what_is_written_reads_back(path):
    table.write(path, V1_ROWS)
    assert table.read(path, "cuda", "") == V1_ROWS
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_write_leaves_the_old_table(path, monkeypatch):
    path.write_text(V1)
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        table.write(path, [])
    assert [p.read_text() for p in path.parent.iterdir()] == [V1]


def test_the_users_row_comes_first_and_the_rest_fall_through(path):
    assert path.name == "sm90-test-card.json"
    path.write_text(V1)
    assert str(find_row(CARD, OP, SHAPE)) == (
        f"user's table {path} [cache=16-bit, head_dim=128, rows=16, paged=False], "
        "measured on Test card with Triton 3.6.0"
    )
    other = find_row(CARD, OP, (*SHAPE[:3], ("paged", True)))
    assert other.source == "sibling's table sm90-nvidia-h100-80gb-hbm3.json"
    other = find_row(CARD, OP, (SHAPE[0], ("head_dim", 512), ("rows", 64), SHAPE[3]))
    assert (other.source, other.measured) == ("model of sm90", None)
    assert "test-card" in [device.name for device in tuned_devices(TARGETS["sm90"])]


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        (V1[200:], "", "not valid JSON"),
        (V1, "", "not valid JSON"),
        (V1, "[]", "top level: expected an object"),
        ('"version": 1', '"version": 2, "new": 0', "version: expected 1, got 2"),
        ('"version": 1,', "", "version: missing"),
        ('"block_n": 128', '"block_n": 100', r"rows\[0\].config.block_n: expected 16 or 32"),
        ('"block_n": 128', '"block_n": "128"', r'config.block_n: .*got "128"'),
        (
            '"num_stages": 1',
            '"num_stages": true',
            r"rows\[1\].config.num_stages: expected an integer",
        ),
        ('"num_warps": 8', '"warps": 8', r"rows\[0\].config.warps: unknown field"),
        ('"num_warps": 8', '"num_warps": 8, "num_warps": 4', "num_warps: given twice"),
        ('"maxnreg": 168', '"waves_per_eu": 2', "options.waves_per_eu: unknown field"),
        ('{"cache": "32-bit"}', "{}", r"rows\[1\].when.cache: missing"),
        (', "triton": "3.6.0"', "", r"rows\[0\].triton: missing"),
        ('"estimated"', '"guessed"', r"rows\[1\].origin: expected"),
        ('"op": "splitk_attn"', '"op": ["x"]', r"rows\[0\].op: expected"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_table_warns_once_and_is_left_alone(path, old, new, field):
    text = V1.replace(old, new)
    path.write_text(text)
    with pytest.warns(UserWarning, match=f"{path.name}: .*{field}") as caught:
        rows = [find_row(CARD, OP, shape) for shape in SHAPES]
    assert len(caught) == 1
    assert rows == [shipped_row(CARD, OP, shape) for shape in SHAPES]
    assert path.read_text() == text


def test_a_missing_table_is_no_fault(path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert find_row(CARD, OP, SHAPE) == shipped_row(CARD, OP, SHAPE)


def test_measured_rows_lie_in_the_table_of_the_card_that_they_were_measured_on():
    """So no estimate is shipped: each comes from the model."""
    paths = sorted(SHIPPED.glob("*.json"))
    assert paths
    for path in paths:
        target = TARGETS[path.name.partition("-")[0]]
        names = {row.measured[0] for row in table.read(path, target.vendor, "")}
        assert {user_table(replace(target, name=name)).name for name in names} == {path.name}


@pytest.mark.parametrize(
    ("op", "stray"),
    [
        ("flash_forward", "launch_pdl"),
        ("flash_jvp", "descriptors"),
        (OP, "cudnn"),
        ("scaled_matmul", "prefetch"),
    ],
)
def test_an_option_that_the_kernel_does_not_honour_is_dropped_with_a_warning(path, op, stray):
    key = tuple((name, values[0]) for name, values in TUNED_KERNELS[op].fields.items())
    row = Row(op, key, Config(16, 32, 4, 1, 1, ((stray, True), ("maxnreg", 168))), None)
    table.write(path, [row])
    with pytest.warns(UserWarning, match=f"{op} does not take {stray}; dropped from .*{path.name}"):
        assert find_row(CARD, op, key).config.options == (("maxnreg", 168),)
    assert table.read(path, "cuda", "") == [row]  # So `accel tune` writes it back whole.


def test_only_a_kernel_that_waits_is_launched_with_overlap():
    from accel.kernels.flash.launch import Flash
    from accel.kernels.splitk.launch import SplitK

    call, config = Workload((64,)).call("meta"), Config(16, 32, 4, 1, 1, OPTIONS)
    flash = Flash(FORWARD, call, validate(call), sample_extras(FORWARD, call), CARD, config)
    assert set(dict(flash.kernel.options)) == {"num_warps", "num_stages", "maxnreg"}
    assert dict(SplitK(call, validate(call), CARD, config).kernel.options)["launch_pdl"]


def test_shipped_rows_hold_only_options_that_are_honoured():
    for path in SHIPPED.glob("*.json"):
        vendor = find_vendor(TARGETS[path.name.partition("-")[0]].vendor)
        for row in table.read(path, vendor.name, ""):
            assert honoured(row.op, vendor, row.config.options) == row.config.options
