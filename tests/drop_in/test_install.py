"""`accel.compat.install()`: the names that it makes importable, and what it refuses."""

import importlib
import importlib.metadata
import importlib.util
import sys
import types
import warnings

import pytest

import accel.compat
from accel.compat import flash_attn as flash_front
from accel.compat import xformers as xformers_front
from accel.compat._aliases import finder
from tests.support.harness import python


@pytest.fixture
def install(unimported, monkeypatch):
    """`install`, less the override, which would outlast the test."""
    monkeypatch.setattr(accel.compat, "_hold_for_good", lambda: None)
    return accel.compat.install


@pytest.mark.usefixtures("aliases")
def test_every_alias_imports_and_has_what_it_lists():
    for name in finder._SOURCES:
        module = importlib.import_module(name)
        assert module.__all__
        assert all(hasattr(module, x) for x in module.__all__)


@pytest.mark.usefixtures("aliases")
def test_each_way_of_importing_gives_the_fronts():
    import flash_attn
    import xformers
    from flash_attn.flash_attn_interface import flash_attn_func
    from xformers.ops import fmha, memory_efficient_attention
    from xformers.ops.fmha.attn_bias import BlockDiagonalCausalMask

    assert flash_attn.flash_attn_func is flash_attn_func is flash_front.flash_attn_func
    assert memory_efficient_attention is xformers_front.memory_efficient_attention
    assert BlockDiagonalCausalMask is xformers_front.attn_bias.BlockDiagonalCausalMask
    assert xformers.ops.fmha is fmha is sys.modules["xformers.ops.fmha"]
    assert fmha.triton_splitk.FwOp is xformers_front.triton_splitk.FwOp
    assert fmha._memory_efficient_attention_forward.__module__.startswith("accel.")


@pytest.mark.usefixtures("aliases")
@pytest.mark.parametrize(
    ("module", "distribution"),
    [
        ("flash_attn", "flash-attn"),
        ("flash_attn_interface", "flash-attn-3"),
        ("xformers", "xformers"),
    ],
)
def test_the_metadata_tells_an_alias_from_the_original(module, distribution):
    version = importlib.metadata.version(distribution)
    assert version == importlib.import_module(module).__version__
    assert version.endswith("+accel")
    listed = next(importlib.metadata.distributions(name=distribution)).read_text("top_level.txt")
    assert module in listed.split()


@pytest.mark.usefixtures("aliases")
@pytest.mark.parametrize(
    ("statement", "error", "offered"),
    [
        ("from flash_attn import missing", ImportError, "flash_attn_varlen_func"),
        ("import flash_attn.modules.mha", ImportError, "bert_padding"),
        ("from flash_attn.layers.rotary import missing", ImportError, "apply_rotary_emb"),
        ("from xformers.components import attention", ImportError, "ops"),
        ("import xformers.ops; xformers.ops.sparsify24", AttributeError, "SwiGLU"),
    ],
)
def test_a_missing_name_says_who_stands_in_and_what_it_offers(statement, error, offered):
    with pytest.raises(error, match=f"accel stands in for .* offers: .*{offered}"):
        exec(statement, {})


@pytest.mark.usefixtures("aliases")
def test_a_program_may_probe_for_a_missing_name():
    assert importlib.util.find_spec("flash_attn.cute") is None
    assert not hasattr(importlib.import_module("xformers.ops"), "missing")


def test_a_real_package_is_replaced_with_one_warning(install, tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("raise OSError('built for another card')")
    monkeypatch.syspath_prepend(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        install()
        install()
    (notice,) = caught
    assert "replacing the installed flash_attn" in str(notice.message)
    assert importlib.import_module("flash_attn").flash_attn_func is flash_front.flash_attn_func
    assert sys.meta_path.count(finder._FINDER) == 1


def test_an_imported_package_is_refused(install):
    sys.modules["xformers"] = types.ModuleType("xformers")
    with pytest.raises(RuntimeError, match="already imported: xformers"):
        install()
    assert finder._FINDER not in sys.meta_path


def test_only_install_changes_the_process_and_for_good():
    python("""
        import sys, torch
        def state():
            return sys.meta_path[:], torch._C._dispatch_dump("aten::scaled_dot_product_attention")
        before = state()
        import accel.compat, accel.compat.flash_attn, accel.compat.xformers
        assert state() == before and "triton" not in sys.modules

        accel.compat.install()
        accel.compat.install()
        with accel.compat.sdpa.override():
            pass
        x, attend = torch.ones(1, 1, 4, 16), torch.nn.functional.scaled_dot_product_attention
        assert torch.allclose(torch.func.jvp(lambda v: attend(x, x, v), (x,), (x,))[1], x)
    """)
