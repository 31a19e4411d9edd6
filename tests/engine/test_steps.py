"""An engine's steps on every backend: prompts beside decodes, and offsets that leave gaps."""

import pytest
import torch

import accel
from tests.support import oracle
from tests.support.harness import DEVICE, assert_matches, ints, qkv, randn
from tests.support.steps import check_step, step

MIXED = [(1, 90), (40, 70), (0, 5), (2, 33), (17, 60), (16, 16), (1, 0)]
SMALL = {"heads": (4, 1), "dims": (32, 32)}


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"layout": "packed", "window": (20, 0), "margin": 19},
        {"layout": "ragged", "kind": "int4", "max_seqlen_q": 40},
    ],
)
def test_prompts_beside_decodes(each, options):
    check_step(each, *step(MIXED, **SMALL, **options))


def test_each_sequence_goes_to_one_kernel(triton, forgetful, monkeypatch):
    q, k, v, options = step(MIXED, layout=3, causal=True, **SMALL)
    notes = accel.explain(q, k, v, backend="triton", **options).notes
    assert notes[0] == "prompts: FlashAttention"
    assert any(note.startswith("decodes: split-K") for note in notes)

    # With one kernel taken away, exactly its sequences are left unwritten.
    from accel.kernels.runtime.kernel import Runtime
    from accel.kernels.splitk.launch import SplitK

    def allocator(_, shape, dtype):
        return lambda: torch.full(shape, torch.inf, dtype=dtype, device=DEVICE)

    monkeypatch.setattr(Runtime, "allocator", allocator)
    monkeypatch.setattr(SplitK, "bind_part", lambda _: lambda *_: None)
    written = triton(q, k, v, scale=0.1, **options)[:, 0, 0].isfinite()
    is_prompt = [queries > 16 for queries, _ in MIXED for _ in range(queries)]
    assert written.tolist() == is_prompt


@pytest.mark.graphs
def test_a_graph_of_a_mixed_step_replays_with_other_lengths(triton):
    q, k, v, options = step([(100, 300), (1, 300), (2, 300)], layout=3, causal=True, **SMALL)
    k, v, graph = k.nan_to_num(), v.nan_to_num(), torch.cuda.CUDAGraph()
    triton(q, k, v, **options)
    with torch.cuda.graph(graph):
        out = triton(q, k, v, **options)
    for offsets in ([0, 1, 2, 3], [0, 2, 3, 103], [0, 40, 80, 100]):
        options["cu_seqlens_q"].copy_(ints(offsets))
        graph.replay()
        assert_matches(out, oracle.attention(q, k, v, **options)[0])


@pytest.mark.parametrize("splits", [{}, {"num_splits": 2}, {"batch_invariant": True}])
def test_offsets_need_not_start_at_0(triton, each, splits):
    if each.backend == "masked" or (DEVICE.type != "cpu" and each.backend != "triton"):
        splits = {name: x for name, x in splits.items() if name != "batch_invariant"}
    q, k, v = (x[0] for x in qkv(batch=1, queries=16, keys=16))
    offsets = ints([4, 8, 16])
    out, _ = each.check(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **splits)
    assert_matches(out[4:8], oracle.attention(q[None, 4:8], k[None, 4:8], v[None, 4:8])[0][0])
    assert not out[:4].any()


def test_tokens_before_the_first_offset_get_no_gradient(triton):
    tensors = [x[0].requires_grad_() for x in qkv(batch=1, queries=90, keys=90)]
    options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ints([70, 75, 88]))
    outs = triton(*tensors, **options), oracle.attention(*tensors, **options)[0]
    found, expected = (torch.autograd.grad(x.square().sum(), tensors) for x in outs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_an_append_skips_the_tokens_before_the_first_offset(backend):
    cache, k = torch.zeros(2, 4, 1, 16, device=DEVICE), randn(6, 1, 16)
    accel.append_kv(cache, None, k, None, 0, cu_seqlens=ints([2, 3, 6]), backend=backend)
    assert torch.equal(torch.cat([cache[0, :1], cache[1, :3]]), k[2:])
    assert not cache[0, 1:].any()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("way", ["forward", "tangent"])
def test_huge_finite_scores(monkeypatch, forgetful, sign, way):
    monkeypatch.setattr("accel.op_builder.attention.backends.hopper.LEAST_PRODUCTS", 0)
    q, k, v = qkv(batch=1, queries=70, keys=5, heads=1, kv_heads=1, dim=128, dtype=torch.float16)
    q.zero_()[0, :, 0, 0] = torch.linspace(30_000, 60_000, 70)
    k.zero_()[0, :, 0, 0] = 0 if sign > 0 else -60_000
    k[0, 0, 0, 0] = 59_976 if sign > 0 else -50_000

    def attend(q):
        return accel.attention(q, k, v, backend="triton", return_lse=True)

    out, lse = attend(q) if way == "forward" else torch.func.jvp(attend, (q,), (q * 0,))[0]
    assert_matches(out, v[:, :1].expand_as(out))
    torch.testing.assert_close(lse.double(), oracle.attention(q, k, v)[1], rtol=1e-6, atol=0)
