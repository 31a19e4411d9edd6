"""`accel build`, with the real compiler and no GPU."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from accel.op_builder.registry import BUILT_IN, find_builder
from tests.support.harness import ROOT, command, python

MODEL = ["--heads", "6", "--kv-heads", "2", "--head-dim", "32", "--dtype", "fp16"]
FIRST_CALL = """
    import sys, torch, triton
    from dataclasses import replace
    from accel._platform.device import TARGETS
    from accel._samples.workload import Workload
    from accel.op_builder.splitk_attn.jobs import attention_job

    hits = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
    call = Workload((5000,) * 7, 6, 2, 32, torch.float16)
    attention_job(call).compile(replace(TARGETS[sys.argv[1]], name=sys.argv[2]))
    print(hits)
"""


@pytest.fixture
def env(tmp_path):
    hidden = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "")
    return {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": tmp_path / "cache", **hidden}


def test_a_build_for_an_architecture_serves_its_tuned_cards(env):
    import triton

    other = "sm80" if triton.__version__.startswith("3.4") else "gfx942"  # 3.4 needs ROCm's linker.
    flags = {"ACCEL_TARGETS": f"9.0;{other}", "ACCEL_BUILD_SPLITK_ATTN": "on"}
    done = command("-m", "accel", "build", *MODEL, env=env | flags)
    assert f"kernels for sm90, {other}" in done.stdout
    for card in (("sm90", "NVIDIA H100 80GB HBM3"), (other, "Any card")):
        assert python(FIRST_CALL, *card, env=env).stdout == "[True]\n"


def test_a_flag_of_0_leaves_an_op_out(env):
    flags = {find_builder(name).BUILD_VAR: "off" for name in BUILT_IN} | {"ACCEL_TARGETS": "sm90"}
    assert "first use" in command("-m", "accel", "build", env=env | flags).stdout
    assert not env["TRITON_CACHE_DIR"].exists()


def test_eight_processes_share_a_cold_cache(env):
    with ThreadPoolExecutor(8) as threads:
        runs = list(threads.map(lambda _: python(FIRST_CALL, "sm80", "", env=env), range(8)))
    assert "[False]\n" in [run.stdout for run in runs]
    assert python(FIRST_CALL, "sm80", "", env=env).stdout == "[True]\n"


def test_a_build_killed_halfway_leaves_nothing_in_the_way(env):
    arguments = ["-m", "accel", "build", "splitk_attn", "--targets", "sm80", "--jobs", "1", *MODEL]
    variables = {
        name: str(value) for name, value in (os.environ | env).items() if value is not None
    }
    build = subprocess.Popen([sys.executable, *arguments], env=variables, cwd=ROOT)
    while build.poll() is None and not any(env["TRITON_CACHE_DIR"].rglob("*.ttir")):
        time.sleep(0.02)
    workers = psutil.Process(build.pid).children()
    build.kill()
    assert build.wait() == -signal.SIGKILL
    assert "Compiled 4 of 4" in command(*arguments, env=env).stdout
    assert workers
    assert all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers)


def test_a_home_that_cannot_be_written(env, tmp_path):
    (tmp_path / "home").touch()  # A file, because root would ignore a folder's permissions.
    home = {"HOME": tmp_path / "home", "TMPDIR": tmp_path}
    unset = dict.fromkeys(
        ("TRITON_CACHE_DIR", "TRITON_HOME", "ACCEL_TUNING_DIR", "XDG_CONFIG_HOME")
    )
    done = python(FIRST_CALL, "sm80", "", env=env | home | unset)
    assert done.stdout == "[False]\n"
    assert done.stderr.count("Warning: ") == 1
    assert "Set TRITON_CACHE_DIR" in done.stderr
