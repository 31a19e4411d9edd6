"""The folders: their size, the order of their imports, and the rules that one file holds."""

import ast
import collections
import importlib.util
import re

from accel._platform.device import TARGETS
from accel._platform.vendors import GPU_VENDORS
from accel._quant.formats import FORMATS
from tests.support.harness import ROOT
from tests.support.project import package_files

# A folder imports only itself and folders on earlier lines.
LAYERS = """
    _common _platform
    _quant _tuning
    _calls
    _samples
    kernels.common kernels.runtime
    kernels.quant kernels.native kernels.fallback
    kernels.attention kernels.append kernels.matmul
    kernels.splitk kernels.flash kernels.hopper
    op_builder.common
    op_builder.builder op_builder.attention.backends
    op_builder.registry op_builder.attention op_builder.kv_cache
    op_builder.splitk_attn op_builder.flash_attn op_builder.scaled_matmul _accelerators
    _api
    distributed
    __init__
    compat _cli
    __main__
"""
RANKS = {name: rank for rank, line in enumerate(LAYERS.splitlines()) for name in line.split()}
SOURCES = {
    name.removesuffix(".py").replace("/", "."): ast.parse(path.read_text())
    for name, path in package_files().items()
    if path.suffix == ".py" and name != "accel/op_builder/__init__.py"
}


def imports_of(module, tree):
    """The absolute name of everything that is imported."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (f"{alias.name}.__init__" for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(source, module.rpartition(".")[0])
            yield from (f"{source}.{alias.name}" for alias in node.names)


def folder_of(name):
    folders = [folder for folder in RANKS if f"{name}.".startswith(f"accel.{folder}.")]
    return max(folders, key=len)


def test_each_folder_imports_only_earlier_layers():
    for module, tree in SOURCES.items():
        own = folder_of(module)
        used = {folder_of(x) for x in imports_of(module, tree) if x.startswith("accel.")}
        assert {x for x in used - {own} if RANKS[x] >= RANKS[own]} == set(), module
        if "_samples" in used:
            tooling = (
                r"accel\.(_samples|_cli|op_builder\.(builder|\w+\.(__init__|\w*jobs|checks|tune)))"
            )
            assert re.match(tooling, module), f"{module} is on the call path"


def test_the_linked_folders_import_themselves_relatively():
    for module, tree in SOURCES.items():
        top = ".".join(module.split(".")[:2])
        if top in ("accel.kernels", "accel.op_builder"):
            absolute = [x for x in ast.walk(tree) if isinstance(x, ast.ImportFrom) and not x.level]
            assert not [x.module for x in absolute if x.module.startswith(top)], module


def test_no_folder_holds_more_than_sixteen_python_files():
    others = [x for name in ("benchmarks", "ci", "tests") for x in (ROOT / name).rglob("*.py")]
    paths = [x for x in (*package_files().values(), *others) if x.suffix == ".py"]
    counts = collections.Counter(path.parent for path in paths)
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def test_no_test_imports_a_test():
    for path in (ROOT / "tests").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        imported = imports_of(module, ast.parse(path.read_text()))
        assert not [name for name in imported if ".test_" in name], module


def compared_strings(tree):
    """The strings that code tests for: in a comparison, a prefix test, or a dict's keys."""
    for node in ast.walk(tree):
        tested = getattr(node, "keys", []) if isinstance(node, ast.Dict) else []
        if isinstance(node, ast.Compare):
            tested = [node]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "startswith":
            tested = node.args
        for part in (x for each in filter(None, tested) for x in ast.walk(each)):
            if isinstance(part, ast.Constant) and isinstance(part.value, str):
                yield part.value


def modules_that_compare(names):
    return {module for module, tree in SOURCES.items() if set(compared_strings(tree)) & set(names)}


def test_only_a_vendors_own_file_tests_for_its_names():
    found = modules_that_compare([*GPU_VENDORS, *TARGETS, "sm", "gfx9", "gfx12"])
    own = {type(vendor).__module__ for vendor in GPU_VENDORS.values()}
    # These two ask about torch.cuda's graphs and IPEX's version, which no new vendor changes.
    assert found == own | {"accel._samples.timing", "accel.op_builder.common.ipex_support"}


def test_only_the_formats_and_their_decoders_test_for_a_formats_name():
    found = modules_that_compare(FORMATS) - {"accel._cli.report"}  # Its JSON has a key "fp8".
    assert found == {"accel._quant.formats", "accel.kernels.quant.decoders"}
