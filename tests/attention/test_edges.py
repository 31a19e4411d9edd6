"""Inputs on which attention libraries are known to go wrong, on every backend."""

import math
import sys

import numpy
import pytest
import torch

import accel
from tests.support import oracle
from tests.support.caches import in_kind, stored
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


@pytest.mark.parametrize("poison", [NAN, INF])
@pytest.mark.parametrize("paged", [False, True])
def test_unused_slots_never_reach_the_output(each, poison, paged):
    q, k, v = qkv(keys=16, heads=2)
    k[0, 1:], v[0, 1:] = poison, poison
    table = ints([[0], [1]]) if paged else None
    out, _ = each.check(q, k, v, kv_lens=ints([1, 16]), block_table=table)
    torch.testing.assert_close(out[0, 0], v[0, 0])


def test_slots_outside_the_window_are_unused_too(each):
    q, k, v = qkv(keys=200, queries=2)
    clean = k.clone(), v.clone()
    k[:, :188], v[:, :188] = NAN, NAN
    each.check(q, k, v, clean, window=(10, 0), kv_lens=ints([200, 200]))


@pytest.mark.parametrize("num_splits", [None, 1, 4, 1000])
def test_empty_splits_weigh_nothing(each, num_splits):
    each.check(*qkv(keys=700, heads=2, kv_heads=1), kv_lens=ints([1, 700]), num_splits=num_splits)


@pytest.mark.parametrize("hidden", [False, -INF])
def test_a_fully_masked_row_is_zero(each, hidden):
    shown = True if hidden is False else 0.0
    bias = torch.tensor([[shown, hidden], [hidden, hidden]], device=DEVICE)
    out, lse = each.check(*qkv(queries=2, keys=2), bias=bias)
    assert (out[:, 1] == 0).all()
    assert (lse[..., 1] == -INF).all()


@pytest.mark.parametrize("num_splits", [None, 3])
@pytest.mark.parametrize("bias_dtype", [torch.float32, torch.bfloat16])
def test_a_row_of_finfo_min_averages_the_values(each, num_splits, bias_dtype):
    q, k, v = qkv(batch=1, keys=150, heads=2)
    bias = torch.full((150,), torch.finfo(bias_dtype).min, dtype=bias_dtype, device=DEVICE)
    out, lse = each(q, k, v, bias=bias, num_splits=num_splits, return_lse=True)
    assert_matches(out, v.mean(1, keepdim=True))
    assert_matches(each(q, k, v, bias=bias, num_splits=num_splits), v.mean(1, keepdim=True))
    assert (lse == bias[0]).all()


def test_no_keys_give_zero_and_minus_infinity(each):
    for tensors, options in [(qkv(), {"kv_lens": ints([0, 0])}), (qkv(keys=0), {})]:
        out, lse = each.check(*tensors, **options)
        assert (out == 0).all()
        assert (lse == -INF).all()


def test_a_sink_alone_is_the_lse(each):
    sinks = randn(4)
    _, lse = each.check(*qkv(), kv_lens=ints([0, 3]), sinks=sinks)
    torch.testing.assert_close(lse[0, :, 0], sinks)


def test_the_lse_is_a_natural_log_without_padding(each):
    q, k, v = qkv(batch=1, queries=16, keys=2, heads=2, dim=128, dtype=torch.float16)
    _, lse = each(q * 0, k, v, return_lse=True)
    assert_lse_matches(lse, torch.full((1, 2, 16), math.log(2), device=DEVICE))


@pytest.mark.parametrize(("heads", "kv_heads"), [(7, 1), (12, 2), (64, 1), (130, 1), (5, 5)])
def test_any_gqa_ratio(each, heads, kv_heads):
    each.check(*qkv(keys=150, heads=heads, kv_heads=kv_heads, dtype=torch.float16))


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(1, 1), (8, 8), (72, 72), (80, 80), (96, 96), (192, 192), (192, 128), (64, 256), (512, 512)],
)
def test_any_head_size(each, dim, value_dim):
    each.check(*qkv(batch=1, keys=150, dim=dim, value_dim=value_dim, dtype=each.dtypes[-1]))


@pytest.mark.parametrize("page", [1, 3, 16, 48, 256])
def test_any_page_size(each, page):
    q, k, v = qkv(keys=2 * page, dtype=torch.float16)
    lens, order = ints([page + 1, 2 * page]), ints([2, 0, 3, 1])
    pools = [x.view(4, page, 2, 16)[order.argsort()] for x in (k, v)]
    out = each(q, *pools, kv_lens=lens, block_table=order.view(2, 2))
    assert_matches(out, oracle.attention(q, k, v, kv_lens=lens)[0])


def test_ragged_last_tiles(each):
    each.check(*qkv(batch=5, keys=129, dtype=torch.float16), kv_lens=ints([1, 63, 64, 65, 129]))


@pytest.mark.parametrize(("batch", "queries"), [(0, 1), (2, 0)])
def test_an_empty_batch(each, batch, queries):
    out, lse = each(*qkv(batch, queries, value_dim=8), kv_lens=ints([3] * batch), return_lse=True)
    assert (out.shape, lse.shape) == ((batch, queries, 4, 8), (batch, 4, queries))


@pytest.mark.parametrize("offsets", [[0, 2, 2, 5], [0, 0, 1, 3], [0, 0, 0, 0]])
def test_packed_sequences_without_queries_and_rows_without_a_sequence(each, offsets):
    _, k, v = qkv(batch=3)
    out, _ = each.check(randn(5, 4, 16), k, v, cu_seqlens_q=ints(offsets), causal=True)
    assert (out[offsets[-1] :] == 0).all()


def test_a_mixed_batch_of_prefill_and_decode(each):
    _, k, v = qkv(batch=4, keys=200, dtype=torch.float16)
    q, offsets = randn(73, 4, 16, dtype=torch.float16), ints([0, 1, 71, 72, 73])
    each.check(q, k, v, cu_seqlens_q=offsets, kv_lens=ints([200, 90, 0, 7]), causal=True)


def test_more_sequences_than_one_scan(each):
    lens = torch.randint(0, 4, (300,)).to(DEVICE)
    lens[257] = 500
    each.check(*qkv(batch=300, keys=500, heads=1, kv_heads=1, dtype=torch.float16), kv_lens=lens)


def test_int64_and_strided_metadata(each):
    q, k, v = qkv(batch=4, keys=8)
    table = ints([[3, 9, 1, 9], [0, 9, 2, 9]], torch.int64)[:, ::2]
    each.check(q[:2], k, v, kv_lens=ints([11, 99, 16, 99], torch.int64)[::2], block_table=table)


def test_padding_rows(each):
    out, lse = each.check(
        *qkv(keys=16), kv_lens=ints([5, 0]), block_table=ints([[0, -1], [-1, -1]])
    )
    assert (out[1] == 0).all()
    assert (lse[1] == -INF).all()


def test_strided_queries(each):
    _, k, v = qkv()
    each.check(randn(2, 1, 8, 16)[:, :, 1:5], k, v)
    each.check(randn(2, 1, 4, 32)[..., ::2], k, v)


def test_compact_expanded_and_copied_heads_agree(each):
    q, k, v = qkv(kv_heads=1)
    expanded = [x.expand(-1, -1, 4, -1) for x in (k, v)]
    for cache in ((k, v), expanded, [x.contiguous() for x in expanded]):
        each.check(q, *cache, clean=(k, v))


def test_causal_is_aligned_to_the_last_key(each):
    q, k, v = qkv(keys=2)
    assert_matches(each(q, k, v, causal=True), oracle.attention(q, k, v)[0])
    out, _ = each.check(*qkv(queries=5, keys=2), causal=True)
    assert (out[:, :3] == 0).all()
    assert (out[:, 3:] != 0).all()


def test_a_window_includes_both_ends(each):
    q, k, v = qkv(batch=1, keys=4, heads=1, kv_heads=1)
    v[:] = torch.arange(4.0).view(1, 4, 1, 1)
    assert_matches(each(q * 0, k, v, window=(1, 0)), torch.full_like(q, 2.5))
    assert_matches(each(q * 0, k, v, window=(10**12, 10**12)), torch.full_like(q, 1.5))


OPTIONS = {
    "scale": lambda: 0.9,
    "causal": lambda: True,
    "window": lambda: (4, 1),
    "kv_lens": lambda: ints([9, 30]),
    "kv_starts": lambda: ints([9, 30]),
    "block_table": lambda: ints([[1], [0]]),
    "bias": lambda: randn(2, 4, 3, 40),
    "softcap": lambda: 0.5,
    "alibi_slopes": lambda: randn(4).abs(),
    "sinks": lambda: randn(4) + 3,
}


@pytest.mark.parametrize("name", OPTIONS)
def test_no_option_is_ignored(each, name):
    q, k, v = qkv(queries=3)
    out, _ = each.check(q, k, v, **{name: OPTIONS[name]()})
    assert (out - oracle.attention(q, k, v)[0]).abs().max() > 0.02


def test_a_large_soft_cap_keeps_fp32_accuracy(each):
    each.check(*qkv(), softcap=1e4)


def test_large_scores_do_not_overflow(each):
    q, k, v = qkv(keys=150, dtype=torch.float16)
    each.check(q * 200, k * 200, v)


def test_fp32_is_not_tf32(each):
    q, k, v = qkv(keys=64, dim=64)
    expected = oracle.attention(q, k, v)[0]
    assert (each(q, k, v) - expected).norm() / expected.norm() < 2e-6


def test_partial_results_are_not_rounded(each):
    q, k, v = qkv(batch=1, keys=8192, heads=4, kv_heads=1, dtype=each.dtypes[-1])
    expected = oracle.attention(q, k, v)[0]
    whole, split = ((each(q, k, v, num_splits=n) - expected).norm() for n in (1, 32))
    assert split < 1.3 * whole


def test_tritons_merge_tree_of_several_levels(triton):
    q, k, v = qkv(batch=1, keys=2500, heads=32, kv_heads=1, dim=256, dtype=torch.float16)
    for num_splits in (17, 5, 17):  # Each launch must leave the counters as it found them.
        triton.check(q, k, v, num_splits=num_splits)


class TestValuesOnTheDeviceAreBounded:
    """Caches lie inside a field of NaN, so that a stray read shows."""

    @staticmethod
    def fenced(x):
        return torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1) + (8, 8), value=NAN)[8:-8]

    @pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
    def test_lengths_and_starts(self, each, dtype):
        q, k, v = qkv(batch=4, keys=20)
        huge = torch.iinfo(dtype).max
        out = each.unchecked(
            q, self.fenced(k), self.fenced(v),
            kv_lens=ints([huge, -3, 15, 9], dtype), kv_starts=ints([-huge, 2, 10, huge], dtype),
        )  # fmt: skip
        clamped = {"kv_lens": ints([20, 0, 10, 0]), "kv_starts": ints([0, 2, 10, 20])}
        assert_matches(out, oracle.attention(q, k, v, **clamped)[0])

    def test_pages(self, each):
        q, k, v = qkv(keys=16)
        table, lens = ints([[7], [-5]]), ints([17, 16])
        out = each.unchecked(q, self.fenced(k), self.fenced(v), kv_lens=lens, block_table=table)
        assert_matches(out, oracle.attention(q, k, v, block_table=ints([[1], [0]]))[0])

    def test_offsets(self, each):
        q, k, v = (self.fenced(randn(9, 2, 16)) for _ in "qkv")
        wild = ints([4, 2**31 - 1, -7, 3])
        out = each.unchecked(
            q, k, v, cu_seqlens_q=wild, cu_seqlens_k=wild.flip(0), max_seqlen_q=2, max_seqlen_k=2,
            bias=self.fenced(randn(2, 2)),
        )  # fmt: skip
        assert out.isfinite().all()


@pytest.mark.parametrize("side", [sys.maxsize, 10**30, numpy.uint32(100), numpy.int32(2**31 - 1)])
def test_a_wide_window_does_not_overflow(each, side):
    tensors, lens = qkv(queries=2), ints([40, 7])
    out = each(*tensors, kv_lens=lens, window=(side, side))
    assert_matches(out, oracle.attention(*tensors, kv_lens=lens)[0])


def test_another_default_device(each):
    tensors, options = qkv(), {"kv_lens": ints([40, 7]), "block_table": ints([[1], [0]])}
    with torch.device("meta"):
        out = each(*tensors, **options)
    assert_matches(out, oracle.attention(*tensors, **options)[0])


@pytest.mark.parametrize("causal", [False, True])
def test_each_draft_attends_as_its_own_branch_would(each, causal):
    q, k, v = qkv(batch=1, queries=5, keys=67)  # The drafts straddle two tiles.
    branches = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]]
    mask = torch.tensor([[[j in branch for j in range(5)] for branch in branches]], device=DEVICE)
    out = each(q, k, v, draft_mask=mask, causal=causal)
    for node, branch in enumerate(branches):
        seen = [*range(62), *(62 + j for j in branch)]
        alone = oracle.attention(q[:, node : node + 1], k[:, seen], v[:, seen])[0]
        assert_matches(out[:, node : node + 1], alone)


@pytest.mark.parametrize("kind", ["fp8", "int4 in 2", "mxfp4", "xformers fp8", "bare e5m2"])
@pytest.mark.parametrize("poison", [NAN, INF])
def test_unused_slots_may_hold_any_codes_and_scales(each, kind, poison):
    q, k, v = qkv(batch=1, keys=16, heads=2, dim=32)
    k, v = in_kind(k, kind), in_kind(v, kind)
    for part in (*stored(k), *stored(v)):
        value = NAN if part.dtype == torch.float8_e4m3fn else poison  # It has no infinity.
        part[:, 1:] = value if part.is_floating_point() else 255
    out = each(q, k, v, kv_lens=ints([1]), block_table=ints([[0]]))
    assert_matches(out, oracle.dequantized(v)[:, :1])


def test_triton_reads_a_latent_cache_once(triton):
    q, k, _ = qkv(heads=16, kv_heads=1, dim=576, dtype=torch.float16)
    for v, is_shared in ((k[..., :512], True), (k[..., 64:], False), (k.clone()[..., :512], False)):
        assert ("read with it" in str(accel.explain(q, k, v, backend="triton"))) == is_shared
        triton.check(q, k, v)


@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (70, 40), (0, 40), (1, 0)])
def test_an_fp32_result_is_not_rounded_to_the_queries_dtype(each, queries, keys):
    q, k, v = qkv(queries=queries, keys=keys, dtype=torch.float16)
    q = torch.zeros_like(q)  # Every weight is then exact.
    if each.backend == "ipex":
        with pytest.raises(accel.BackendError, match="out_dtype"):
            each(q, k, v, out_dtype=torch.float32)
        return
    out = each(q, k, v, out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_matches(out, oracle.attention(q, k, v)[0])
