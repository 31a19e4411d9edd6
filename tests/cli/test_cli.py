import json
import math

import pytest

from accel._cli import main
from accel._platform import env as _env
from accel._platform.device import TARGETS
from accel.kernels.fallback import reference
from tests.support.harness import DEVICE, command

TINY = ["--heads", "4", "--kv-heads", "2", "--head-dim", "16", "--dtype", "fp16"]


def test_report(capsys):
    report = json.loads(
        command("-m", "accel", "report", "--json", env={"TRITON_INTERPRET": None}).stdout
    )
    backends = report["ops"]["splitk_attn"]["backends"]
    assert report["devices"][0]["name"]
    assert report["versions"]["torch"]
    assert backends["sdpa"] == {"available": True, "reasons": []}
    assert backends["triton"]["available"] == (DEVICE.type != "cpu")
    assert main(["report"]) == 0
    assert "SplitKAttentionBuilder, compiled on first use" in capsys.readouterr().out


def test_a_bad_variable_is_one_line_and_no_traceback(capsys, monkeypatch):
    monkeypatch.setenv("ACCEL_ACCELERATOR", "gpu")
    assert main(["report"]) == 2
    assert capsys.readouterr().err.startswith("accel report: ACCEL_ACCELERATOR: expected one of")


@pytest.mark.parametrize("layout", [[], ["--page-size", "16", "--queries", "2"]])
def test_bench(capsys, layout):
    assert main(["bench", "--batch", "2", "--keys", "70", *TINY, *layout]) == 0
    labels = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert {"backend", "error", "accel", "torch SDPA"} <= set(labels)


def test_selftest_passes(capsys, monkeypatch):
    if DEVICE.type == "cpu":  # The interpreter is slow, and only tensor cores' sums drift.
        monkeypatch.setattr("accel._samples.workload.LONG_KEYS", 1024)
    assert main(["selftest"]) == 0
    out = capsys.readouterr().out
    assert "| limit | triton |" in out
    assert out.endswith(" passed, 0 failed\n")


@pytest.mark.parametrize("factor", [1.05, math.nan])
def test_selftest_and_bench_catch_a_wrong_vendor_kernel(capsys, monkeypatch, forgetful, factor):
    def wrong(block, *_):
        out, lse = reference.attend(block)
        return out * factor, lse

    monkeypatch.setattr("accel.kernels.fallback.sdpa._attend", wrong)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert main(["selftest", "--device", "cpu"]) == 1
    assert "| FAILED " in capsys.readouterr().out
    monkeypatch.setenv("ACCEL_BACKEND", "sdpa")
    assert main(["bench", "--device", "cpu", "--keys", "70", *TINY]) == 1
    assert "torch SDPA" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("typed", "archs"),
    [
        ("sm90;gfx942", ["sm90", "gfx942"]),
        ("9.0, 8.6+PTX  sm_90a", ["sm90", "sm86"]),
        ("SM_100;12.0;compute_80;", ["sm100", "sm120", "sm80"]),
        ("gfx90a:sramecc+:xnack-,BMG", ["gfx90a", "bmg"]),
        (" ", []),
    ],
)
def test_targets_as_people_type_them(monkeypatch, typed, archs):
    monkeypatch.setenv("ACCEL_TARGETS", typed)
    assert _env.targets() == [TARGETS[arch] for arch in archs]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "--targets", "sm91"], "--targets: expected any of sm80, sm86"),
        (["build", "adam"], "expected one of SplitKAttentionBuilder"),
        (
            ["bench", "--heads", "7", "--kv-heads", "2"],
            "expected a multiple of --kv-heads 2, got 7",
        ),
        (["tune", "--device", "cpu"], "needs a GPU"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
