"""Building, caching and loading the C++ kernels. The matmul's library is the quickest to build."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import accel
from accel._cli import main
from accel._platform import cpu
from accel.kernels.native import library
from accel.kernels.native.library import MATMUL
from accel.kernels.runtime.failures import KnownFailure
from tests.support import oracle
from tests.support.harness import ROOT, assert_matches, command, python, qkv

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("forgetful")]

LOAD = "from accel.kernels.native.library import MATMUL; MATMUL.load()"


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """An empty cache, in a process that has loaded nothing."""
    monkeypatch.setattr(library, "_loaded", {})
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path / "my cache"))
    return tmp_path / "my cache"


@pytest.fixture
def warm_cache(request):
    MATMUL.load()
    built, cache = next(MATMUL._cached()), request.getfixturevalue("cache")
    cache.mkdir()
    return cache / os.path.basename(shutil.copy(built, cache))


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def loads_without_a_compiler():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", "absent-compiler")
        patch.setattr(library, "_loaded", {})
        try:
            MATMUL.load()
        except KnownFailure:
            return False
    return True


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("PATH", "", r"no C\+\+ compiler was found"),
        ("CXX", "absent-compiler -O2", "CXX names absent-compiler"),
        ("CXX", 'g++ "', "CXX: No closing quotation"),
        ("CXX", "{failing}", "could not build.*error: out of luck"),
        ("CXX", "{garbling}", "could not be built or loaded"),
        ("ACCEL_CACHE_DIR", "{failing}/cache", "cannot be written.*ACCEL_CACHE_DIR"),
    ],
)
def test_one_warning_names_the_cause_and_a_fallback_serves(
    cache, monkeypatch, tmp_path, variable, value, cause
):
    cpu.instruction_set()
    failing = script(tmp_path / "failing", "echo 'In a file:\nerror: out of luck' >&2; exit 1")
    garbling = script(tmp_path / "garbling", 'for last; do :; done; echo text > "$last"')
    monkeypatch.setenv(variable, value.format(failing=failing, garbling=garbling))
    monkeypatch.setenv("ACCEL_STRICT", "1")  # It is for GPUs alone.
    q, k, v = qkv(dim=32)
    with pytest.warns(accel.FallbackWarning, match=cause) as caught:  # noqa: PT031
        out, w = accel.attention(q, k, v), accel.quantize_mx(k[0, 0], "mxfp4")
        product = accel.scaled_matmul(q, w)
    assert len(caught) == 1
    assert_matches(out, oracle.attention(q, k, v)[0])
    assert_matches(product, q @ w.dequantize().T)
    assert accel.explain(q, k, v).backend != "native"
    assert accel.SplitKAttentionBuilder().backends()["native"]
    with pytest.raises(accel.BackendError, match=cause):
        accel.attention(q, k, v, backend="native")


def test_a_built_cache_needs_no_compiler_and_no_writing(warm_cache):
    assert loads_without_a_compiler()
    assert list(warm_cache.parent.iterdir()) == [warm_cache]


@pytest.mark.parametrize("change", ["source", "instructions", "flags", "truncated"])
def test_a_stale_or_damaged_library_is_never_loaded(warm_cache, monkeypatch, tmp_path, change):
    if change == "source":
        monkeypatch.setattr(library, "FOLDER", shutil.copytree(library.FOLDER, tmp_path / "copy"))
        with (library.FOLDER / "simd.h").open("a") as header:
            header.write("// Another release.\n")
    elif change == "instructions":
        other = cpu.AVX2 if cpu.instruction_set() is cpu.AVX512 else cpu.AVX512
        monkeypatch.setattr(cpu, "instruction_set", lambda: other)
    elif change == "flags":
        monkeypatch.setattr(library, "LDFLAGS", ("-shared", "-s"))
    else:
        warm_cache.write_bytes(warm_cache.read_bytes()[:4096])
    assert not loads_without_a_compiler()
    warm_cache.rename(warm_cache.with_name(MATMUL._recipe() + warm_cache.name[-20:]))
    assert not loads_without_a_compiler()


def test_processes_and_threads_share_a_cold_cache(cache):
    with ThreadPoolExecutor(5) as pool:
        others = [pool.submit(python, LOAD) for _ in range(2)]
        own = [pool.submit(MATMUL.load) for _ in range(3)]
        assert len({id(x.result()) for x in own}) == 1
        assert [x.result().stderr for x in others] == ["", ""]
    assert {path.suffix for path in cache.iterdir()} == {".so"}


def test_a_killed_build_leaves_nothing_in_the_way(cache, tmp_path):
    body = 'for last; do :; done; echo half > "$last"; sleep 60'
    variables = os.environ | {"CXX": script(tmp_path / "slow", body)}
    build = subprocess.Popen(
        [sys.executable, "-c", LOAD], cwd=ROOT, env=variables, start_new_session=True
    )
    while not list(cache.rglob("*.so")) and build.poll() is None:
        time.sleep(0.05)
    os.killpg(build.pid, signal.SIGKILL)
    assert build.wait() == -signal.SIGKILL
    assert not loads_without_a_compiler()
    MATMUL.load()
    assert loads_without_a_compiler()


def test_a_freed_storage_is_refused():
    q, k, v = qkv()
    accel.attention(q, k, v)
    k.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        accel.attention(q, k, v)


def test_missing_sources_are_a_reason(cache, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    assert "matmul.cpp" in MATMUL.why_unbuildable()[0]
    assert not loads_without_a_compiler()


def test_a_child_that_is_forked_during_a_build_does_not_wait_for_it(cache, tmp_path):
    code = """
        import os, signal, threading, time
        from accel.kernels.native.library import MATMUL
        threading.Thread(target=MATMUL.load).start()
        time.sleep(0.3)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(MATMUL.load() is None)
        print(os.wait()[1])
    """
    assert python(code).stdout == "0\n"


def test_the_command_builds_ahead(cache, capsys, monkeypatch):
    done = command("-m", "accel", "build", "scaled_matmul")
    assert "ACCEL_TARGETS=" in done.stdout
    assert "Compiled 1 of 1" in done.stdout
    assert loads_without_a_compiler()
    monkeypatch.setenv("CXX", "absent-compiler")
    assert main(["build", "kv_cache"]) == 2
    assert "absent-compiler" in capsys.readouterr().err


def test_the_build_flag_builds_on_load(cache, monkeypatch):
    monkeypatch.setenv("DS_BUILD_OPS", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("error", accel.FallbackWarning)
        accel.ScaledMatmulBuilder().load()
    assert loads_without_a_compiler()


def test_a_builders_own_description_builds_its_kernel(tmp_path):
    builder = accel.ScaledMatmulBuilder()
    (source,) = (shutil.copy(x, tmp_path) for x in builder.sources() if x.endswith(".cpp"))
    includes, target = [f"-I{x}" for x in builder.include_paths()], str(tmp_path / "own.so")
    flags = [*builder.cxx_args(), *includes, source, *builder.extra_ldflags(), "-o", target]
    subprocess.run(["c++", *flags], check=True)
    assert hasattr(ctypes.CDLL(target), "accel_run")


@pytest.mark.parametrize(
    ("machine", "features", "capability", "name"),
    [
        ("x86_64", cpu.AVX512.features, "", "avx512"),
        ("x86_64", cpu.AVX512.features, "avx2", "avx2"),
        ("x86_64", (*cpu.AVX2.features, "avx512f"), "", "avx2"),
        ("x86_64", ("avx", "f16c"), "", "None"),
        ("arm64", (), "", "neon"),
        ("ppc64le", (), "", "None"),
    ],
)
def test_the_instruction_set(monkeypatch, machine, features, capability, name):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(cpu, "_features", lambda: features)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", capability)
    assert str(cpu.instruction_set.__wrapped__()) == name


def test_torch_agrees_on_the_instruction_set():
    expected = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    assert str(cpu.instruction_set()) == (expected or "neon")
