"""What is particular to the C++ kernels. The suites for every backend hold the rest."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import accel
from accel.op_builder.attention.dispatch import Dispatcher
from accel.op_builder.attention.op import HEADS_FIRST, attend_view
from tests.support import oracle
from tests.support.caches import KINDS, OWN, in_kind, same_bits
from tests.support.harness import Harness, assert_matches, ints, python, qkv, randn
from tests.support.steps import check_step, step

pytestmark = [pytest.mark.cpu_only, pytest.mark.native]

NATIVE = Harness("native")
seeded = settings(max_examples=30, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module", autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 1500)), min_size=1, max_size=4),
    st.sampled_from([7, 16, "ragged", "packed"]),
    st.sampled_from([(8, 2), (3, 3), (70, 1), (10, 2)]),
    st.sampled_from([None, None, *KINDS]),
    st.sampled_from([{}, {"causal": True}, {"window": (333, 2), "softcap": 5.0}]),
)
def test_steps_that_threads_share(lengths, layout, heads, kind, options):
    torch.manual_seed(0)
    check_step(NATIVE, *step(lengths, layout=layout, heads=heads, kind=kind, margin=2, **options))


def test_garbage_indices_stay_in_bounds():
    rng, extremes = random.Random(0), [-(2**63), -1, 0, 1, 5, 90, 2**31, 2**63 - 1]
    for layout in (16, "packed", "ragged"):
        q, k, v, options = step([(3, 90), (2, 40)], layout=layout, start=1, max_seqlen_q=3)
        k, v, options["draft_mask"] = k.nan_to_num(), v.nan_to_num(), randn(2, 3, 3) > 0
        indices = [x for x in options if getattr(options[x], "dtype", None) == torch.int32]
        for _ in range(15):
            for name in indices:
                values = rng.choices(extremes, k=options[name].numel())
                options[name] = ints(values, torch.int64).view(options[name].shape)
            assert NATIVE.unchecked(q, k, v, **options).isfinite().all()


@pytest.mark.parametrize("kind", [None, "int4"])
def test_the_error_stays_small_over_a_million_keys(kind):
    q, k, v = qkv(1, keys=1 << 20, heads=1, kv_heads=1, dim=8)
    k, v = in_kind(k, kind), in_kind(v, kind)
    expected = oracle.attention(q, k, v)[0]
    assert (NATIVE(q, k, v, num_splits=1) - expected).norm() / expected.norm() < 2e-5


def test_invariant_bits_do_not_depend_on_the_threads():
    tensors = qkv(1, keys=5000, heads=8, dim=64)
    outs = [NATIVE(*tensors, batch_invariant=True), NATIVE(*tensors)]
    torch.set_num_threads(1)
    alone = NATIVE(*tensors, batch_invariant=True)
    torch.set_num_threads(3)
    assert torch.equal(outs[0], alone)
    assert not torch.equal(outs[1], alone)


@seeded
@given(st.sampled_from(list(OWN)), st.integers(-140, 127), st.integers(0, 2**32 - 1))
def test_quantising_gives_torchs_bits_at_any_magnitude(kind, exponent, seed):
    torch.manual_seed(seed)
    (format, options), x = OWN[kind], randn(300, 3, 64).double() * 2.0**exponent
    caches = (
        accel.quantize_kv(x.float(), format, backend=y, **options) for y in ("native", "sdpa")
    )
    assert same_bits(*caches)


def decode_step(cache, q, new, lens, w):
    accel.append_kv(*cache, new, new, lens, backend="native")
    out = accel.attention(q, *cache, kv_lens=lens + 1, backend="native")
    return accel.scaled_matmul(out.flatten(1), w, backend="native")


def decode_arguments(keys):
    q, k, v = qkv(keys=keys, heads=8, dim=64)
    w = accel.quantize_mx(randn(700, 512), "mxfp4")
    return [in_kind(k, "int8"), v], q, randn(2, 1, 2, 64), ints([keys - 1, 5]), w


def test_python_threads_get_the_results_of_one():
    def decode(arguments):
        torch.set_num_threads(3)
        return decode_step(*arguments)

    calls = [decode_arguments(1000 + n % 2) for n in range(6)]
    expected = [decode(x) for x in calls]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(decode, calls * 8), expected * 8))


def test_a_compiled_step_has_the_eager_bits():
    compiled = torch.compile(decode_step, backend="aot_eager", fullgraph=True, dynamic=True)
    for keys in (50, 900):
        cache, *others = decode_arguments(keys)
        copies = [x.clone() for x in cache]
        assert torch.equal(compiled(cache, *others), decode_step(copies, *others))
        assert all(map(same_bits, cache, copies))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_records_the_work(pre_dispatch):
    def work(q, k, v):
        return accel.scaled_matmul(accel.attention(q, k, v), accel.quantize_mx(k[0, 0], "mxfp8"))

    others = qkv(dim=32)
    expected = work(*others)
    assert_matches(make_fx(work, pre_dispatch=pre_dispatch)(*qkv(dim=32))(*others), expected)


def test_tensors_with_no_memory_never_reach_a_kernel():
    (q, k, v), w = qkv(keys=32, dim=32), accel.quantize_mx(randn(3, 32), "mxfp4")
    for call in (
        lambda x: accel.attention(q, k, v, bias=x[0, 0, 0]),
        lambda x: accel.scaled_matmul(x, w),
    ):
        expected = call(torch.zeros_like(q))
        assert_matches(call(torch._efficientzerotensor(q.shape)) + 0, expected)


def test_a_huge_query_meets_tiny_quantised_keys():
    q, k, v = qkv(dim=128)
    NATIVE.check(q * 1e37, in_kind(k * 1e-36, "int8"), v, scale=0.01)


def test_a_growing_cache_is_planned_once(monkeypatch, forgetful):
    plans, choose = [], Dispatcher._choose
    monkeypatch.setattr(Dispatcher, "_choose", lambda *x: plans.append(1) or choose(*x))
    for keys in (2, 3, 1, 33, 700):
        (q, k, v), bias = qkv(keys=keys), randn(2, 1, 1, keys)
        heads_first = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        out = attend_view(*heads_first, {"bias": bias}, HEADS_FIRST)
        assert_matches(out, oracle.attention(q, k, v, bias=bias)[0])
    assert len(plans) == 1


def test_it_is_the_default_for_few_queries_only():
    assert accel.explain(*qkv(queries=16)).backend == "native"
    assert "more than 16 queries" in accel.explain(*qkv(queries=17)).rejected["native"][0]
    (q, k, v), packed = qkv(queries=40), {"cu_seqlens_q": ints([0, 1, 80])}
    assert accel.explain(q.flatten(0, 1), k, v, **packed).backend != "native"
    assert accel.explain(q.flatten(0, 1), k, v, batch_invariant=True, **packed).backend == "native"


@pytest.mark.parametrize("threads", [1, 3])
def test_it_runs_on_torchs_own_threads(threads):
    done = python(f"""
        import psutil, torch, accel
        torch.set_num_threads({threads})
        q, k = torch.ones(1, 4, 32, 128), torch.ones(1, 8192, 8, 128)
        accel.attention(q, k, k, backend="native")
        times = lambda: {{x.id: x.user_time for x in psutil.Process().threads()}}
        before = times()
        for _ in range(60):
            accel.attention(q, k, k, backend="native")
        after = times()
        maps = {{x.path for x in psutil.Process().memory_maps() if "omp" in x.path.split("/")[-1]}}
        spent = [after[x] - before[x] for x in after]
        print(sum(x > sum(spent) / 20 for x in spent), sum("compiler" not in x for x in maps))
    """)
    assert done.stdout.split() == [str(threads), "1"]
