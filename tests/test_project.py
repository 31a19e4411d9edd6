"""Packaging, and the documents that describe the code."""

import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

import accel
from accel._platform.device import TARGETS
from ci import environment, run_matrix
from ci.environment import Unavailable
from tests.support.harness import ROOT, command, python
from tests.support.project import package_files

PIP = ["-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
PAGES_WITH_EXAMPLES = "kv-cache", "training", "matmul", "xformers", "flash-attn", "run"


@pytest.fixture
def repository(tmp_path):
    clone = tmp_path / "clone"
    for folder in ("accel", "kernels", "op_builder"):
        skip = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, clone / folder, symlinks=True, ignore=skip)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *step], cwd=clone, check=True)
    return clone


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout(repository, tmp_path, source):
    requirement, site = f"git+{repository.as_uri()}", tmp_path / "site"
    if source == "wheel":
        command(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("accel_hal-*-py3-none-any.whl")
        names = {
            name for name in zipfile.ZipFile(requirement).namelist() if "dist-info" not in name
        }
        assert names == set(package_files())
    command(*PIP, "install", *OFFLINE, "--target", site, requirement)
    done = python(
        """
        import torch, accel
        x = torch.ones(1, 3, 2, 16, device=accel.get_accelerator().device())
        assert torch.allclose(accel.attention(x, x, x, backend="triton"), x)
        print(accel.__file__, *accel.SplitKAttentionBuilder().sources(), sep="\\n")
        """,
        env={"PYTHONPATH": site},
        cwd=tmp_path,
    )
    assert all(Path(path).is_relative_to(site) for path in done.stdout.splitlines())
    assert (site / "bin" / "accel").exists()
    metadata = next(site.glob("*.dist-info/METADATA")).read_text()
    required = re.findall(r"^Requires-Dist: ([\w-]+)[^;\n]*$", metadata, re.MULTILINE)
    assert set(required) == {"torch", "psutil", "py-cpuinfo", "tqdm"}


def test_the_public_surface_is_deliberate():
    public = {name for name in vars(accel) if not name.startswith("_")}
    assert public - {"compat"} == {*accel.__all__, "kernels", "op_builder"}


def test_every_variable_is_documented():
    variables = set(
        re.findall(r'"((?:ACCEL|DS)_\w+)"', (ROOT / "accel/_platform/env.py").read_text())
    )
    assert len(variables) >= 8
    page = (ROOT / "docs/configuration.md").read_text()
    assert {name for name in variables if f"`{name}`" not in page} == set()


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{x}.md" for x in PAGES_WITH_EXAMPLES)])
def test_a_pages_first_example_runs(page):
    example = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    assert python(example + "print(bool(out.isfinite().all()))").stdout.endswith("True\n")


@pytest.mark.parametrize("environment", ["tuned", "newest"])
def test_the_matrix_compiles_for_every_target(environment):
    lanes = [x for x in run_matrix.MATRIX["lanes"] if x["environment"] in (environment, "intel")]
    commands = [lane["commands"][0].split() for lane in lanes]
    full = [c[1:] for c in commands if c[0] == "ci.compile_kernels" and "--first" not in c]
    assert sorted(target for targets in full for target in targets) == sorted(TARGETS)


def test_the_matrix_executes_every_amd_target():
    commands = {command for lane in run_matrix.MATRIX["lanes"] for command in lane["commands"]}
    assert {f"ci.amd {x}" for x in TARGETS if TARGETS[x].vendor == "rocm"} <= commands


@pytest.mark.parametrize(("lanes", "status"), [([], 0), (["rocm"], 1)])
def test_a_lane_that_cannot_run_never_passes(monkeypatch, capsys, lanes, status):
    def prepare(*_):
        raise Unavailable("nothing here")

    monkeypatch.setattr(run_matrix, "prepare", prepare)
    monkeypatch.setattr("sys.argv", ["run_matrix", *lanes])
    assert run_matrix.main() == status
    table = capsys.readouterr().out
    assert "| rocm | executed | not run |" in table
    assert "passed" not in table


def test_the_demo_installs_only_what_accel_requires(monkeypatch, tmp_path, capsys):
    installs = []

    def run(arguments, **_):
        installs.extend([arguments[3:]] * (arguments[1:3] == ["-m", "pip"]))
        return subprocess.CompletedProcess(arguments, 0, str(tmp_path))

    def make(*flags):
        monkeypatch.setattr("sys.argv", ["environment", *flags, str(tmp_path / "venv")])
        installs.clear()
        environment.main()
        return installs

    monkeypatch.setattr(environment.subprocess, "run", run)
    assert make("--demo") == [["install", "numpy"], ["install", "--editable", "."]]
    assert "pip install --editable ." in capsys.readouterr().out
    assert ["install", "--editable", ".[test,lint,fronts]"] in make()
    assert make("--demo") == make() == []
