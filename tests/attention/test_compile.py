import pytest
import torch

import accel
from accel._calls.attention import AttentionCall
from accel._calls.schema import flatten
from tests.support import oracle
from tests.support.caches import in_kind, same_bits
from tests.support.harness import (
    as_dynamo_reports,
    assert_lse_matches,
    assert_matches,
    ints,
    qkv,
    randn,
)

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
@pytest.mark.parametrize("backend", ["triton", "sdpa"])
def test_gradients_in_one_graph(is_ragged, backend):
    attend = compiled(
        lambda *x, **given: accel.attention(*x, causal=True, backend=backend, **given)
    )
    for keys in (20, 31):
        tensors = [x.requires_grad_() for x in qkv(batch=3, queries=5, keys=keys)]
        options = {"kv_lens": ints([keys, 9, 0])} if is_ragged else {}
        outs = attend(*tensors, **options), oracle.attention(*tensors, causal=True, **options)[0]
        found, expected = (torch.autograd.grad(out.square().sum(), tensors) for out in outs)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_forced_backend_still_refuses_gradients():
    attend = compiled(lambda *x: accel.attention(*x, num_splits=2, backend="triton"))
    with pytest.raises(Exception, match=as_dynamo_reports("does not support gradients")):
        attend(*(x.requires_grad_() for x in qkv()))


@pytest.mark.parametrize("return_lse", [False, True])
def test_the_custom_op_keeps_its_contract(return_lse):
    call = AttentionCall(
        *qkv(queries=3), kv_lens=ints([9, 40]), window=(5, 0), return_lse=return_lse
    )
    outcomes = torch.library.opcheck(torch.ops.accel.attention.default, flatten(call))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", [None, "triton"])
@pytest.mark.parametrize("kind", [None, "int4 in 2", "int8 per tensor", "bare e4m3"])
def test_a_serving_step_is_one_graph(backend, kind):
    angles = randn(64, 8)
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "backend": backend}

    def step(k_cache, v_cache, q, k, v, lens, draft):
        q = accel.append_kv(k_cache, v_cache, k, v, lens, q=q, **rotary)
        options = {"draft_mask": draft, "batch_invariant": True, "backend": backend}
        return accel.attention(q, k_cache, v_cache, kv_lens=lens + 2, **options)

    traced = compiled(step)
    for batch, slots in [(3, 40), (5, 57)]:
        new, lens, draft = qkv(batch, 2, keys=2), ints([slots - 9] * batch), randn(batch, 2, 2) > 0
        caches = [in_kind(x, kind) for x in qkv(batch, keys=slots)[1:]]
        copies = [cache.clone() for cache in caches]
        assert torch.equal(traced(*caches, *new, lens, draft), step(*copies, *new, lens, draft))
        assert all(map(same_bits, caches, copies))


@pytest.mark.parametrize("options", [{"format": "mxfp4"}, {"format": "int8", "scale": "head"}])
def test_a_cache_is_made_sliced_and_returned_in_one_graph(options):
    def step(q, k):
        cache = accel.quantize_kv(k, **options)
        wrapped = accel.QuantizedKV(cache.data, cache.scales, cache.format)
        return cache, accel.attention(q, wrapped[:, 1:], cache[:, 1:, :, :32].dequantize())

    q, k, _ = qkv(dim=64)
    found, expected = compiled(step)(q, k), step(q, k)
    assert same_bits(found[0], expected[0])
    assert torch.equal(found[1], expected[1])


def test_the_append_op_keeps_its_contract():
    cache, k = in_kind(randn(2, 5, 2, 16), "int8"), randn(2, 1, 2, 16)
    others = [k, None, k, ints([0, 4]), *[None] * 4, randn(5, 8), randn(5, 8), None, None]
    arguments = (cache.data, cache.scales, None, None, others, "int8", None, False, 0, None)
    outcomes = torch.library.opcheck(torch.ops.accel.append_kv.default, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


def test_a_latent_cache_and_its_slice_are_inputs_of_one_graph():
    def step(cache, values, q, new):
        accel.append_kv(cache, None, new, None, 3)
        return accel.attention(q, cache, values), accel.attention(q, cache, cache[..., :32])

    q, k, _ = qkv(kv_heads=1, dim=48)
    cache, new = accel.quantize_kv(k, "fp8"), randn(2, 1, 1, 48)
    traced = torch.compile(step, backend="aot_eager", fullgraph=True)
    for out in traced(cache, cache[..., :32], q, new):
        assert_matches(out, oracle.attention(q, cache, cache[..., :32])[0])
