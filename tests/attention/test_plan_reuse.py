"""Plans that serve a growing cache, or tensors in another library's layout."""

import pytest
import torch

import accel
from accel.op_builder.attention.dispatch import ATTENTION, FrontView
from accel.op_builder.attention.op import HEADS_FIRST, attend_view
from accel.op_builder.common.plan_cache import PlanCache
from tests.support import oracle
from tests.support.harness import assert_matches, ints, qkv, randn

pytestmark = pytest.mark.usefixtures("forgetful")


@pytest.fixture
def chosen(monkeypatch):
    """The calls that were planned afresh. As on a GPU, their lengths are not read."""
    monkeypatch.setattr(
        "accel.op_builder.attention.dispatch._checking_indices", lambda plan, _: plan
    )
    calls, choose = [], ATTENTION._choose
    monkeypatch.setattr(ATTENTION, "_choose", lambda p: calls.append(p) or choose(p))
    return calls


def heads_first(q, k, v, **options):
    swapped = (x.transpose(1, 2) for x in (q, k, v))
    return attend_view(*swapped, options, HEADS_FIRST)


def concatenated(keys, **shape):
    """As transformers' dynamic cache lies in memory."""
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(keys=keys, **shape)]


each_layout = pytest.mark.parametrize("attend", [accel.attention, heads_first])


@each_layout
@pytest.mark.parametrize(
    "options",
    [
        lambda keys: {},
        lambda keys: {"kv_starts": ints([0, 2]), "bias": randn(2, 1, 1, keys)},
        lambda keys: {"bias": randn(keys) > -1, "causal": True, "sinks": randn(4)},
        lambda keys: {"bias": randn(2, 4, 1, 1), "window": (70, 0)},
        lambda keys: {"num_splits": 3},
        lambda keys: {"batch_invariant": True},
    ],
    ids=["plain", "padded", "mask", "window", "splits", "invariant"],
)
def test_a_growing_cache_is_planned_once_and_gives_a_fresh_plans_bits(attend, options, chosen):
    calls = [(concatenated(keys), options(keys)) for keys in (3, 4, 300, 65)]
    outs = [attend(*tensors, **given, backend="triton") for tensors, given in calls]
    assert len(chosen) == 1
    for (tensors, given), out in zip(calls, outs, strict=True):
        assert_matches(out, oracle.attention(*tensors, **given)[0])
        ATTENTION._plans = PlanCache()
        assert torch.equal(out, attend(*tensors, **given, backend="triton"))


def test_a_grown_plan_describes_itself_as_a_fresh_one_does(chosen):
    def described(keys):
        plan = accel.explain(*qkv(batch=1, keys=keys), backend="triton")
        return str(plan), plan.scratch_bytes

    lengths = range(1, 3000, 61)
    grown = [described(keys) for keys in lengths]
    assert len(chosen) == 1
    assert len(set(grown)) > 1
    for keys, description in zip(lengths, grown, strict=True):
        ATTENTION._plans = PlanCache()
        assert description == described(keys)


def unaligned(x):
    return torch.nn.functional.pad(x, (0, 1))[..., :-1]


@each_layout
@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v, bias: (q, unaligned(k), v, bias),
        lambda q, k, v, bias: (q, k, unaligned(v), bias),
        lambda q, k, v, bias: (q, k, v[..., :8], bias),
        lambda q, k, v, bias: (q, k[:, :, :1], v[:, :, :1], bias),
        lambda q, k, v, bias: (q[:, :, :2], k, v, bias),
        lambda q, k, v, bias: (q, k, v, bias[..., :1]),
        lambda q, k, v, bias: (q, k, v, bias[0]),
        lambda q, k, v, bias: (q, k, v, bias > -1),
        lambda q, k, v, bias: (q, k[:, :0], v[:, :0], bias[..., :0]),
    ],
)
def test_any_other_change_is_planned_afresh(attend, change, chosen):
    attend(*concatenated(8), bias=randn(2, 1, 1, 8), backend="triton")
    *tensors, bias = change(*concatenated(9), randn(2, 1, 1, 9))
    out = attend(*tensors, bias=bias, backend="triton")
    assert len(chosen) == 2
    assert_matches(out, oracle.attention(*tensors, bias=bias)[0])


@each_layout
@pytest.mark.usefixtures("chosen")
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda q, k, v, bias: (q, k, v, bias[..., :8]), "bias"),
        (lambda q, k, v, bias: (q, k, v[:, :8], bias), "v"),
        (lambda q, k, v, bias: (q, k[:1], v[:1], bias), "k"),
        (lambda q, k, v, bias: (q, k[0], v, bias), "k"),
        (lambda q, k, v, bias: (q, k, v.double(), bias), "v"),
    ],
)
def test_growth_lets_no_bad_call_through(attend, change, name):
    attend(*concatenated(8), bias=randn(2, 1, 1, 8), backend="triton")
    *tensors, bias = change(*concatenated(9), randn(2, 1, 1, 9))
    with pytest.raises((TypeError, ValueError), match=f"^{name}: expected"):
        attend(*tensors, bias=bias, backend="triton")


@pytest.mark.parametrize("backend", ["triton", "sdpa"])
def test_heads_first_calls_never_share_a_plan_with_the_others(backend, chosen):
    starts = ints([1, 0])
    for queries, keys in ((2, 2), (2, 9), (2, 10), (40, 10)):
        tensors = qkv(queries=queries, keys=keys, heads=2)
        exact = oracle.attention(*tensors, kv_starts=starts)[0]
        swapped = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
        assert_matches(accel.attention(*tensors, kv_starts=starts, backend=backend), exact)
        assert_matches(heads_first(*swapped, kv_starts=starts, backend=backend), exact)


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("is_paged", [False, True])
def test_a_view_is_made_once_unless_it_copies(copies, is_paged):
    made = []

    def view(q, k, v):
        made.append(1)
        k, v = (x.flip(0) if copies else x for x in (k, v))
        return q, k.view(-1, 4, 2, 16), v.view(-1, 4, 2, 16)

    options = {"block_table": ints([[5, 0], [2, 3]])} if is_paged else {}
    for _ in range(3):
        tensors = qkv()[0], *randn(2, 24 if is_paged else 8, 32)
        out = attend_view(*tensors, options | {"backend": "triton"}, FrontView(view))
        assert_matches(out, oracle.attention(*view(*tensors), **options)[0])
        made.pop()
    assert len(made) == (4 if copies else 1)
