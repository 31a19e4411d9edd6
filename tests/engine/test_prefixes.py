"""Shared prefixes: which groups are found, and that reading them once changes no value."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accel
from accel._calls.prefixes import groups_of
from tests.support import oracle
from tests.support.caches import KINDS, in_kind
from tests.support.harness import DEVICE, NAN, assert_lse_matches, assert_matches, ints, randn

PAGE = 16
TABLE = [
    [0, 1, 2, 7, 8], [3, 4, 9, 10, 0], [0, 1, 2, 11, 12], [13, 14, 0, 0, 0], [3, 4, 15, 0, 0],
    [0, 1, 2, 0, 0], [0, 16, 17, 0, 0],
]  # fmt: skip
LENS = [80, 50, 65, 20, 33, 48, 40]


def groups(table, lens, page_size=PAGE):
    return groups_of(accel.find_prefixes(ints(table), ints(lens), page_size))


def test_several_groups_and_sequences_in_none():
    assert groups(TABLE, LENS) == [(3, [0, 2, 5]), (2, [1, 4])]


def test_a_page_that_all_share_does_not_hide_longer_prefixes():
    table = [[0, 1, 2, 3], [0, 4, 5, 6], [0, 1, 2, 3], [0, 4, 5, 6], [0, 7, 8, 9], [0, 10, 11, 12]]
    assert groups(table, [4] * 6, 1) == [(4, [0, 2]), (4, [1, 3]), (1, [4, 5])]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(-1, 2), min_size=4, max_size=4), st.integers(-1, 9)),
        max_size=9,
    )
)
def test_a_group_shares_only_whole_pages_that_are_the_same(rows):
    table, lens = [row for row, _ in rows], [length for _, length in rows]
    found = groups_of(accel.find_prefixes(ints(table).view(-1, 4), ints(lens), 2))
    members = [b for _, group in found for b in group]
    assert len(members) == len(set(members))
    for pages, group in found:
        assert len(group) > 1
        assert len({tuple(table[b][:pages]) for b in group}) == 1
        assert 0 < 2 * pages <= min(lens[b] for b in group)


def shared_call(queries=1, kind=None, heads=(4, 2), dim=64):
    """`queries` is a number for each sequence, or a list of them for packed queries."""
    k, v = (in_kind(randn(18, PAGE, heads[1], dim, dtype=torch.float16), kind) for _ in "kv")
    options = {"block_table": ints(TABLE), "kv_lens": ints(LENS)}
    shape = (len(LENS), queries) if isinstance(queries, int) else (sum(queries),)
    if len(shape) == 1:
        options |= {"cu_seqlens_q": ints([0, *queries]).cumsum(0), "max_seqlen_q": max(queries)}
    return randn(*shape, heads[0], dim, dtype=torch.float16), k, v, options


def check(harness, q, k, v, options):
    prefixes = accel.find_prefixes(options["block_table"], options["kv_lens"], PAGE)
    out, lse = harness(q, k, v, prefixes=prefixes, return_lse=True, **options)
    expected = oracle.attention(q, k, v, **options)
    assert_matches(out, expected[0])
    assert_lse_matches(lse, expected[1])


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_every_format_gives_the_values_without_prefixes(each, kind):
    check(each, *shared_call(kind=kind))


@pytest.mark.parametrize("queries", [3, [2, 0, 3, 1, 1, 2, 0], [1, 1, 40, 1, 2, 1, 1]])
@pytest.mark.parametrize("option", ["causal", "terms", "draft_mask", "window"])
def test_queries_and_options(each, queries, option):
    q, k, v, options = shared_call(queries)
    most = options.get("max_seqlen_q", 3)
    options |= {
        "causal": {"causal": True},
        "terms": {"sinks": randn(4), "softcap": 2.0, "scale": 0.3},
        "draft_mask": {"draft_mask": randn(len(LENS), most, most) > 0},
        "window": {"window": (20, 0)},
    }[option]
    check(each, q, k, v, options)


@pytest.mark.parametrize("kind", [None, "fp8"])
def test_a_large_group_with_a_long_prefix(triton, monkeypatch, forgetful, kind):
    monkeypatch.setattr("accel.op_builder.attention.backends.hopper.LEAST_PRODUCTS", 0)
    batch, pages = 19, 50
    table = torch.cat(
        [torch.arange(pages).expand(batch, -1), pages + torch.arange(batch)[:, None]], 1
    )
    k, v = (in_kind(randn(pages + batch, PAGE, 1, 64, dtype=torch.float16), kind) for _ in "kv")
    options = {
        "block_table": table.to(DEVICE),
        "kv_lens": ints([pages * PAGE + b % 17 for b in range(batch)]),
    }
    check(triton, randn(batch, 2, 4, 64, dtype=torch.float16), k, v, options | {"causal": True})


def test_only_a_leaders_copy_of_a_prefix_is_read(triton):
    q, k, v, options = shared_call()
    prefixes = accel.find_prefixes(options["block_table"], options["kv_lens"], PAGE)
    expected = oracle.attention(q, k, v, **options)[0]
    k[5] = v[5] = NAN
    options["block_table"][2, :3] = options["block_table"][4, :2] = 5
    assert_matches(triton.unchecked(q, k, v, prefixes=prefixes, **options), expected)


@pytest.mark.cpu_only
def test_the_fall_back_reads_each_prefix_once(monkeypatch):
    from accel.kernels.fallback import reference

    read, attend = [], reference.attend
    monkeypatch.setattr(
        reference, "attend", lambda x: read.append(len(x.k) * x.k.shape[2]) or attend(x)
    )
    q, k, v, options = shared_call()
    prefixes = accel.find_prefixes(options["block_table"], options["kv_lens"], PAGE)
    accel.attention(q, k, v, prefixes=prefixes, backend="reference", **options)
    # Sequence 5's query lies inside its prefix, so it reads its own.
    assert sum(read) == sum(LENS) - (3 + 2) * PAGE


def test_explain_says_when_prefixes_are_not_shared(each):
    q, k, v, options = shared_call()
    options["prefixes"] = accel.find_prefixes(options["block_table"], options["kv_lens"], PAGE)
    backend = each.backend.replace("masked", "sdpa")
    plan = accel.explain(q, k, v, window=(9, 0), backend=backend, **options)
    assert "prefixes are read for each sequence with window" in plan.notes


def test_garbage_prefixes_stay_in_bounds(triton):
    q, k, v, options = shared_call([2, 0, 3, 1, 1, 2, 0])
    extremes = ints([-(2**31), -1, 0, 1, 2, 6, 7, 2**31 - 1])
    for _ in range(4):
        prefixes = extremes[torch.randint(len(extremes), (len(LENS), 4))]
        assert triton.unchecked(q, k, v, prefixes=prefixes, **options).shape == q.shape


def test_bad_prefixes_are_refused():
    q, k, v, options = shared_call()
    table, lens = options["block_table"], options["kv_lens"]
    with pytest.raises(ValueError, match=r"prefixes: expected shape \[batch=7"):
        accel.attention(q, k, v, prefixes=accel.find_prefixes(table[:3], lens[:3], PAGE), **options)
    with pytest.raises(ValueError, match="prefixes: expected None without block_table"):
        accel.attention(q, k[:7], v[:7], prefixes=accel.find_prefixes(table, lens, PAGE))
    for arguments, name in [
        ((table[0], lens, PAGE), "block_table"),
        ((table, lens[:2], PAGE), "kv_lens"),
        ((table, lens.float(), PAGE), "kv_lens"),
        ((table, lens, 0), "page_size"),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"^{name}: "):
            accel.find_prefixes(*arguments)


@pytest.mark.cpu_only
def test_prefixes_of_another_table_are_refused_on_a_cpu():
    q, k, v, options = shared_call()
    stale = accel.find_prefixes(options["block_table"].flip(0), options["kv_lens"].flip(0), PAGE)
    with pytest.raises(ValueError, match="prefixes: expected the result of find_prefixes for this"):
        accel.attention(q, k, v, prefixes=stale, **options)


def whole_step(q, k, v, block_table, kv_lens):
    prefixes = accel.find_prefixes(block_table, kv_lens, PAGE)
    return accel.attention(q, k, v, block_table=block_table, kv_lens=kv_lens, prefixes=prefixes)


def test_finding_and_attending_compile_to_one_graph():
    q, k, v, options = shared_call()
    out = torch.compile(whole_step, backend="aot_eager", fullgraph=True)(q, k, v, **options)
    assert_matches(out, oracle.attention(q, k, v, **options)[0])


@pytest.mark.graphs
def test_a_graph_finds_new_groups_at_each_replay():
    (q, k, v, options), graph = shared_call(), torch.cuda.CUDAGraph()
    whole_step(q, k, v, **options)
    with torch.cuda.graph(graph):
        out = whole_step(q, k, v, **options)
    for table in (TABLE[::-1], TABLE[:1] * 7, torch.randint(18, (7, 5)).tolist()):
        options["block_table"].copy_(ints(table))
        graph.replay()
        assert_matches(out, oracle.attention(q, k, v, **options)[0])


def test_finding_exports_for_any_batch():
    class Find(torch.nn.Module):
        def forward(self, table, lens):
            return accel.find_prefixes(table, lens, 16)

    table, lens, batch = ints(TABLE), ints([80] * len(TABLE)), {0: torch.export.Dim("batch", min=2)}
    exported = torch.export.export(Find(), (table, lens), dynamic_shapes=(batch, batch)).module()
    assert torch.equal(exported(table[:4], lens[:4]), Find()(table[:4], lens[:4]))
