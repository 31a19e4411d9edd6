"""Which backend serves a call, and how that is made known."""

import gc
import warnings
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel._calls.attention import AttentionCall
from accel._calls.validate import validate
from accel._platform.device import TARGETS, describe
from accel.op_builder.attention.dispatch import ATTENTION, TRITON
from tests.support import oracle
from tests.support.harness import (
    BACKENDS,
    DEVICE,
    assert_matches,
    ints,
    limit_tiles,
    python,
    qkv,
    randn,
)

pytestmark = pytest.mark.usefixtures("forgetful")


@pytest.fixture
def old_card(monkeypatch):
    card = replace(TARGETS["sm80"], arch="sm75", name="Tesla T4")
    monkeypatch.setattr("accel.op_builder.attention.dispatch.describe", lambda _: card)


def test_explain_accounts_for_every_backend():
    plan = accel.explain(*qkv(), backend="triton")
    assert plan.backend == "triton"
    assert set(plan.rejected) == {"native", "ipex", "sdpa", "reference"}
    assert plan.rejected["sdpa"] == ["triton was requested"]
    assert f"{plan.tiles.block_m}x{plan.tiles.block_n}" in str(plan)
    assert "estimated" in str(plan)


def test_cpu_tensors_go_to_a_fused_kernel_in_silence(monkeypatch):
    monkeypatch.setenv("ACCEL_STRICT", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("error", accel.FallbackWarning)
        plans = [accel.explain(*(x.cpu() for x in qkv(queries=n))) for n in (1, 20)]
    assert [x.backend for x in plans] == ["native", "ipex" if "ipex" in BACKENDS else "sdpa"]


def test_a_fall_back_on_a_gpu_warns_once_with_its_cause(old_card):
    with pytest.warns(accel.FallbackWarning, match="needs sm80 or newer.* sm75") as caught:
        outs = [(accel.attention(*x), x) for x in (qkv(keys=5), qkv(keys=6))]
    assert len(caught) == 1
    for out, tensors in outs:
        assert_matches(out, oracle.attention(*tensors)[0])


@pytest.mark.parametrize("value", ["1", "true", " ON "])
def test_strict_mode_raises_instead(old_card, monkeypatch, value):
    with pytest.warns(accel.FallbackWarning):
        accel.attention(*qkv())
    monkeypatch.setenv("ACCEL_STRICT", value)
    with pytest.raises(accel.BackendError, match=r"ACCEL_STRICT.*sm75"):
        accel.attention(*qkv())
    assert accel.explain(*qkv(), backend="sdpa").backend == "sdpa"


def test_a_kernel_that_cannot_be_built_falls_back(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("accel.op_builder.attention.dispatch.describe", lambda _: TARGETS["sm90"])
    monkeypatch.setattr("accel.kernels.runtime.kernel.Kernel.fits", fail)
    with pytest.warns(accel.FallbackWarning, match="Failed to find C compiler.*Python's headers"):
        assert accel.explain(*qkv()).backend == "sdpa"
    with pytest.raises(accel.BackendError, match="Failed to find C compiler"):
        accel.attention(*qkv(), backend="triton")


@pytest.mark.parametrize(
    ("stub", "reason"),
    [
        ("raise ModuleNotFoundError('gone', name='triton')", "Triton is not installed"),
        ("raise OSError('libtriton.so is missing')", "OSError: libtriton.so is missing"),
        ("__version__ = '3.2.0'", "needs Triton 3.4 or newer, found 3.2.0"),
        ("__version__ = '9.0.0'", "Triton could not be imported"),
    ],
)
def test_a_missing_or_broken_triton_leaves_the_fall_back(tmp_path, stub, reason):
    (tmp_path / "triton.py").write_text(stub)
    done = python(
        """
        import sys, torch, accel
        from accel._platform.device import TARGETS
        sys.path.insert(0, sys.argv[1])
        accel.op_builder.attention.dispatch.describe = lambda _: TARGETS["sm90"]
        x = torch.ones(1, 2, 1, 8)
        assert torch.equal(accel.attention(x, x, x), x)
        """,
        tmp_path,
    )
    assert done.stderr.count("FallbackWarning: ") == 1
    assert reason in done.stderr


def test_the_environment_chooses_a_backend_and_the_argument_overrules_it(monkeypatch):
    tensors = qkv()
    assert accel.explain(*tensors).backend != "reference"
    monkeypatch.setenv("ACCEL_BACKEND", "Reference")
    assert accel.explain(*tensors).backend == "reference"
    assert accel.explain(*tensors, backend="sdpa").backend == "sdpa"


@pytest.mark.parametrize(
    ("variable", "choices"),
    [("ACCEL_BACKEND", "triton, native, ipex"), ("ACCEL_STRICT", "1, true")],
)
def test_a_misspelt_variable_raises(monkeypatch, variable, choices):
    monkeypatch.setenv(variable, "tru")
    with pytest.raises(ValueError, match=f"{variable}: expected one of {choices}.*got 'tru'"):
        accel.attention(*qkv())


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ({"dim": 520}, {}, "head sizes over 576, or 512 for V"),
        ({"dtype": torch.float64}, {}, "torch.float64"),
        ({}, {"dropout_p": 0.5, "num_splits": 2}, "dropout_p with num_splits"),
    ],
)
def test_a_forced_backend_refuses_with_its_reasons(shape, options, reason):
    with pytest.raises(accel.BackendError, match=f"(?s)'triton' cannot serve.*{reason}"):
        accel.attention(*qkv(**shape), **options, backend="triton")


@pytest.mark.cpu_only
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(accel.BackendError, match="interpreter miscomputes bfloat16"):
        accel.attention(*qkv(dtype=torch.bfloat16), backend="triton")


def test_a_new_option_is_refused_until_a_backend_declares_it():
    spec = replace(validate(AttentionCall(*qkv())), features=("telepathy",))
    assert TRITON.why_not(spec, describe(DEVICE)) == ["does not support telepathy"]
    assert all(backend.why_not(spec, describe(DEVICE)) for backend in ATTENTION.backends.values())


def test_a_plan_serves_only_the_layout_that_it_was_made_for(triton):
    q, k, v = qkv(queries=2)
    codes = k.to(torch.float8_e4m3fn)
    shifted = randn(k.numel() + 1)[1:].view(k.shape)
    calls = [
        ((q, k, v), {}),
        ((q, shifted, v), {}),
        ((q, k, v.transpose(1, 2).contiguous().transpose(1, 2)), {}),
        ((q, k[:, :9], v[:, :9]), {}),
        ((q.half(), k.half(), v.half()), {}),
        ((q, k, v), {"kv_lens": ints([3, 9])}),
        ((q, k, v), {"kv_starts": ints([3, 9])}),
        ((q, k, v), {"kv_starts": ints([3, 9], torch.int64)}),
        ((q, k, v), {"window": [3, 0]}),
        ((q, k, v), {"window": [4, 0]}),
        ((q, k, k), {}),
        ((q, codes, v), {}),
        ((q, accel.QuantizedKV(codes, 2.0), v), {}),
        ((q, k, accel.QuantizedKV(codes, 2.0)), {}),
        ((q, accel.QuantizedKV(codes, randn(2, 40, 2).abs()), v), {}),
    ]
    plans = [accel.explain(*tensors, **options, backend="triton") for tensors, options in calls]
    assert len(set(map(id, plans))) == len(calls)
    for (tensors, options), plan in zip(calls, plans, strict=True):
        assert accel.explain(*tensors, **options, backend="triton") is plan
        assert_matches(triton(*tensors, **options), oracle.attention(*tensors, **options)[0])


def test_a_repeated_call_takes_the_short_cut(monkeypatch):
    plan = accel.explain(*qkv(), kv_lens=ints([3, 9]))
    monkeypatch.setattr(ATTENTION._plans, "_plans", {})
    assert accel.explain(*qkv(), kv_lens=ints([4, 4])) is plan


def test_a_plan_keeps_no_tensor_alive(each):
    q, k, v = qkv()
    each(q, k, v)
    cache = weakref.ref(k)
    del k
    gc.collect()
    assert cache() is None


class Largest(TorchDispatchMode):
    """The most elements in any new tensor, and the shapes that reach a fused kernel."""

    def __init__(self):
        super().__init__()
        self.elements, self.fused = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not op.is_view:
            self.elements = max(self.elements, result.numel())
        if "scaled_dot_product" in str(op):
            self.fused.append((args[0].shape, args[1].shape))
        return result


@pytest.mark.parametrize("backend", ["sdpa", "reference"])
def test_fall_backs_work_in_bounded_blocks(backend, monkeypatch):
    limit_tiles(monkeypatch, scores=1 << 16, fewest_queries=128)
    monkeypatch.setattr("accel.kernels.fallback.tiles._CACHE_ELEMENTS", 1 << 14)
    q, k, v = qkv(batch=3, queries=400, keys=400, heads=8, dim=8)
    options = {"bias": randn(400, 400) > -1, "causal": True, "kv_lens": ints([400, 400, 9])}
    with Largest() as largest:
        out = accel.attention(q, k, v, **options, backend=backend)
    assert largest.elements <= q.numel() < 8 * 400 * 400 // 10
    assert_matches(out, oracle.attention(q, k, v, **options)[0])


def test_sdpa_on_a_cpu_folds_heads_and_reads_only_live_keys():
    q, k, v = (x.cpu() for x in qkv(keys=8192, heads=8))
    with Largest() as largest:
        accel.attention(q, k, v, kv_lens=torch.tensor([100, 100]), backend="sdpa")
    assert largest.fused == [((2, 2, 4, 16), (2, 2, 100, 16))]


@pytest.mark.cpu_only
@pytest.mark.parametrize("options", [{}, {"causal": True, "scale": -0.5}, {"scale": 0.0}])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 1, 0, 3)])
def test_a_plain_decode_step_on_a_cpu_is_one_fused_call(order, options):
    q, k, v = (x.permute(order).contiguous().permute(order) for x in qkv(heads=8))
    with Largest() as largest:
        out = accel.attention(q, k, v, **options, backend="sdpa")
    assert largest.fused == [((2, 2, 4, 16), (2, 2, 40, 16))]
    assert out.is_contiguous()
    assert_matches(out, oracle.attention(q, k, v, **options)[0])


@pytest.mark.parametrize("queries", [1, 2, 128])
def test_heads_that_overlap_in_memory_are_read_rightly(each, queries):
    q, k, v = (randn(2, n, 11).unfold(2, 8, 1) for n in (queries, 5, 5))
    each.check(q, k, v)
    each.check(q, k[:, :, :1], v[:, :, :1])


@pytest.mark.filterwarnings("ignore::accel.FallbackWarning")
def test_a_lazily_negated_tensor_is_not_read_as_it_lies():
    q, k, v = qkv()
    negated = torch.complex(q, -q).conj().imag
    assert_matches(accel.attention(negated, k, v), oracle.attention(q, k, v)[0])
    with pytest.raises(accel.BackendError, match="lazy tensors"):
        accel.attention(negated, k, v, backend="triton")


@pytest.mark.cpu_only
def test_an_interrupted_interpreter_leaves_no_counter_behind(triton, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    tensors, advance = qkv(batch=1, keys=600), InterpreterBuilder.set_grid_idx

    def interrupt(builder, program, *rest):
        if program == 5:
            raise KeyboardInterrupt
        advance(builder, program, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(InterpreterBuilder, "set_grid_idx", interrupt)
        with pytest.raises(KeyboardInterrupt):
            triton(*tensors, num_splits=4)
    triton.check(*qkv(batch=1, keys=600), num_splits=4)
