"""Plug-ins: the example package, installed for real, and made-up ones that are broken."""

import importlib.metadata
import json
import re
import shutil
import sys
import textwrap

import pytest
import torch

import accel
from accel._cli import main
from accel._platform.device import TARGETS
from accel._platform.vendors import ACCELERATORS
from accel.op_builder.registry import BUILT_IN, OP_BUILDERS
from tests.support.harness import ROOT, command, python

EXAMPLE = ROOT / "examples/plugin"


def test_pyproject_declares_the_built_in_builders():
    text = (ROOT / "pyproject.toml").read_text()
    table = text.partition('[project.entry-points."accel.op_builders"]')[2].partition("\n[")[0]
    assert dict(re.findall(r'^(\w+) = "(.*)"$', table, re.MULTILINE)) == BUILT_IN


def test_the_example_needs_no_private_name():
    source = "".join(path.read_text() for path in EXAMPLE.glob("accel_example/*.py"))
    assert set(re.findall(r"\baccel\.(\w+)", source)) <= set(accel.__all__)
    hooks = {name for base in (accel.OpBuilder, accel.Accelerator) for name in vars(base)}
    assert not hooks & set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", source))


# The example


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    shutil.copytree(EXAMPLE, folder / "source")
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    command("-m", "pip", "install", *offline, "--target", folder / "site", folder / "source")
    return folder / "site"


# Python puts the working directory on the path, so that is where these runs find the package.
def test_the_example_op(site, tmp_path):
    built = python(
        """
        import sys, torch, accel
        from accel._cli import main

        x = torch.ones(1, 2, 2, 16)
        accel.attention(x, x, x)
        assert not {"accel_example", "triton"} & set(sys.modules)
        op = accel.get_accelerator("cpu").create_op_builder("SoftsignBuilder").load()
        assert op.softsign(torch.tensor([-1.0, 3.0])).tolist() == [-0.5, 0.75]
        assert main(["build", "--jobs", "1"]) == 0
        """,
        env={
            "ACCEL_BUILD_SOFTSIGN": 1,
            "ACCEL_TARGETS": "sm80",
            "TRITON_CACHE_DIR": tmp_path,
            "TRITON_INTERPRET": None,
        },
        cwd=site,
    )
    assert "Compiled 2 of 2 kernels for sm80" in built.stdout
    assert len(list(tmp_path.rglob("_softsign.cubin"))) == 2
    checked = command("-m", "accel", "selftest", "softsign", cwd=site).stdout
    assert "| softsign: relative error | limit | triton | reference |" in checked
    assert checked.endswith("4 passed, 0 failed\n")


@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot define a device type in Python",
)
@pytest.mark.cpu_only  # Torch allows one kind of accelerator in a backward pass.
def test_the_example_vendor(site):
    done = python(
        """
        import os, warnings, pytest, torch, accel
        from accel._cli import main

        assert accel.get_accelerator().name == "cpu"
        with pytest.raises(ValueError, match="torch sees 0 toy devices"):
            accel.get_accelerator("toy")
        os.environ["TOY_VISIBLE_DEVICES"] = "0"
        toy = accel.get_accelerator()
        assert type(toy).__name__ == "ToyAccelerator" and toy is accel.get_accelerator("toy")

        q = torch.randn(2, 3, 4, 16)
        x = q.to(toy.device())
        assert accel.get_accelerator(x.device).on_accelerator(x)
        with pytest.warns(accel.FallbackWarning, match="sdpa backend on Toy NPU"):
            out = accel.attention(x, x, x, causal=True)
        assert out.device.type == "toy"
        torch.testing.assert_close(out.cpu(), accel.attention(q, q, q, causal=True))

        assert main(["report"]) == main(["build"]) == 0
        assert main(["selftest", "flash_attn", "kv_cache", "softsign"]) == 0
        assert main(["build", "kv_cache"]) == 2
        os.environ.update(ACCEL_STRICT="1", ACCEL_ACCELERATOR="toy")
        assert main(["report"]) == 0
        with pytest.raises(accel.BackendError, match="this device is toy"):
            accel.attention(x, x, x)
        """,
        env={"TOY_VISIBLE_DEVICES": None},
        cwd=site,
    )
    for text in (
        "toy (torch sees 1 toy device)",
        "toy (chosen by ACCEL_ACCELERATOR)",
        "toy of accel-example, accel_example.toy:ToyAccelerator",
        "cannot compile splitk_attn for Toy NPU (toy1): accel uses Triton only on",
    ):
        assert text in done.stdout


# Made-up plug-ins, in this process

OP = """
import accel
class Builder(accel.OpBuilder):
    NAME = "mine"
    def create(self): return "the op"
"""
VENDOR = """
import accel
class Builder(accel.Accelerator):
    def device_count(self): raise OSError("no driver")
"""


@pytest.fixture
def install(tmp_path, monkeypatch, forgetful):
    """Lays out a distribution as pip would."""
    modules = []

    def forget():
        for group in (OP_BUILDERS, ACCELERATORS):
            vars(group).pop("plugins", None)

    def install(source, name="mine", group="accel.op_builders", owner="made-up", kind="Builder"):
        module = f"made_up_{len(modules)}"
        modules.append(module)
        (tmp_path / f"{module}.py").write_text(textwrap.dedent(source))
        info = tmp_path / f"{owner.replace('-', '_')}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {owner}\nVersion: 1\n")
        entry = f"{name} = {module}:{kind}" if name else "no equals sign"
        (info / "entry_points.txt").write_text(f"[{group}]\n{entry}\n")
        monkeypatch.syspath_prepend(tmp_path)
        importlib.metadata.MetadataPathFinder().invalidate_caches()
        forget()

    # These two take a second each.
    monkeypatch.setattr("accel._platform.cpu.brand", lambda: "A CPU")
    monkeypatch.setattr("accel._cli.report.versions", dict)
    yield install
    forget()
    for module in modules:
        sys.modules.pop(module, None)


def report(capsys):
    capsys.readouterr()
    assert main(["report", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert set(BUILT_IN) <= set(found["ops"])
    return found


def error_of(capsys, owner="made-up"):
    (plugin,) = [x for x in report(capsys)["plugins"] if x["distribution"] == owner]
    return plugin["error"]


def create(name):
    return accel.get_accelerator().create_op_builder(name)


def test_a_minimal_builder(install, capsys, monkeypatch):
    install(OP + "print('A banner')")
    monkeypatch.setenv("ACCEL_BUILD_MINE", "1")
    op = report(capsys)["ops"]["mine"]
    assert (op["distribution"], op["compatible"], op["build_ahead"]) == ("made-up", True, True)
    assert create("mine").load() == create("Builder").load() == "the op"
    assert main(["build", "mine", "--targets", "sm80"]) == 0
    assert main(["build", "mine", "--targets", "sm80", "--heads", "4"]) == 2
    assert "mine is not built for a model's shape" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent_sdk", "ModuleNotFoundError: No module named 'absent_sdk'"),
        ("raise SystemExit('no licence')", "SystemExit: no licence"),
        ("def (", "SyntaxError"),
        ("", "has no attribute 'Builder'"),
        ("Builder = 3", "expected a subclass of accel.OpBuilder, got 3"),
        (OP.replace("create", "make"), "does not define create"),
        (OP.replace('"mine"', '"other"'), "expected the entry point's name 'mine', got 'other'"),
    ],
)
def test_an_op_that_cannot_be_imported(install, capsys, monkeypatch, source, cause):
    install(source)
    install(
        OP.replace("mine", "good").replace("class Builder", "class Good"),
        "good",
        owner="good",
        kind="Good",
    )
    assert cause in error_of(capsys)
    assert create("good").load() == "the op"
    for name in ("mine", "Builder"):
        with pytest.raises(ValueError, match=f"of made-up is broken: .*{re.escape(cause)}"):
            create(name)
    assert main(["report"]) == 0
    assert "mine of made-up, BROKEN: " in capsys.readouterr().out
    assert main(["build", "mine"]) == main(["selftest", "mine"]) == 2
    monkeypatch.setenv("ACCEL_BUILD_GOOD", "1")
    assert main(["build", "--targets", "sm80"]) == 0
    assert capsys.readouterr().err.count(cause) == 3


@pytest.mark.parametrize("hook", ["__init__", "create", "backends", "jobs", "checks"])
def test_a_hook_that_raises(install, capsys, monkeypatch, hook):
    install(OP + f"    def {hook}(self, *_): raise SystemExit('oops')")
    assert "raised SystemExit: oops" in error_of(capsys)
    monkeypatch.setenv("ACCEL_BUILD_MINE", "1")
    monkeypatch.setattr(OP_BUILDERS, "plugins", OP_BUILDERS.plugins[len(BUILT_IN) :])
    assert main(["build", "--targets", "sm80"]) == main(["selftest"]) == 0
    assert ("oops" in "".join(capsys.readouterr())) == (hook != "create")


@pytest.mark.parametrize(
    ("clash", "owner"),
    [
        ({"name": "kv_cache"}, "accel-hal"),
        ({"name": "x", "kind": "KVCacheBuilder"}, "accel-hal"),
        ({}, "first"),
    ],
)
def test_the_first_to_a_name_keeps_it(install, capsys, clash, owner):
    install("raise SystemExit", **clash)
    install(OP, owner="first")
    assert error_of(capsys).endswith(f"belongs to {owner}")
    assert type(create("kv_cache")) is type(create("KVCacheBuilder")) is accel.KVCacheBuilder
    assert create("mine").load() == "the op"


def test_stale_and_malformed_metadata(install, capsys):
    install("", "removed", owner="accel-hal")
    install("", name=None)
    assert "removed" not in json.dumps(report(capsys))
    assert "entry points cannot be read" in error_of(capsys)


def test_a_module_may_use_accel_while_it_is_imported(install):
    early = (
        "import accel\ntry: accel.get_accelerator().get_op_builder('mine')\nexcept ValueError: 0"
    )
    install(early + OP)
    importlib.import_module("made_up_0")
    assert create("mine").load() == "the op"


def test_bad_jobs_spare_other_distributions(install, capsys):
    jobs = "[accel.Job('closure', lambda device: None), accel.Job('crash', crash)]"
    install(OP + f"    def jobs(self): return {jobs}\ndef crash(_): __import__('os')._exit(1)")
    good = OP.replace("mine", "good").replace("class Builder", "class Good")
    good += "    def jobs(self): return [accel.Job('fine', str)]"
    install(good, "good", owner="good", kind="Good")
    assert main(["build", "mine", "good", "--targets", "sm80", "--jobs", "1"]) == 1
    out, err = capsys.readouterr()
    assert "closure: the job cannot be sent to another process" in err
    assert "crash: a compiler process died" in err
    assert "Compiled 1 of 3" in out


def test_choosing_a_backend(install, monkeypatch):
    install(OP + "    def backends(self): return {'triton': ['too old'], 'reference': []}")
    builder = accel.get_accelerator().get_op_builder("mine")(TARGETS["sm80"])
    with pytest.warns(accel.FallbackWarning, match="too old"):
        assert builder.choose_backend() == "reference"
    for variable, value, message in [
        ("ACCEL_STRICT", "1", "ACCEL_STRICT is set"),
        ("ACCEL_BACKEND", "triton", "triton: too old"),
        ("ACCEL_BACKEND", "sdpa", "mine has only triton, reference"),
    ]:
        monkeypatch.setenv(variable, value)
        with pytest.raises(accel.BackendError, match=message):
            builder.choose_backend()
    assert builder.choose_backend("reference") == "reference"


@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        ("raise SystemExit(3)", "npu", "SystemExit: 3"),
        (OP, "npu", "expected a subclass of accel.Accelerator"),
        (VENDOR, "npu", "torch has no device type 'npu'"),
        (VENDOR, "mtia", "device_count raised OSError: no driver"),
    ],
)
def test_a_broken_vendor(install, capsys, monkeypatch, source, name, cause):
    usual = accel.get_accelerator()
    install(source, name, "accel.accelerators")
    assert accel.get_accelerator() is usual
    assert cause in error_of(capsys)
    with pytest.raises(ValueError, match=cause):
        accel.get_accelerator(name)
    monkeypatch.setenv("ACCEL_ACCELERATOR", name)
    with pytest.raises(ValueError, match=cause):
        accel.get_accelerator()


def test_a_vendor_cannot_replace_a_built_in_one(install, capsys):
    install(VENDOR, "cpu", "accel.accelerators")
    assert error_of(capsys) == "the name 'cpu' belongs to accel-hal"
    assert accel.get_accelerator("cpu").device_count() == 1


@pytest.mark.cpu_only
def test_a_detected_vendor_that_cannot_describe_itself(install, capsys):
    source = VENDOR.replace("device_count", "describe") + "    def device_count(self): return 1"
    install(source, "mtia", "accel.accelerators")
    assert error_of(capsys) == "describe raised OSError: no driver"
    assert accel.get_accelerator("cpu").create_op_builder("kv_cache").is_compatible()
