"""A derivative is right or refused. It is never silently zero."""

import pytest
import torch
from torch.autograd import forward_ad

import accel
from tests.support import oracle
from tests.support.harness import DEVICE, Harness, ints, qkv, randn

pytestmark = pytest.mark.filterwarnings("ignore::accel.FallbackWarning")

OPTIONS = {
    "plain": lambda: {},
    "causal": lambda: {"causal": True},
    "rows without keys": lambda: {"causal": True, "kv_lens": ints([2, 0])},
    "window": lambda: {"window": (3, 1), "kv_starts": ints([2, 0])},
    "paged": lambda: {"block_table": ints([[1], [0]]), "kv_lens": ints([33, 7])},
    "mask": lambda: {"bias": randn(4, 33) > 0},
    "terms": lambda: {
        "bias": randn(4, 4, 33).requires_grad_(),
        "sinks": randn(4).requires_grad_(),
        "alibi_slopes": randn(4).abs().requires_grad_(),
        "softcap": 2.0,
    },
    "bias": lambda: {"bias": randn(2, 1, 4, 33).requires_grad_()},
}


def assert_all_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a.double(), b.double(), atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("backend", [None, "reference"])
def test_gradients(name, backend):
    tensors, options = [x.requires_grad_() for x in qkv(queries=4, keys=33)], OPTIONS[name]()
    leaves = tensors + [x for x in options.values() if getattr(x, "requires_grad", False)]
    upstream = randn(2, 4, 4, 16)
    outs = (
        accel.attention(*tensors, **options, backend=backend),
        oracle.attention(*tensors, **options)[0],
    )
    assert_all_close(*(torch.autograd.grad((out * upstream).sum(), leaves) for out in outs))


def test_the_lse_has_a_gradient():
    q, k, v = qkv()
    q.requires_grad_()
    lses = accel.attention(q, k, v, return_lse=True)[1], oracle.attention(q, k, v)[1]
    assert_all_close(*(torch.autograd.grad(lse.sum(), q) for lse in lses))


@pytest.mark.parametrize("name", ["paged", "terms"])
def test_triton_refuses_the_gradients_that_it_lacks_unless_they_are_off(name):
    (q, k, v), options = qkv(queries=4, keys=33), OPTIONS[name]() | {"backend": "triton"}
    with torch.no_grad():
        assert accel.explain(q.requires_grad_(), k, v, **options).backend == "triton"
    with pytest.raises(accel.BackendError, match="does not support gradients"):
        accel.attention(q, k, v, **options)


@pytest.mark.parametrize("name", ["causal", "paged"])
def test_tangents(name):
    primals, tangents, options = qkv(keys=33), qkv(keys=33), OPTIONS[name]()
    accel.attention(*primals, **options)  # Its plan must not be reused.

    def attend(*tensors):
        return accel.attention(*tensors, **options)

    expected = torch.autograd.functional.jvp(
        lambda *x: oracle.attention(*x, **options)[0], primals, tangents
    )
    assert_all_close(torch.func.jvp(attend, primals, tangents), expected)
    with forward_ad.dual_level():
        dual = attend(*map(forward_ad.make_dual, primals, tangents))
        assert_all_close(forward_ad.unpack_dual(dual), expected)
    compiled = torch.compile(lambda *x: torch.func.jvp(attend, x, tangents), backend="aot_eager")
    assert_all_close(compiled(*primals), expected)


def test_vmap():
    _, k, v = qkv()
    queries, lens = randn(3, 2, 1, 4, 16), ints([5, 40])
    outs = torch.vmap(lambda q: accel.attention(q, k, v, kv_lens=lens))(queries)
    assert_all_close(outs, [oracle.attention(q, k, v, kv_lens=lens)[0] for q in queries])


@pytest.mark.parametrize("backend", ["triton", "sdpa", "reference"])
def test_dropout_follows_the_generator_and_keeps_the_mean(backend):
    q, k, v = qkv(batch=4, queries=16, keys=64)

    def dropped(seed):
        torch.manual_seed(seed)
        return accel.attention(q * 0, k, torch.ones_like(v), dropout_p=0.5, backend=backend)

    assert torch.equal(dropped(1), dropped(1))
    assert not torch.equal(dropped(1), dropped(2))
    assert dropped(1).mean().item() == pytest.approx(1, abs=0.03)
    assert dropped(1).std().item() == pytest.approx(1 / 8, abs=0.03)


@pytest.mark.parametrize("backend", ["triton", "sdpa", "reference"])
def test_autocast_casts_the_inputs_and_does_not_round_the_scores(backend):
    q, k, v = qkv()
    with torch.autocast(DEVICE.type, torch.float16):
        out = accel.attention(q.requires_grad_(), k, v.half(), softcap=5.0, backend=backend)
    assert torch.equal(
        out, accel.attention(q.half(), k.half(), v.half(), softcap=5.0, backend=backend)
    )
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


def test_rows_after_the_last_packed_sequence_do_not_reach_a_gradient():
    _, k, v = qkv()
    q, offsets = randn(5, 4, 16), ints([0, 2, 3])
    q[3:] = torch.nan
    k.requires_grad_()
    outs = (
        Harness("sdpa").unchecked(q, k, v, cu_seqlens_q=offsets),
        oracle.attention(q, k, v, cu_seqlens_q=offsets)[0],
    )
    assert_all_close(*(torch.autograd.grad(out.sum(), k) for out in outs))


def test_an_empty_batch_has_gradients():
    q, k, v = qkv(batch=0)
    accel.attention(q, k.requires_grad_(), v).sum().backward()
    assert k.grad.shape == k.shape
