import pytest
import torch

import accel
from accel._problem import Problem
from tests import oracle
from tests.harness import assert_lse_matches, assert_matches, ints, qkv, randn

pytestmark = pytest.mark.filterwarnings("ignore::accel.FallbackWarning")


@pytest.fixture(autouse=True)
def never_recompiling():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


@pytest.mark.parametrize("backend", [None, "triton"])
def test_one_graph_serves_every_length_and_batch(backend):
    op = accel.get_accelerator().create_op_builder("SplitKAttentionBuilder").load()
    options = {"causal": True, "window": (30, None), "softcap": 9.0}

    def step(q, k, v, lens, bias):
        both = {"kv_lens": lens, "bias": bias, "return_lse": True, "backend": backend} | options
        return accel.attention(q, k, v, **both), op.attention(q, k, v, **both)

    step = compiled(step)
    for batch, keys in [(3, 40), (5, 77), (6, 130)]:
        tensors, lens, bias = qkv(batch, keys=keys), ints([keys - 3] * batch), randn(keys)
        expected = oracle.attention(*tensors, kv_lens=lens, bias=bias, **options)
        for out, lse in step(*tensors, lens, bias):
            assert_matches(out, expected[0])
            assert_lse_matches(lse, expected[1])


def test_packed_sequences_and_merge():
    def step(q, k, v, offsets, longest):
        parts = [
            accel.attention(q, *x, cu_seqlens_q=offsets, max_seqlen_q=longest, return_lse=True)
            for x in ((k[:, :7], v[:, :7]), (k[:, 7:], v[:, 7:]))
        ]
        return accel.merge([out for out, _ in parts], [lse for _, lse in parts])[0]

    step = compiled(step)
    _, k, v = qkv(batch=3)
    for total in (9, 13):
        q, offsets = randn(total, 4, 16), ints([0, 1, 1, total])
        expected = oracle.attention(q, k, v, cu_seqlens_q=offsets)[0]
        assert_matches(step(q, k, v, offsets, total - 1), expected)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_gradients_in_one_graph(is_ragged):
    attend = compiled(lambda *x, **options: accel.attention(*x, causal=True, **options))
    for keys in (20, 31):
        tensors = [x.requires_grad_() for x in qkv(batch=3, queries=5, keys=keys)]
        options = {"kv_lens": ints([keys, 9, 0])} if is_ragged else {}
        outs = attend(*tensors, **options), oracle.attention(*tensors, causal=True, **options)[0]
        found, expected = (torch.autograd.grad(out.square().sum(), tensors) for out in outs)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_forced_backend_still_refuses_gradients():
    attend = compiled(lambda *x: accel.attention(*x, backend="triton"))
    with pytest.raises(Exception, match="does not support gradients"):
        attend(*(x.requires_grad_() for x in qkv()))


@pytest.mark.parametrize("return_lse", [False, True])
def test_the_custom_op_keeps_its_contract(return_lse):
    tensors = list(Problem(*qkv(queries=3), kv_lens=ints([9, 40])).tensors)
    scalars = (None, True, 5, None, "bottom_right", None, None, None, return_lse, None, None)
    outcomes = torch.library.opcheck(torch.ops.accel.attention.default, (tensors, *scalars))
    assert set(outcomes.values()) == {"SUCCESS"}
