"""`accel.compat.sdpa` against torch's function: values, errors, and who serves each call."""

import contextlib
import importlib
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_earlier

import accel
from accel._platform.device import TARGETS
from accel.compat.sdpa import _routing, override, scaled_dot_product_attention
from tests.support.harness import DEVICE, assert_matches, randn

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@contextlib.contextmanager
def recording(backend=None):
    """Lists the calls that go to accel. With `backend`, all go there that accel can express."""
    calls, attend = [], _routing.attend
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_routing, "attend", lambda *x: calls.append(x[0]) or attend(*x))
        if backend:
            patch.setenv("ACCEL_BACKEND", backend)
        yield calls


@pytest.fixture
def served():
    with recording() as calls:
        yield calls


@pytest.fixture(params=["function", "override"])
def ours(request):
    if request.param == "function":
        yield scaled_dot_product_attention
    else:
        with override():
            yield imported_earlier


def exact(*tensors, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return imported_earlier(*tensors, **options)


def decode(dtype=torch.float32, keys=1024):
    return randn(2, 4, 1, 128, dtype=dtype), *randn(2, 2, 2, keys, 128, dtype=dtype)


def grouped(function, **options):
    return lambda *tensors: function(*tensors, enable_gqa=True, **options)


@st.composite
def good_calls(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    rank, enable_gqa = draw(st.integers(2, 5)), draw(st.booleans())
    enable_gqa &= rank > 2
    outer = [*draw(st.tuples(st.integers(1, 3), st.integers(1, 3))), 4][5 - rank :]
    queries, keys, dim, value_dim = (draw(st.sampled_from([1, 3, 8])) for _ in range(4))

    def broadcasting_to(sizes, fewest):
        kept = sizes[draw(st.integers(0, len(sizes) - fewest)) :]
        return [draw(st.sampled_from([size, size, 1])) for size in kept]

    q_outer, k_outer, v_outer = (broadcasting_to(outer, enable_gqa) for _ in range(3))
    if enable_gqa:
        q_outer[-1], k_outer[-1] = 4, draw(st.sampled_from([1, 2, 4]))
        v_outer[-1] = k_outer[-1]
    q, k = randn(*q_outer, queries, dim), randn(*k_outer, keys, dim)
    v = randn(*v_outer, value_dim, keys).mT
    options = {"enable_gqa": enable_gqa, "scale": draw(st.sampled_from([None, 0.3, -1.0, 0.0]))}

    kind = draw(st.sampled_from(["none", "causal", "boolean", "additive"]))
    if kind in ("none", "causal"):
        return [q, k, v], options | {"is_causal": kind == "causal"}
    scores = torch.broadcast_shapes(q_outer, [*k_outer[:-1], 1] if enable_gqa else k_outer)
    mask = randn(*broadcasting_to([*scores, queries, keys], 2))
    return [q, k, v, mask > 0 if kind == "boolean" else mask.where(mask > -1, -torch.inf)], options


@seeded
@given(good_calls(), st.sampled_from(["sdpa", "reference"]), st.booleans())
def test_values_and_gradients_are_torchs(call, backend, is_overridden):
    tensors, options = call
    leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    expected = exact(*tensors, **options)
    with recording(backend) as calls, override() if is_overridden else contextlib.nullcontext():
        function = imported_earlier if is_overridden else scaled_dot_product_attention
        out = function(*tensors, **options)
    assert len(calls) == 1
    d_out = torch.randn_like(expected)
    found, wanted = ([x, *torch.autograd.grad(x, leaves, d_out)] for x in (out, expected))
    torch.testing.assert_close(found, wanted, atol=5e-5, rtol=1e-4)


@settings(seeded, max_examples=60)
@given(good_calls())
def test_tangents_are_those_of_torchs_math(call):
    (*qkv, mask), options = [*call[0], None][:4], call[1]
    duals = tuple(x.contiguous() for x in qkv), tuple(map(torch.randn_like, qkv))
    expected = torch.func.jvp(lambda *x: exact(*x, mask, **options), *duals)
    with recording() as calls, override():
        found = torch.func.jvp(lambda *x: imported_earlier(*x, mask, **options), *duals)
    assert len(calls) == 1
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-4)


@st.composite
def spoilt_calls(draw):
    """A good call with one argument changed, so that it is often bad and sometimes empty."""
    tensors, options = draw(good_calls())
    which = draw(st.integers(0, len(tensors) - 1))
    x = tensors[which]
    axis = draw(st.integers(0, x.dim() - 1))
    changed = [torch.cat([x, x], axis), x.narrow(axis, 0, 0), x[None], x[0], x.double(), x.int()]
    tensors[which] = draw(st.sampled_from([*changed, x]))
    others = [{}, {}, {"is_causal": True}, {"enable_gqa": not options["enable_gqa"]}]
    return tensors, options | draw(st.sampled_from([*others, {"dropout_p": 1.0}]))


@pytest.mark.cpu_only  # A bad call can end a GPU's context.
@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch's own function crashes on some calls")
@settings(seeded, max_examples=300)
@given(spoilt_calls())
def test_a_call_fails_exactly_when_torchs_does(call):
    tensors, options = call
    try:
        expected = imported_earlier(*tensors, **options)
    except (RuntimeError, IndexError) as error:
        with recording("reference"), pytest.raises(type(error)):
            scaled_dot_product_attention(*tensors, **options)
    else:
        with recording("reference"):
            out = scaled_dot_product_attention(*tensors, **options)
        torch.testing.assert_close(out, expected, atol=5e-5, rtol=1e-4)


def test_accel_takes_a_decode_and_what_torch_would_not_fuse(ours, served):
    assert_matches(grouped(ours)(*(step := decode())), grouped(exact)(*step))
    with torch.inference_mode():
        assert_matches(ours(*(unfused := randn(3, 2, 512, 16))), exact(*unfused))
    assert len(served) == 2


@pytest.mark.parametrize("is_overridden", [False, True])
def test_torch_keeps_what_accel_would_serve_no_better(served, is_overridden):
    prompt, (q, k, v) = randn(3, 1, 2, 512, 16), decode()
    calls = [
        lambda f: f(*prompt, is_causal=True),
        lambda f: f(*prompt[..., :8, :]),
        lambda f: grouped(f)(*decode(torch.float16, keys=40)),
        lambda f: grouped(f)(*decode(keys=512)),
        lambda f: grouped(f)(*decode(torch.float64)),
        lambda f: grouped(f)(q.clone().requires_grad_(), k, v),
        lambda f: grouped(f, dropout_p=0.5)(q, k, v),
        lambda f: f(q[:, :2], k, v, causal_lower_right(1, 1024)),
        lambda f: torch.vmap(grouped(f))(q, k, v),
    ]

    def results(function):
        torch.manual_seed(1)
        with sdpa_kernel(SDPBackend.MATH):
            asked_for_math = grouped(function)(q, k, v)
        return [asked_for_math, *(call(function) for call in calls)]

    with override() if is_overridden else contextlib.nullcontext():
        found = results(imported_earlier if is_overridden else scaled_dot_product_attention)
    torch.testing.assert_close(found, results(imported_earlier), atol=0, rtol=0)
    assert not served


@pytest.mark.parametrize("has_tokens_outermost", [False, True])
def test_the_result_can_be_viewed_as_torchs_can(has_tokens_outermost):
    q = randn(2, 8, 4, 16).transpose(1, 2) if has_tokens_outermost else randn(2, 4, 8, 16)
    with recording("reference"):
        assert scaled_dot_product_attention(q, q, q).stride() == imported_earlier(q, q, q).stride()


@pytest.mark.parametrize("has_tangents", [False, True])
def test_autocast_casts_the_mask_too(ours, served, has_tangents):
    (q, k, v), mask = decode(), 100 + randn(1, 1024)
    expected = grouped(exact)(*(x.bfloat16().double() for x in (q, k, v, mask)))

    def run(x):
        return grouped(ours)(x, k.bfloat16(), v, mask)

    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = torch.func.jvp(run, (q,), (q,))[0] if has_tangents else run(q)
    assert (out.dtype, len(served)) == (torch.bfloat16, 1)
    assert_matches(out, expected)


def test_the_kernels_give_tangents_and_then_gradients(ours):
    q, k, v, d_q = randn(4, 1, 2, 8, 16)
    weight = q.new_ones(16, requires_grad=True)

    def results(function):
        out, d_out = torch.func.jvp(lambda x: function(x * weight, k, v), (q,), (d_q,))
        return out, d_out, *torch.autograd.grad((out * d_out.detach()).sum(), weight)

    with recording("triton") as calls:
        torch.testing.assert_close(results(ours), results(exact), atol=1e-4, rtol=1e-4)
    assert len(calls) == 1


@pytest.mark.usefixtures("forgetful")
def test_nested_transforms_have_tangents_and_a_gpu_warns_of_the_cost(ours, monkeypatch):
    monkeypatch.setattr(_routing, "describe", lambda device: TARGETS["sm90"])
    q, k, v = randn(3, 1, 1, 3, 8)
    mask = torch.ones(3, 3, dtype=torch.bool, device=DEVICE).tril(-1)

    def hessian(function):
        return torch.func.hessian(lambda x: function(x, k, v, mask).square().sum())(q)

    with pytest.warns(accel.FallbackWarning, match="math SDPA"):
        assert_matches(hessian(ours), hessian(exact))


@pytest.mark.parametrize("is_training", [False, True])
def test_torchs_layers_have_tangents(served, is_training):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(DEVICE).train(is_training)
    x, d_x = randn(2, 2, 5, 16)
    padding = torch.arange(5, device=DEVICE) >= torch.tensor([[5], [3]], device=DEVICE)

    def run(x):
        return model(x, src_key_padding_mask=padding)

    with torch.set_grad_enabled(is_training):
        plain = run(x)
        with override():
            assert torch.equal(run(x), plain)  # torch's fused path, which zeroes padding, stays.
            found = torch.func.jvp(run, (x,), (d_x,))
    assert len(served) == 2
    model.train()
    with sdpa_kernel(SDPBackend.MATH):
        expected = torch.func.jvp(run, (x,), (d_x,))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_last_override_to_exit_restores_torch(served):
    def state():
        kernels = torch._C._dispatch_dump("aten::scaled_dot_product_attention")
        return kernels, torch.backends.mha.get_fastpath_enabled, torch.compiler.config.cache_key_tag

    before, (first, second), step = state(), (override(), override()), decode()
    first.__enter__()
    with contextlib.suppress(KeyError), second:
        first.__exit__(None, None, None)
        thread = threading.Thread(target=grouped(imported_earlier), args=step)
        thread.start()
        thread.join()
        assert len(served) == 1
        raise KeyError
    grouped(imported_earlier)(*step)
    assert (len(served), state()) == (1, before)


def test_a_program_may_put_our_function_in_torchs_place(monkeypatch):
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", scaled_dot_product_attention)
    layer, x = nn.MultiheadAttention(16, 2, device=DEVICE), randn(5, 2, 16)
    with override(), recording("sdpa") as calls:
        assert_matches(layer(x, x, x, need_weights=False)[0].detach(), layer(x, x, x)[0].detach())
    assert len(calls) == 1


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def test_a_compiled_decode_is_accels_at_every_length(ours, served):
    run = compiled(grouped(ours), dynamic=True)
    assert_matches(run(*(step := decode())), grouped(exact)(*step))
    assert served
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches(run(*(step := decode(keys=40))), grouped(exact)(*step))


def test_a_compiled_call_has_gradients(ours):
    (k, v, d_out), q = randn(3, 1, 2, 8, 16), randn(1, 2, 8, 16).requires_grad_()
    outs = compiled(lambda x: ours(x, k, v))(q), exact(q, k, v)
    assert_matches(*(torch.autograd.grad(out, q, d_out)[0] for out in outs))


def test_torchs_layers_compile_under_the_override_and_after_it():
    layer, x = nn.MultiheadAttention(16, 2, device=DEVICE).requires_grad_(False), randn(5, 2, 16)

    def run(x):
        is_fast = torch.backends.mha.get_fastpath_enabled()
        return layer(x, x, x, need_weights=False)[0] * is_fast

    expected = run(x)
    importlib.import_module("torch._dynamo.trace_rules").clear_lru_cache()  # As in a new process.
    with override():
        assert_matches(compiled(run)(x), expected)
    assert_matches(compiled(run)(x), expected)


def by_jvp(function, q, d_q):
    return torch.func.jvp(function, (q,), (d_q,))[1]


def by_duals(function, q, d_q):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(q, d_q))).tangent


@pytest.mark.filterwarnings("ignore::accel.FallbackWarning")
@pytest.mark.parametrize("tangent", [by_jvp, by_duals])
def test_a_compiled_decode_keeps_its_tangents(ours, tangent):
    q, k, v = decode()
    d_q = torch.randn_like(q)
    found = compiled(tangent)(lambda x: grouped(ours)(x, k, v), q, d_q)
    assert_matches(found, tangent(lambda x: grouped(exact)(x, k, v), q, d_q))


def test_an_exported_graph_holds_nothing_of_accels():
    class Step(nn.Module):
        def forward(self, q, k, v):
            return imported_earlier(q, k, v, enable_gqa=True)

    with override():
        exported = torch.export.export(Step(), step := decode())
    assert "accel." not in exported.graph_module.code
    assert_matches(exported.module()(*step), grouped(exact)(*step))
