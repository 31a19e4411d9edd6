"""Second derivatives, by every route and on every backend, against fp64 autograd."""

import random
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import accel
from accel.kernels.fallback import attention, products
from tests.support import oracle
from tests.support.harness import DEVICE, assert_derivatives_match, ints, limit_tiles, qkv, randn
from tests.support.random_calls import random_call

pytestmark = pytest.mark.filterwarnings("ignore::accel.FallbackWarning")
NOTE = "second derivatives use blockwise torch operations"


def loss_of(results):
    """Not linear, so that each result's cotangent depends on the inputs too."""
    return sum(x.double().nan_to_num(neginf=0).sin().sum() for x in results)


def along(tensors, directions):
    return sum((x * u).sum() for x, u in zip(tensors, directions, strict=True))


def backward_through_a_gradient(function, leaves, directions):
    first = torch.autograd.grad(loss_of(function(*leaves)), leaves, create_graph=True)
    return [*first, *torch.autograd.grad(along(first, directions), leaves, materialize_grads=True)]


def backward_through_a_tangent(function, leaves, directions):
    directions = [u.detach().requires_grad_() for u in directions[:3]]
    _, tangents = torch.func.jvp(
        lambda *x: function(*x, *leaves[3:]), tuple(leaves[:3]), tuple(directions)
    )
    found = torch.autograd.grad(loss_of(tangents), [*leaves, *directions], materialize_grads=True)
    return [*tangents, *found]


def tangent_of_a_gradient(function, leaves, directions):
    with forward_ad.dual_level():
        duals = [*map(forward_ad.make_dual, leaves[:3], directions), *leaves[3:]]
        first = torch.autograd.grad(loss_of(function(*duals)), duals)
        return [part for x in first for part in forward_ad.unpack_dual(x)]


ROUTES = [backward_through_a_gradient, backward_through_a_tangent, tangent_of_a_gradient]


def check(route, tensors, options, **choice):
    """Differentiates q, k, v and each option that requires a gradient."""
    learnt = {name: x for name, x in options.items() if getattr(x, "requires_grad", False)}
    leaves = [*(x.requires_grad_() for x in tensors), *learnt.values()]
    directions = [torch.randn_like(x) for x in leaves]

    def through(attend, q, k, v, *terms):
        return attend(q, k, v, **options | dict(zip(learnt, terms, strict=True)))

    ours = partial(accel.attention, return_lse=True, **choice)
    found, expected = (
        [x.detach() for x in route(partial(through, attend), leaves, directions)]
        for attend in (ours, oracle.attention)
    )
    assert_derivatives_match(found, [x.nan_to_num() for x in expected], tensors[0].dtype, order=2)


MASKS = {
    "none": lambda: {},
    "causal": lambda: {"causal": True},
    "top left": lambda: {"causal": True, "align": "top_left"},
    "window": lambda: {"window": (3, 1), "kv_starts": ints([2, 0])},
    "rows without keys": lambda: {"causal": True, "kv_lens": ints([2, 0])},
    "packed": lambda: {
        "cu_seqlens_q": ints([1, 4, 4, 9]),
        "cu_seqlens_k": ints([0, 7, 9, 21]),
        "causal": True,
        "sinks": randn(4).requires_grad_(),
    },
    "boolean": lambda: {"bias": randn(5, 11) > 0},
    "drafts": lambda: {"draft_mask": randn(2, 5, 5) > 0},
    "terms": lambda: {
        "bias": randn(4, 1, 11).requires_grad_(),
        "sinks": randn(4).requires_grad_(),
        "alibi_slopes": randn(4).abs(),
        "softcap": 2.0,
    },
}


def masked_call(name, dtype=torch.float32, dim=16):
    tensors = qkv(queries=5, keys=11, dim=dim, dtype=dtype)
    return [x.flatten(0, 1) if name == "packed" else x for x in tensors], MASKS[name]()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", MASKS)
def test_the_kernels_to_second_order(name, route, monkeypatch):
    limit_tiles(monkeypatch, scores=150, fewest_queries=2)
    if name in ("window", "rows without keys", "packed"):  # A GPU cannot read these lengths.
        monkeypatch.setattr(attention, "sliced_tiles", attention.masked_tiles)
    check(route, *masked_call(name), backend="triton")


@pytest.mark.parametrize("route", ROUTES)
def test_the_kernels_to_second_order_in_16_bits(triton, route):
    for dtype in triton.dtypes[1:]:
        check(route, *masked_call("terms", dtype), backend="triton")


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(), st.sampled_from(ROUTES), st.sampled_from([1200, 1 << 24]), st.booleans())
def test_the_fall_backs_to_second_order_in_random_calls(seed, route, scores, is_masked):
    rng = random.Random(seed)
    *tensors, options = random_call(rng, [torch.float32], [(8, 8), (24, 16)], (1, 2, 5))
    for name in ("bias", "sinks", "alibi_slopes"):
        if name in options and options[name].is_floating_point():
            options[name].requires_grad_()
    backend = "sdpa" if route is backward_through_a_gradient else "reference"
    with pytest.MonkeyPatch.context() as patch:
        if is_masked:
            patch.setattr(attention, "sliced_tiles", attention.masked_tiles)
        limit_tiles(patch, scores, fewest_queries=2)
        check(route, [x.contiguous() for x in tensors], options, backend=backend)


@pytest.mark.parametrize("name", ["causal", "window", "packed", "terms"])
@pytest.mark.parametrize("backend", ["sdpa", "reference"])
def test_gradcheck_and_gradgradcheck(name, backend):
    tensors, options = masked_call(name, torch.float64, dim=2)
    learnt = [x for x in ("bias", "sinks", "alibi_slopes") if x in options]
    leaves = [x.detach().double().requires_grad_() for x in (*tensors, *map(options.pop, learnt))]

    def attend(q, k, v, *terms):
        torch.manual_seed(0)
        given = options | dict(zip(learnt, terms, strict=True))
        return accel.attention(
            q, k, v, **given, dropout_p=0.3 * (name == "window"), backend=backend
        )

    tangents = backend == "reference"
    shared = {"fast_mode": True, "check_batched_grad": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(attend, leaves, check_forward_ad=tangents, **shared)
    assert torch.autograd.gradgradcheck(attend, leaves, check_fwd_over_rev=tangents, **shared)


@pytest.mark.parametrize("kv_heads", [2, 1])
def test_torchs_fused_kernels_gain_second_derivatives(kv_heads):
    """Such a call is one of cuDNN's on a card whose table prefers it, or of torch's on a CPU."""
    dtype = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
    tensors, directions = (qkv(1, 128, 128, 2, kv_heads, 64, dtype=dtype) for _ in range(2))
    leaves = [x.requires_grad_() for x in tensors]
    plan = accel.explain(*leaves, causal=True)
    assert NOTE in plan.notes

    def routes(attend):
        yield from backward_through_a_gradient(lambda *x: [attend(*x)], leaves, directions)
        yield torch.autograd.functional.jvp(attend, tensors, directions)[1]
        out = attend(*leaves)
        with forward_ad.dual_level():
            upstream = forward_ad.make_dual(tensors[0].detach(), directions[0])
            yield from forward_ad.unpack_dual(
                torch.autograd.grad(out.to(dtype), leaves[1], upstream)[0]
            )

    found, expected = (
        [x.detach() for x in routes(attend)]
        for attend in (
            partial(accel.attention, causal=True),
            lambda *x: oracle.attention(*x, causal=True)[0],
        )
    )
    assert_derivatives_match(found, expected, dtype, order=2)


@pytest.mark.parametrize("backend", ["triton", "sdpa", "reference"])
def test_a_tangent_by_two_backward_passes_and_what_explain_says(backend):
    (tensors, options), (directions, _) = masked_call("window"), masked_call("none")
    found, expected = (
        torch.autograd.functional.jvp(partial(f, **options), tuple(tensors), tuple(directions))[1]
        for f in (partial(accel.attention, return_lse=True, backend=backend), oracle.attention)
    )
    assert_derivatives_match(found, expected, order=2)

    assert NOTE not in accel.explain(*tensors, **options, backend=backend).notes
    tensors[0].requires_grad_()
    assert NOTE in accel.explain(*tensors, **options, backend=backend).notes


def third_derivative(loss, x):
    for _ in range(2):
        (gradient,) = torch.autograd.grad(loss(x), x, create_graph=True)
        loss = partial(lambda value, _: value, gradient.sin().sum())
    return torch.autograd.grad(loss(x), x)[0]


def through_a_checkpoint(loss, x):
    (gradient,) = torch.autograd.grad(
        checkpoint(loss, x, use_reentrant=False), x, create_graph=True
    )
    return torch.autograd.grad(gradient.sin().sum(), x)[0]


def linearised_gradient(loss, x):
    linear = torch.func.linearize(torch.func.grad(loss), x.detach())[1]
    return linear(x.cos()) + linear(x.sin())


TRANSFORMS = {
    "hessian": lambda loss, x: torch.func.hessian(loss)(x),
    "jacrev twice": lambda loss, x: torch.func.jacrev(torch.func.jacrev(loss))(x),
    "jacfwd twice": lambda loss, x: torch.func.jacfwd(torch.func.jacfwd(loss))(x),
    "grad of vmap": lambda loss, x: torch.func.grad(lambda y: torch.vmap(loss)(y).sum())(
        torch.stack([x, x.cos()])
    ),
    "vectorised": partial(torch.autograd.functional.hessian, vectorize=True),
    "linearize": linearised_gradient,
    "third derivative": third_derivative,
    "checkpoint": through_a_checkpoint,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_derivatives(name):
    x, lens = randn(2, 3, 1, 2).requires_grad_(), ints([3, 2])
    keep = torch.arange(3, device=DEVICE) < lens[:, None, None]

    def ours(x):
        return accel.attention(x, x, x, kv_lens=lens, scale=1.0).sin().sum()

    def plain(x):
        x = x[:, :, 0].double()
        weights = (x @ x.mT).exp() * keep
        return (weights @ x / weights.sum(-1, keepdim=True)).sin().sum()

    found, expected = ([TRANSFORMS[name](loss, x).detach()] for loss in (ours, plain))
    assert_derivatives_match(found, expected, order=2)


@pytest.mark.parametrize("route", ROUTES)
def test_a_second_derivative_drops_the_weights_that_the_kernels_did(route):
    (q, k, v), options = masked_call("packed")
    options |= {"kv_starts": ints([1, 0, 2]), "dropout_p": 0.4, "return_lse": True}
    leaves = [x.requires_grad_() for x in (q, k, v)]
    directions, results = [torch.randn_like(x) for x in leaves], []
    for backend in ("triton", "reference"):
        torch.manual_seed(3)
        found = route(partial(accel.attention, **options, backend=backend), leaves, directions)
        results.append([x.detach() for x in found])
    assert_derivatives_match(*results, order=2)


def test_a_quantised_caches_scales_have_second_derivatives():
    q, k, v = qkv(queries=3, keys=5)
    cache = accel.quantize_kv(k, "int8")
    leaves = [q.requires_grad_(), cache.scales.clone().requires_grad_()]
    directions = [torch.randn_like(q), cache.scales * torch.randn_like(cache.scales)]
    found, expected = (
        backward_through_a_gradient(
            lambda q, scales, f=attend: f(q, accel.QuantizedKV(cache.data, scales), v),
            leaves,
            directions,
        )
        for attend in (partial(accel.attention, return_lse=True), oracle.attention)
    )
    assert_derivatives_match(*([x.detach() for x in xs] for xs in (found, expected)), order=2)


@pytest.mark.cpu_only
@pytest.mark.parametrize("route", ROUTES)
def test_bf16_operands_for_the_matrix_units_are_accurate_enough(route, monkeypatch):
    """A CPU lacks this form of `bmm`, so the test supplies it."""
    operands = set()

    def bmm(a, b, out_dtype):
        operands.update([a.dtype, b.dtype])
        return a.to(out_dtype) @ b.to(out_dtype)

    monkeypatch.setattr(products, "_has_mixed_bmm", lambda _: True)
    monkeypatch.setattr(torch, "bmm", bmm)
    check(route, qkv(1, 40, 200, dim=64, dtype=torch.bfloat16), {"causal": True})
    assert operands == {torch.bfloat16}


@pytest.mark.graphs
@pytest.mark.parametrize("route", ROUTES)
def test_second_derivatives_never_sync(route):
    tensors, options = masked_call("packed", torch.bfloat16)
    leaves = [x.requires_grad_() for x in tensors]
    attend = partial(accel.attention, **options, dropout_p=0.1, return_lse=True, backend="triton")
    route(attend, leaves, tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = route(attend, leaves, tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.isfinite().all() for x in found)
