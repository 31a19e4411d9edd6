"""`accel run`: a program sees the fronts, and otherwise what `python` would give it."""

import json
import os
import signal

import pytest

from accel._cli import main
from tests.support.harness import ROOT, command

REPORT = """
import importlib.metadata, json, sys
version = importlib.metadata.version("flash-attn")
print(json.dumps([__name__, sys.argv[1:], sys.path[0], version, "torch" in sys.modules]))
sys.exit(7)
"""

WORKER = """
import torch
from flash_attn import flash_attn_func
x, attend = torch.ones(1, 4, 1, 16), torch.nn.functional.scaled_dot_product_attention
tangent = torch.func.jvp(lambda v: attend(x, x, v), (x,), (x,))[1]
assert torch.allclose(tangent, flash_attn_func(x, x, x))
print("served")
"""


def run(*arguments, **options):
    return command("-m", "accel", "run", *arguments, timeout=300, **options)


@pytest.mark.parametrize("program", [["report.py"], ["-m", "report"]])
def test_a_program_keeps_its_arguments_name_and_exit_code(tmp_path, program):
    (tmp_path / "report.py").write_text(REPORT)
    arguments = ["--help", "-m", "two words", "--", ""]
    done = run(*program, *arguments, cwd=tmp_path, check=False)
    assert json.loads(done.stdout) == ["__main__", arguments, str(tmp_path), "2.8.3+accel", False]
    assert done.returncode == 7


def test_torchruns_workers_have_the_fronts_and_the_notice_comes_once(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    (tmp_path / "flash_attn.py").write_text("raise OSError('built for another card')")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    path = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    done = run(*launch, "worker.py", cwd=tmp_path, env=path)
    assert done.stdout == "served\n"
    assert done.stderr.count("accel is replacing the installed flash_attn") == 1


def test_a_signal_and_the_environments_own_sitecustomize_are_kept(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import signal; SIGNAL = signal.SIGTERM")
    (tmp_path / "stop.py").write_text("import sitecustomize as s; s.signal.raise_signal(s.SIGNAL)")
    path = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    assert run("stop.py", cwd=tmp_path, env=path, check=False).returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "expected a script"), (["-m"], "expected a script"), (["absent.py"], "'absent.py'")],
)
def test_bad_input_exits_with_2(capsys, arguments, message):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err
