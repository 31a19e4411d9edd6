"""The Hopper backward and JVP kernels against fp64 autograd."""

import random

import pytest
import torch

import accel
from accel.op_builder.attention.backends import hopper
from tests.support import oracle
from tests.support.harness import NAN, assert_derivatives_match, ints, qkv, randn
from tests.support.steps import step

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("small_hopper_calls")]

BF16 = torch.bfloat16
CASES = {
    "packed": {"layout": "packed", "causal": True, "margin": 70, "dtype": BF16},
    "odd heads": {"layout": "packed", "heads": (7, 1), "dims": (72, 72), "causal": True},
    "window": {"layout": "ragged", "dims": (64, 64), "window": (70, 9), "start": 21},
    "top left": {"layout": "ragged", "heads": (3, 3), "causal": True, "align": "top_left"},
    "sinks": {"layout": "packed", "dims": (40, 40), "margin": 3, "scale": 0.3, "has_sinks": True},
}
LENGTHS = [
    [(130, 130), (0, 0), (1, 1), (0, 700), (70, 0), (1, 129), (64, 64), (3, 128), (200, 77)],
    [(n % 23, n % 41) for n in range(300)] + [(700, 900)],
]


@pytest.fixture
def served(monkeypatch):
    """The names of the derivative kernels that were bound."""
    names, bind = set(), hopper.derivative_stage

    def recorded(name, *arguments):
        stage = bind(name, *arguments)
        names.add(name)
        return stage

    monkeypatch.setattr(hopper, "derivative_stage", recorded)
    return names


def ours(options):
    return lambda *x: accel.attention(*x, backend="triton", return_lse=True, **options)


def exact(options):
    return lambda *x: oracle.attention(*x, **options)


def gradients(function, tensors, upstream):
    leaves = [x.detach().requires_grad_() for x in tensors]
    results = function(*leaves)
    weights = [x.to(y.dtype) for x, y in zip(upstream, results, strict=True)]
    return torch.autograd.grad(results, leaves, weights)


def cleaned(tensors):
    return tuple(x.double().nan_to_num() for x in tensors)


def steps_of(name):
    """Calls with NaN in every query and key that takes no part."""
    case, rng = dict(CASES[name]), random.Random(name)
    if case.pop("has_sinks", False):
        case["sinks"] = randn(8)
    drawn = [(rng.randint(0, 400), rng.randint(0, 600)) for _ in range(9)]
    for lengths in [*LENGTHS, drawn]:
        *tensors, options = step(lengths, **case)
        if margin := case.get("margin"):
            tensors[0][:margin] = tensors[0][-margin:] = NAN
        yield tuple(tensors), options


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_and_repeat(served, name):
    for tensors, options in steps_of(name):
        q = tensors[0]
        upstream = torch.randn_like(q) + 0 * q, randn(q.shape[1], q.shape[0])
        found, again = (gradients(ours(options), tensors, upstream) for _ in range(2))
        expected = gradients(exact(options), cleaned(tensors), cleaned(upstream))
        assert_derivatives_match(found, expected, q.dtype)
        assert all(map(torch.equal, found, again))
    assert served == {"flash_backward_q", "flash_backward_kv"}


@pytest.mark.parametrize("name", [*CASES, "pages"])
def test_tangents_match(served, name):
    paged = [(x[:3], x[3]) for x in (step(y, causal=True, start=5) for y in LENGTHS)]
    for tensors, options in paged if name == "pages" else steps_of(name):
        tangents = tuple(torch.randn_like(x) + 0 * x for x in tensors)
        results, found = torch.func.jvp(ours(options), tensors, tangents)
        (out, lse), expected = torch.func.jvp(exact(options), cleaned(tensors), cleaned(tangents))
        assert_derivatives_match([results[0], *found], [out, *expected], tensors[0].dtype)
        torch.testing.assert_close(results[1].double(), lse, atol=2e-4, rtol=1e-5)
    assert served == {"flash_jvp"}


@pytest.mark.parametrize("is_compiled", [False, True])
def test_dense_calls_with_any_strides_and_more_pieces_than_programs(served, is_compiled):
    q, k, v = qkv(batch=5, queries=700, keys=700, heads=16, kv_heads=4, dim=128, dtype=BF16)
    tensors = q.transpose(1, 2).contiguous().transpose(1, 2), k[:1].expand_as(k), v
    upstream = torch.randn_like(q)[:, :1].expand_as(q), randn(5, 16, 700)
    function = ours({"causal": True})
    function = torch.compile(function, backend="aot_eager") if is_compiled else function
    expected = gradients(exact({"causal": True}), cleaned(tensors), upstream)
    assert_derivatives_match(gradients(function, tensors, upstream), expected, BF16)
    assert served == {"flash_backward_q", "flash_backward_kv"}


def test_garbage_offsets_stay_in_bounds_and_never_hang(served):
    (tensors, options), extremes = next(steps_of("packed")), ints([-1, 0, 1, 90, 2500, 2**31 - 1])
    upstream = torch.randn_like(tensors[0]), randn(8, len(tensors[0]))
    before = gradients(ours(options), tensors, upstream)
    for _ in range(30):
        names = "cu_seqlens_q", "cu_seqlens_k", "kv_lens"
        garbage = {x: extremes[torch.randint(len(extremes), options[x].shape)] for x in names}
        gradients(ours(options | garbage), tensors, upstream)
    assert all(map(torch.equal, gradients(ours(options), tensors, upstream), before))
    assert served
