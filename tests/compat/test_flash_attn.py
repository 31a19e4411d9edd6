"""The flash-attn front, against the oracle with flash-attn's conventions spelt out."""

import inspect
import random

import numpy as np
import pytest
import torch

import accel
from accel.compat import flash_attn as fa
from accel.op_builder.attention.dispatch import ATTENTION
from tests.support import oracle
from tests.support.harness import (
    DEVICE,
    INF,
    NAN,
    assert_lse_matches,
    assert_matches,
    ints,
    qkv,
    randn,
)

TERMS = [
    ({}, {}),
    ({"softmax_scale": 0.1, "causal": True}, {"scale": 0.1, "causal": True}),
    ({"window_size": (3, -1)}, {"window": (3, None)}),
    ({"window_size": [2, 5], "causal": True}, {"window": (2, 0)}),
    ({"softcap": 0.5, "deterministic": True}, {"softcap": 0.5}),
]


@pytest.mark.parametrize(("given", "meant"), TERMS)
def test_dense_calls_and_their_gradients(given, meant):
    leaves = [x.requires_grad_() for x in qkv(queries=5, keys=9)]
    q, k, v = leaves
    exact = oracle.attention(q, k, v, **meant)[0]
    expected = torch.autograd.grad(exact.square().sum(), leaves)
    packed = torch.stack([k, v], 2)
    for out in (
        fa.flash_attn_func(q, k, v, **given),
        fa.flash_attn_kvpacked_func(q, packed, **given),
    ):
        assert_matches(out.detach(), exact.detach())
        for a, b in zip(torch.autograd.grad(out.square().sum(), leaves), expected, strict=True):
            assert_matches(a, b)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"window_size": torch.tensor([3, 1])}, {"window": (3, 1)}),
        ({"window_size": tuple(torch.tensor([-1, 2]))}, {"window": (None, 2)}),
        ({"window_size": np.array([2, -7])}, {"window": (2, None)}),
        ({"window_size": (-2, -2)}, {}),
        ({"softcap": -1}, {}),
        ({"softcap": torch.tensor(0.5)}, {"softcap": 0.5}),
        ({"softmax_scale": torch.tensor(0.5)}, {"scale": 0.5}),
    ],
)
def test_the_values_that_flash_attn_takes(given, meant):
    q, k, v = qkv(batch=1, queries=5, keys=9)
    for out in (
        fa.flash_attn_func(q, k, v, **given),
        fa.flash_attn_varlen_func(q[0], k[0], v[0], ints([0, 5]), ints([0, 9]), 5, 9, **given)[
            None
        ],
        fa.flash_attn_with_kvcache(q, k, v, num_splits=-1, **given),
    ):
        assert_matches(out, oracle.attention(q, k, v, **meant)[0])


def test_positional_arguments_alibi_and_the_lse_of_a_row_with_no_key():
    (q, k, v), slopes = qkv(queries=5, keys=3), randn(2, 4).abs()
    out, lse, probs = fa.flash_attn_func(
        q, k, v, 0.0, 0.3, True, (-1, -1), 0.0, slopes, False, True
    )
    exact, exact_lse = oracle.attention(q, k, v, scale=0.3, causal=True, alibi_slopes=slopes)
    assert_matches(out, exact)
    assert (lse[..., :2] == INF).all()
    assert_lse_matches(lse[..., 2:], exact_lse[..., 2:])
    assert probs.numel() == 0


def test_dropout_keeps_a_weight_with_the_probability_given():
    qkv = torch.zeros(4, 16, 3, 8, 16, device=DEVICE)
    qkv[:, :, 2] = torch.eye(16, device=DEVICE)[:, None]
    weights = fa.flash_attn_qkvpacked_func(qkv, 0.25) * 16 * 0.75
    assert_matches(weights, weights.round().clamp(0, 1))
    assert abs(weights.mean() - 0.75) < 0.03


def test_packed_sequences():
    qkv, offsets = randn(12, 3, 2, 16), ints([0, 7, 7, 12])
    q, k, v = qkv.unbind(1)
    exact, lse = oracle.attention(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, causal=True)
    tail = {"causal": True, "return_attn_probs": True}
    for results in (
        fa.flash_attn_varlen_func(q, k, v, offsets, offsets, offsets.diff().max(), 7, **tail),
        fa.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], offsets, offsets, 7, 7, **tail),
        fa.flash_attn_varlen_qkvpacked_func(qkv, offsets, 7, **tail),
    ):
        assert_matches(results[0], exact)
        assert_lse_matches(results[1], lse)


@pytest.mark.parametrize(
    ("function", "required"),
    [
        (fa.flash_attn_qkvpacked_func, "qkv"),
        (fa.flash_attn_kvpacked_func, "q kv"),
        (fa.flash_attn_varlen_qkvpacked_func, "qkv cu_seqlens max_seqlen"),
        (
            fa.flash_attn_varlen_kvpacked_func,
            "q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k",
        ),
    ],
)
def test_the_packed_functions_show_flash_attns_parameters(function, required):
    expected = dict.fromkeys(required.split(), inspect.Parameter.empty) | {
        "dropout_p": 0.0, "softmax_scale": None, "causal": False, "window_size": (-1, -1),
        "softcap": 0.0, "alibi_slopes": None, "deterministic": False, "return_attn_probs": False,
    }  # fmt: skip
    found = inspect.signature(function).parameters
    assert [(name, x.default) for name, x in found.items()] == list(expected.items())


def test_a_packed_function_compiles_with_a_window():
    def attend(qkv):
        return fa.flash_attn_qkvpacked_func(qkv, window_size=(2, -2), softcap=-1.0)

    qkv, compiled = randn(1, 6, 3, 2, 16), torch.compile(attend, backend="eager", fullgraph=True)
    assert_matches(compiled(qkv), oracle.attention(*qkv.unbind(2), window=(2, None))[0])


def test_packed_queries_with_paged_keys():
    q, k, v, table = randn(5, 4, 16), *randn(2, 4, 8, 2, 16), ints([[3, 1], [0, 2]])
    offsets = ints([0, 2, 5])
    out = fa.flash_attn_varlen_func(q, k, v, offsets, ints([0, 11, 15]), 3, 11, block_table=table)
    options = {"cu_seqlens_q": offsets, "block_table": table, "kv_lens": ints([11, 4])}
    assert_matches(out, oracle.attention(q, k, v, **options)[0])


def rotated(x, positions, angles, interleaved):
    """Applies RoPE to `x`, `[tokens, heads, dim]`, by complex multiplication."""
    pairs, x = angles.shape[1], x.double()
    real, imaginary = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    if not interleaved:
        real, imaginary = slice(0, pairs), slice(pairs, 2 * pairs)
    z = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[positions, None]).exp()
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x.float()


@pytest.mark.parametrize("number", range(40))
def test_random_steps_with_a_cache(number):
    rng = random.Random(number)
    queries, layout = rng.choice([1, 3]), rng.choice(["rows", "chosen rows", "pages"])
    new = rng.choice([0, queries, queries, 2])
    given, meant = rng.choice(TERMS[:4])
    lengths = rng.choice([[9, 9], [4, 12]])
    pads = rng.choice([[0, 0], [3, 1]])
    q, k, v = qkv(queries=queries, keys=new)
    given = given | {"cache_seqlens": 9 if lengths == [9, 9] else ints(lengths)}
    if any(pads):
        given["cache_leftpad"] = ints(pads)

    caches, rows = torch.full((2, 3, 16, 2, 16), NAN, device=DEVICE), [0, 1]
    if layout != "rows":
        rows = [2, 0]
    for row, pad, length in zip(rows, pads, lengths, strict=True):
        caches[:, row, pad:length] = randn(2, length - pad, 2, 16)
    after, arguments = caches.clone(), caches
    if layout == "chosen rows":
        given["cache_batch_idx"] = ints(rows)
    elif layout == "pages":
        given["block_table"], arguments = ints([[4, 5], [0, 1]]), caches.view(2, 6, 8, 2, 16)

    angles, interleaved = randn(20, 4).double(), rng.random() < 0.5
    rotates = new and rng.random() < 0.7
    if new:
        given |= {"k": k, "v": v}
    if rotates:
        given |= {"rotary_cos": angles.cos().float(), "rotary_sin": angles.sin().float()}
        given |= {} if interleaved else {"rotary_interleaved": False}
    out, lse = fa.flash_attn_with_kvcache(
        q, *arguments, **given, num_splits=rng.choice([0, 2]), return_softmax_lse=True
    )

    for b, (row, pad, length) in enumerate(zip(rows, pads, lengths, strict=True)):
        own_q, own_k = q[b], k[b]
        if rotates:
            own_q = rotated(
                own_q, length + torch.arange(queries) * bool(meant), angles, interleaved
            )
            own_k = rotated(own_k, length + torch.arange(new), angles, interleaved)
        after[:, row, length : length + new] = torch.stack([own_k, v[b]])
        exact = oracle.attention(own_q[None], *after[:, [row], pad : length + new], **meant)
        assert_matches(out[b], exact[0][0])
        assert_lse_matches(lse[b], exact[1][0].nan_to_num(neginf=INF))
    torch.testing.assert_close(caches, after, equal_nan=True)


def test_a_whole_cache_may_be_quantised_and_gives_no_gradient():
    q, k, v = qkv()
    k = accel.quantize_kv(k, "int8")
    out = fa.flash_attn_with_kvcache(q.requires_grad_(), k, v)
    assert not out.requires_grad
    assert_matches(out, oracle.attention(q.detach(), k, v)[0])


def test_a_step_compiles_to_one_graph():
    (q, k, v), caches, table = qkv(keys=1), randn(2, 2, 8, 2, 16), randn(8, 4)

    def step(k_cache, v_cache, lengths):
        return fa.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, table, table, lengths)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    found, expected = (f(*(x.clone() for x in caches), ints([3, 5])) for f in (compiled, step))
    assert_matches(found, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window_size": (1.5, 0)}, "window_size"),
        ({"window_size": ints([1, 2, 3])}, "window_size"),
        ({"window_size": 3}, "window_size"),
        ({"softmax_scale": "1"}, "softmax_scale"),
        ({"softcap": NAN}, "softcap"),
        ({"softcap": "1"}, "softcap"),
        ({"softmax_scale": randn(1).requires_grad_()}, "softmax_scale"),
        ({"cache_seqlens": 41}, "cache_seqlens: expected 0 to 40"),
        ({"cache_seqlens": ints([1])}, "cache_seqlens: expected shape"),
        ({"cache_leftpad": ints([1])}, "cache_leftpad"),
        ({"cache_batch_idx": ints([0, 1]), "block_table": ints([[0], [1]])}, "cache_batch_idx"),
        ({"k": randn(2, 1, 2, 16), "v": randn(2, 1, 2, 16)}, "cache_seqlens"),
        ({"k": randn(2, 1, 2, 16), "v": randn(2, 1, 2, 16), "cache_seqlens": 40}, "cache_seqlens"),
        ({"rotary_cos": randn(40, 4), "rotary_sin": randn(40, 4)}, "rotary_cos"),
        ({"block_table": [[0], [1]], "cache_seqlens": 3}, "block_table"),
        ({"num_splits": 1.5}, "num_splits"),
    ],
)
def test_bad_input_raises_runtime_error_under_its_own_name(options, message):
    with pytest.raises(RuntimeError, match=message):
        fa.flash_attn_with_kvcache(*qkv(), **options)


ROTARY = {"rotary_cos": randn(8, 4), "rotary_sin": randn(8, 4)}
BAD_STEPS = {
    "dtype": ({"q": randn(2, 1, 4, 16).half()}, "dtype"),
    "head size": ({"q": randn(2, 1, 4, 8)}, "k_cache"),
    "heads": ({"q": randn(2, 1, 3, 16)} | ROTARY, "heads"),
    "unrotatable": ({"q": randn(2, 2, 4, 16).double()} | ROTARY, "dtype"),
    "slopes": ({"alibi_slopes": randn(3)}, "alibi_slopes"),
    "splits": ({"num_splits": 1.5}, "num_splits"),
    "padding's shape": ({"cache_leftpad": ints([1])}, "cache_leftpad"),
}
BAD_INDICES = {
    "padding": ({"cache_leftpad": ints([0, 7])}, "cache_seqlens"),
    "earlier page": ({"block_table": ints([[9, 0], [1, 1]]), "cache_seqlens": 9}, "block_table"),
    "position": ({"q": randn(2, 5, 4, 16), "causal": True} | ROTARY, "positions"),
}


def assert_refused_unwritten(step, changes, message):
    (q, k, v), caches = qkv(keys=1), [randn(2, 8, 2, 16) for _ in range(2)]
    before = [x.clone() for x in caches]
    arguments = {"q": q, "k": k, "v": v, "cache_seqlens": ints([3, 5])} | changes
    with pytest.raises((RuntimeError, ValueError), match=message):
        step(k_cache=caches[0], v_cache=caches[1], **arguments)
    torch.testing.assert_close(caches, before, atol=0, rtol=0)


@pytest.mark.parametrize("case", BAD_STEPS)
def test_a_refused_step_writes_nothing(case):
    assert_refused_unwritten(fa.flash_attn_with_kvcache, *BAD_STEPS[case])


@pytest.mark.cpu_only  # A GPU does not read indices on the host.
@pytest.mark.parametrize("case", BAD_INDICES)
def test_a_step_with_a_bad_index_writes_nothing(case):
    assert_refused_unwritten(fa.flash_attn_with_kvcache, *BAD_INDICES[case])


@pytest.mark.cpu_only
@pytest.mark.parametrize("case", [BAD_STEPS["dtype"], BAD_INDICES["earlier page"]])
def test_a_refused_step_writes_nothing_when_compiled(case):
    torch.compiler.reset()
    step = torch.compile(fa.flash_attn_with_kvcache, backend="aot_eager")
    assert_refused_unwritten(step, *case)


def test_a_step_that_no_backend_takes_writes_nothing(monkeypatch):
    monkeypatch.setattr(ATTENTION.backends["sdpa"], "why_not", lambda *_: ["is out of order"])
    monkeypatch.setenv("ACCEL_BACKEND", "sdpa")
    assert_refused_unwritten(fa.flash_attn_with_kvcache, {"softmax_scale": 0.123}, "out of order")


def test_what_is_refused():
    q, k, v = qkv()
    with pytest.raises(RuntimeError, match="k_cache: expected dtype"):
        fa.flash_attn_with_kvcache(q, k.half(), v)
    with pytest.raises(RuntimeError, match="return_attn_probs"):
        fa.flash_attn_func(*qkv(), 0.1, return_attn_probs=True)
    with pytest.raises(RuntimeError, match="qkv: expected 5 axes"):
        fa.flash_attn_qkvpacked_func(randn(2, 4, 2, 2, 16))


@pytest.mark.gpu
def test_a_deterministic_backward_repeats_its_bits():
    leaves = [x.requires_grad_() for x in qkv(queries=2048, keys=2048, dim=64, dtype=torch.half)]
    first, *others = (
        torch.autograd.grad(fa.flash_attn_func(*leaves, deterministic=True).square().sum(), leaves)
        for _ in range(4)
    )
    assert all(all(map(torch.equal, first, other)) for other in others)
