"""Packaging, layering, and the documents that describe the code."""

import ast
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

import accel
from accel._device import TARGETS
from ci import run_matrix
from ci.environment import Unavailable
from tests.harness import ROOT, command, python

PIP = ["-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def package_files():
    folders = {"accel": "accel", "kernels": "accel/kernels", "op_builder": "accel/op_builder"}
    return {
        f"{package}/{path.relative_to(ROOT / folder)}": path
        for folder, package in folders.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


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


LAYERS = [
    ("_plugins", "_vendors"),
    ("_checks", "_device", "_env", "_context", "_detect", "_formats", "_codec", "_records"),
    ("_quantized", "_allocate", "_sample_caches", "_mx"),
    ("_problem", "_validate", "_append", "_product", "_workload", "_timing"),
    ("_tuning",),
    ("kernels",),
    ("op_builder",),
    ("_accelerator", "_cpu", "_get_accelerator"),
    ("_functional", "_kv_cache", "_matmul"),
    ("distributed",),
    ("__init__",),
    ("compat", "_cli", "__main__"),
]


def test_imports_point_one_way():
    rank = {name: rank for rank, names in enumerate(LAYERS) for name in names}
    for name, path in package_files().items():
        if path.suffix != ".py":
            continue
        imported = []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported += [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Import):
                imported += [f"{alias.name}.__init__" for alias in node.names]
        layers = {module.split(".")[1] for module in imported if module.startswith("accel.")}
        own = rank[name.split("/")[1].removesuffix(".py")]
        assert all(rank[layer] <= own for layer in layers), name


def test_the_public_surface_is_deliberate():
    public = {name for name in vars(accel) if not name.startswith("_")}
    assert public - {"compat"} == {*accel.__all__, "kernels", "op_builder"}


def test_every_variable_is_documented():
    variables = set(re.findall(r'"((?:ACCEL|DS)_\w+)"', (ROOT / "accel/_env.py").read_text()))
    assert len(variables) >= 8
    page = (ROOT / "docs/configuration.md").read_text()
    assert {name for name in variables if f"`{name}`" not in page} == set()


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{x}.md" for x in ("kv-cache", "training", "matmul", "xformers", "flash-attn")),
    ],
)
def test_a_pages_first_example_runs(page):
    example = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    assert python(example + "print(bool(out.isfinite().all()))").stdout.endswith("True\n")


def test_the_matrix_compiles_for_every_target():
    commands = [lane["commands"][0].split() for lane in run_matrix.MATRIX["lanes"]]
    full = [c[1:] for c in commands if c[0] == "ci.compile_kernels" and "--first" not in c]
    assert sorted(target for targets in full for target in targets) == sorted(TARGETS)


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
