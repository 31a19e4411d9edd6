"""The Hopper kernel against the oracle. It waits on barriers, so every test has a deadline."""

import random

import pytest
import torch

import accel
from accel.op_builder.attention.backends import fused_sdpa
from tests.support import oracle
from tests.support.harness import assert_matches, ints, qkv, randn
from tests.support.steps import check_step, step

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("small_hopper_calls")]

BF16 = torch.bfloat16
CASES = {
    "pages": {"causal": True, "dtype": BF16},
    "small pages": {"layout": 8, "heads": (7, 1), "dims": (64, 64), "causal": True},
    "odd pages": {"layout": 48, "heads": (3, 3), "dims": (72, 40), "start": 5, "margin": 3},
    "large pages": {"layout": 256, "dims": (256, 256), "window": (150, 0), "dtype": BF16},
    "unequal heads": {"dims": (256, 128), "causal": True, "margin": 9},
    "window": {"window": (70, 9), "start": 21, "softcap": 3.0},
    "ragged": {"layout": "ragged", "dims": (192, 128), "causal": True, "align": "top_left"},
    "packed": {"layout": "packed", "heads": (12, 12), "causal": True, "margin": 70, "dtype": BF16},
    "terms": {"layout": "ragged", "dims": (64, 128), "scale": -0.1, "margin": 4, "terms": True},
    "latent": {"heads": (128, 1), "dims": (576, 512), "causal": True, "dtype": BF16},
    "narrow latent": {"layout": 64, "heads": (16, 1), "dims": (576, 512), "causal": True},
    "fp8": {"kind": "fp8", "causal": True, "dtype": BF16},
    "fp8 per head": {"kind": "fp8 per head", "layout": "ragged", "dims": (256, 256)},
    "bare e5m2": {"kind": "bare e5m2", "dims": (64, 64), "window": (40, 0), "dtype": BF16},
    "int8": {"kind": "int8", "layout": "packed", "dims": (192, 128), "start": 3, "dtype": BF16},
    "narrow int8": {
        "kind": "int8",
        "heads": (7, 1),
        "dims": (64, 128),
        "causal": True,
        "dtype": BF16,
    },
    "int8 per tensor": {"kind": "int8 per tensor", "causal": True, "dtype": BF16},
}
LENGTHS = [
    [(130, 130), (0, 0), (1, 1), (0, 700), (70, 0), (1, 129), (64, 64), (3, 128), (200, 77)],
    [(90, 2500), (1, 1900)],  # So few tiles of rows that keys are split.
    [(1, n % 41) for n in range(300)] + [(100, 600)],
]


def assert_on_hopper(q, k, v, options):
    notes = accel.explain(q, k, v, backend="triton", **options).notes
    assert any(note.removeprefix("prompts: ").startswith("the Hopper kernel") for note in notes), (
        notes
    )
    assert not any("needs" in note or "could not" in note for note in notes), notes


@pytest.mark.parametrize("name", CASES)
def test_steps_match_the_oracle(triton, name):
    case, rng = dict(CASES[name]), random.Random(name)
    has_terms = case.pop("terms", False)
    drawn = [(rng.choice([1, rng.randint(0, 300)]), rng.randint(0, 900)) for _ in range(9)]
    for lengths in [*LENGTHS, [*drawn, (100, 900)]]:
        if has_terms:
            case |= {"sinks": randn(8), "alibi_slopes": randn(len(lengths), 8).abs() / 64}
        q, k, v, options = step(lengths, **case)
        options["max_seqlen_q"] = max(queries for queries, _ in lengths)
        assert_on_hopper(q, k, v, options | {"return_lse": True})
        first, _ = check_step(triton, q, k, v, options)
        assert torch.equal(triton(q, k, v, return_lse=True, **options)[0], first)


def test_dense_calls_with_broadcast_keys_and_more_pieces_than_programs(triton):
    q, k, v = qkv(batch=5, queries=700, keys=700, heads=16, kv_heads=4, dim=64, dtype=BF16)
    for caches in [(k, v), (k[:1].expand_as(k), v[:, :, :1].expand_as(v))]:
        assert_on_hopper(q, *caches, {"causal": True, "return_lse": True})
        triton.check(q, *caches, causal=True)


@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 2), (128, 1), (96, 1)])
def test_queries_with_any_strides(triton, heads, kv_heads):
    q, k, v = qkv(
        batch=2, queries=150, keys=150, heads=heads, kv_heads=kv_heads, dim=64, dtype=BF16
    )
    fused = torch.cat([q, torch.full_like(q, torch.nan)], -1)[..., :64]
    for view in (fused, q.transpose(1, 2).contiguous().transpose(1, 2), q[:1, :, :1].expand_as(q)):
        assert_on_hopper(view, k, v, {"causal": True, "return_lse": True})
        triton.check(view, k, v, causal=True)


@pytest.mark.parametrize("queries", [1, 2])
def test_latent_decode_with_64_heads(triton, queries):
    q, k, v, options = step(
        [(queries, n) for n in (700, 64, 2, 3000)], heads=(64, 1), dims=(576, 512)
    )
    del options["cu_seqlens_q"]
    q = q.unflatten(0, (4, queries))
    assert_on_hopper(q, k, v, options | {"causal": True, "return_lse": True})
    check_step(triton, q, k, v, options | {"causal": True})


def test_garbage_indices_stay_in_bounds_and_never_hang(triton):
    q, k, v, options = step(LENGTHS[1] * 4, dtype=BF16, causal=True, max_seqlen_q=90)
    k, v = k.nan_to_num(), v.nan_to_num()
    extremes = ints([-(2**31), -1, 0, 1, 90, 363, 2500, 2**31 - 1])
    for _ in range(30):
        for name in ("cu_seqlens_q", "kv_lens", "block_table"):
            options[name] = extremes[torch.randint(len(extremes), options[name].shape)]
        triton(q, k, v, return_lse=True, **options)
    check_step(triton, *step(LENGTHS[1], dtype=BF16, causal=True, max_seqlen_q=90))


def test_a_graph_replays_with_any_mix_of_lengths(triton):
    q, k, v, options = step([(100, 900)] * 4, dtype=BF16, causal=True, max_seqlen_q=400)
    k, v, graph = k.nan_to_num(), v.nan_to_num(), torch.cuda.CUDAGraph()
    triton(q, k, v, return_lse=True, **options)
    with torch.cuda.graph(graph):
        out, _ = triton(q, k, v, return_lse=True, **options)
    for offsets in ([0, 1, 2, 3, 4], [0, 400, 400, 400, 400], [7, 8, 300, 301, 390], [0] * 5):
        options["cu_seqlens_q"].copy_(ints(offsets))
        options["kv_lens"].copy_(torch.randint(900, (4,)))
        graph.replay()
        assert_matches(out, oracle.attention(q, k, v, **options)[0])


@pytest.mark.parametrize(
    ("length", "dim", "causal", "backend"),
    [
        (4096, 128, True, "triton"),
        (1024, 128, False, "triton"),
        (1024, 64, True, "sdpa"),
        (4096, 64, False, "sdpa"),
    ],
)
def test_cudnn_keeps_only_the_dense_calls_that_it_wins(monkeypatch, length, dim, causal, backend):
    monkeypatch.setattr(fused_sdpa, "_cudnn_shapes", set())
    tensors = qkv(4, length, length, dim=dim, dtype=BF16)
    assert accel.explain(*tensors, causal=causal).backend == backend


def test_explain_says_why_the_portable_kernel_serves(triton, monkeypatch):
    q, k, v, options = step([(300, 300)], layout=3, causal=True)
    notes = accel.explain(q, k, v, **options).notes
    assert "the Hopper kernel needs pages of a multiple of 8 slots" in notes

    monkeypatch.setattr("accel.kernels.hopper.launch.Hopper.bind", lambda _: 1 / 0)
    q, k, v, options = step([(300, 300)], causal=True)
    with pytest.warns(accel.FallbackWarning, match="in place of Hopper's.*ZeroDivisionError"):
        check_step(triton, q, k, v, options)
    assert "ZeroDivisionError" in str(accel.explain(q, k, v, **options))
