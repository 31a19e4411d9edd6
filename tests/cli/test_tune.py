"""`accel tune`, with real kernels on tiny caches and a clock that the test controls."""

import contextlib
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from accel._cli import main, tune
from accel._platform.device import TARGETS
from accel._tuning import table
from accel._tuning.config import Config
from accel._tuning.kernels import TUNED_KERNELS
from accel._tuning.lookup import find_row, user_table
from accel.op_builder.common import tuning
from accel.op_builder.flash_attn import tune as flash_tune
from accel.op_builder.splitk_attn import tune as splitk_tune

CARD = replace(TARGETS["sm86"], arch="sm87", name="Test card", compute_units=2)
SLOW, FAST = Config(16, 16, 4, 1, 2), Config(16, 32, 4, 1, 2)
ARGUMENTS = ["tune", "--batch", "1", "--keys", "40"]
LONG_KEYS = 48


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Two classes to tune. FAST is the fastest, at three programs for each unit."""
    state = SimpleNamespace(config=None, wrong=None, wrong_from=0, on_timing=lambda: None)
    bind = splitk_tune.SplitKTuner._bind

    def watched_bind(self, call, config, device):
        # The options of the row in use need PTX, which the interpreter cannot run.
        state.config, run = config, bind(self, call, replace(config, options=()), device)
        is_wrong = replace(config, programs_per_unit=2) == state.wrong
        is_wrong &= call.kv_lens.max().item() >= state.wrong_from
        return (lambda p: (run(p)[0] * 1.1, None)) if is_wrong else run

    def clock(*_):
        state.on_timing()
        base = {FAST: 1, SLOW: 10}.get(replace(state.config, programs_per_unit=2), 100)
        return base + abs(state.config.programs_per_unit - 3)

    def workload(_, **options):
        return tune_workload((), 2, 1, dtype=torch.float16, **options)

    tune_workload = splitk_tune.Workload
    monkeypatch.setenv("ACCEL_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(splitk_tune, "Workload", workload)
    monkeypatch.setattr(splitk_tune, "LONG_KEYS", LONG_KEYS)
    monkeypatch.setattr(splitk_tune, "_STANDARD", ((16, 1),))
    monkeypatch.setattr(splitk_tune, "_STANDARD_QUANTISED", ())
    monkeypatch.setattr(tune, "describe", lambda _: CARD)
    monkeypatch.setattr(splitk_tune, "candidates", lambda *_: [SLOW, FAST])
    monkeypatch.setattr(tune.triton_support, "cannot_compile", lambda _: [])
    monkeypatch.setattr(
        tune.pool, "compilers", lambda _: contextlib.nullcontext(ThreadPoolExecutor())
    )
    monkeypatch.setattr(tune.pool, "compile_job", lambda *_: None)
    monkeypatch.setattr(splitk_tune, "distinct_calls", lambda w, device: [w.call(device)])
    monkeypatch.setattr(splitk_tune, "device_microseconds", clock)
    monkeypatch.setattr(splitk_tune.SplitKTuner, "_bind", watched_bind)
    return state


def saved():
    return table.read(user_table(CARD), "cuda", "")


def test_the_fastest_is_saved_beside_the_users_other_rows(bench):
    own = table.Row("splitk_attn", (("cache", "16-bit"),), SLOW, None)
    table.write(user_table(CARD), [own])
    assert main(ARGUMENTS) == 0
    *rows, kept = saved()
    assert kept == own
    assert [row.config for row in rows] == [replace(FAST, programs_per_unit=3)] * 2
    assert rows[0].measured[0] == "Test card"


def test_a_new_process_would_use_what_was_saved(bench, tmp_path, monkeypatch):
    assert main(ARGUMENTS) == 0
    row = saved()[0]
    moved = tmp_path / "moved"
    moved.mkdir()
    user_table(CARD).rename(moved / user_table(CARD).name)
    monkeypatch.setenv("ACCEL_TUNING_DIR", str(moved))
    assert find_row(CARD, row.op, row.key) == row


@pytest.mark.parametrize("keys", [0, LONG_KEYS], ids=["always", "on a long cache"])
def test_a_wrong_result_loses_however_fast(bench, capsys, keys):
    bench.wrong, bench.wrong_from = FAST, keys
    assert main(ARGUMENTS) == 0
    assert saved()[0].config == replace(SLOW, programs_per_unit=3)
    assert f"{replace(FAST, programs_per_unit=1)} gave a wrong result" in capsys.readouterr().err


def test_an_interrupt_keeps_the_finished_rows(bench):
    def interrupt():
        if user_table(CARD).exists():
            raise KeyboardInterrupt

    bench.on_timing = interrupt
    assert main(ARGUMENTS) == 130
    assert len(saved()) == 1


def test_so_does_the_budget(bench, monkeypatch, capsys):
    now = SimpleNamespace(monotonic=lambda: 1000 * user_table(CARD).exists())
    for module in (tune, tuning):
        monkeypatch.setattr(module, "time", now)
    assert main(ARGUMENTS) == 0
    assert len(saved()) == 1
    assert "Stopped at the budget of 180 s" in capsys.readouterr().out


def test_a_table_that_cannot_be_read_is_never_overwritten(bench, capsys):
    user_table(CARD).write_text('{"version": 2}')
    assert main(ARGUMENTS) == 2
    assert user_table(CARD).read_text() == '{"version": 2}'
    assert "version: expected 1, got 2" in capsys.readouterr().err


def test_a_folder_that_cannot_be_written_is_reported_first(bench, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ACCEL_TUNING_DIR", str(tmp_path / "file"))
    assert main(ARGUMENTS) == 2
    assert "set ACCEL_TUNING_DIR" in capsys.readouterr().err
    assert bench.config is None


def test_each_flash_kernel_gets_its_fastest_right_setting(bench, monkeypatch, capsys):
    from accel.kernels.flash.launch import Flash

    broken, bind = Config(32, 32, 4, 1, 1), Flash.bind

    def watched_bind(launch):
        bench.config = launch.config
        return (lambda *_: None) if launch.config == broken else bind(launch)

    monkeypatch.setattr(Flash, "bind", watched_bind)
    monkeypatch.setattr(flash_tune, "candidates", lambda *_: [SLOW, FAST, broken])
    monkeypatch.setattr(flash_tune, "device_microseconds", lambda *_: 1 + (bench.config == SLOW))
    monkeypatch.setattr(flash_tune.fused_sdpa, "cudnn_can_serve", lambda _: False)
    model = ["--heads", "1", "--head-dim", "16", "--dtype", "fp16"]
    assert main([*ARGUMENTS, "flash_attn", *model]) == 0
    assert {row.op: row.config for row in saved()} == dict.fromkeys(flash_tune.KERNELS, FAST)
    assert capsys.readouterr().err.count("gave a wrong result") == len(saved()) == 5
    assert main([*ARGUMENTS, "flash_attn", "--page-size", "16"]) == 2


def test_the_gain_is_shown_and_a_faster_setting_in_use_is_kept(bench, monkeypatch, capsys):
    assert main(ARGUMENTS) == 0
    assert re.search(r"10\d\.00x as fast.*contribute", capsys.readouterr().out, re.DOTALL)
    in_use = replace(saved()[0], config=replace(FAST, programs_per_unit=3))
    monkeypatch.setattr(tune, "find_row", lambda *_: in_use)
    monkeypatch.setattr(splitk_tune, "candidates", lambda *_: [SLOW])
    assert main(ARGUMENTS) == 0
    assert {row.config for row in saved()} == {in_use.config}


def test_runs_that_share_a_linked_table_keep_every_row(tmp_path):
    link, target = tmp_path / "link.json", tmp_path / "elsewhere" / "table.json"
    table.write(target, [])
    link.symlink_to(target)
    target.with_name(".table.json.draft").write_text("A killed run's draft. " * 999)
    fields = TUNED_KERNELS["splitk_attn"].fields
    keys = [tuple(zip(fields, x, strict=True)) for x in itertools.product(*fields.values())][:40]
    with ThreadPoolExecutor(4) as pool:
        rows = [table.Row("splitk_attn", key, FAST, None) for key in keys]
        list(pool.map(lambda row: tune._save(link, CARD, row), rows))
    assert set(table.read(target, "cuda", "")) == set(rows)
    assert link.is_symlink()
    assert list(target.parent.iterdir()) == [target]
