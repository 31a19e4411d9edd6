"""With `draft_depths`, each token of a tree gets the result of decoding its own branch."""

from itertools import accumulate

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import accel
from tests.support import oracle
from tests.support.caches import in_kind
from tests.support.harness import BACKENDS, DEVICE, Harness, assert_matches, ints, qkv, randn

TREES = st.integers(1, 12).flatmap(lambda n: st.tuples(*(st.integers(-1, i - 1) for i in range(n))))
"""Each token's parent, or -1."""


def branches_of(parents):
    branches = []
    for token, parent in enumerate(parents):
        branches.append([*(branches[parent] if parent >= 0 else []), token])
    return branches


def draft_options(trees):
    width = max(map(len, trees))
    mask = torch.zeros(len(trees), width, width, dtype=torch.bool, device=DEVICE)
    for b, tree in enumerate(trees):
        for token, branch in enumerate(branches_of(tree)):
            mask[b, token, branch] = True
    return {"draft_mask": mask, "draft_depths": mask.sum(-1) - 1}


def by_branch(q, k, v, parents, past, **options):
    """One sequence's `[tokens, heads, dim]`, from plain decode steps."""
    outs = []
    for token, branch in enumerate(branches_of(parents)):
        slots = [*range(past), *(past + i for i in branch)]
        outs.append(
            oracle.attention(q[None, [token]], k[None, slots], v[None, slots], **options)[0]
        )
    return torch.cat(outs)[:, 0]


@pytest.mark.parametrize("backend", [x for x in BACKENDS if x != "native"])
@settings(max_examples=12, derandomize=True, deadline=None)
@example([((-1, 0, 0, 0, 3), 8)], 3, False, None)
@example([((-1, *[0] * 35, 1, 36), 100), ((-1,), 0)], 29, True, None)
@given(
    sequences=st.lists(st.tuples(TREES, st.integers(0, 70)), min_size=1, max_size=3),
    left=st.sampled_from([None, 0, 1, 3, 40]),
    has_alibi=st.booleans(),
    kind=st.sampled_from([None, "int8"]),
)
def test_a_tree_under_a_window_and_alibi(backend, sequences, left, has_alibi, kind):
    torch.manual_seed(0)
    trees, pasts = zip(*sequences, strict=True)
    starts = [0, *accumulate(map(len, trees))]
    _, k, v = qkv(len(trees), keys=140, kv_heads=1)
    for b, past in enumerate(pasts):  # Slots that no token's window holds are never read.
        k[b, : max(past - left, 0) if left is not None else 0] = torch.nan
    q, k, v = randn(starts[-1], 4, 16), in_kind(k, kind), in_kind(v, kind)
    options = {"causal": True, "window": (left, None)}
    options["alibi_slopes"] = randn(4).abs() if has_alibi else None

    found = Harness(backend)(
        q, k, v, cu_seqlens_q=ints(starts), max_seqlen_q=max(map(len, trees)),
        kv_lens=ints([past + len(tree) for tree, past in sequences]), **draft_options(trees),
        **options,
    )  # fmt: skip
    keys, values = (oracle.dequantized(x).nan_to_num() for x in (k, v))
    for b, (tree, past) in enumerate(sequences):
        rows = slice(starts[b], starts[b + 1])
        assert_matches(found[rows], by_branch(q[rows], keys[b], values[b], tree, past, **options))


@pytest.mark.filterwarnings("ignore::accel.FallbackWarning")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_tree_has_gradients(is_compiled):
    tree, options = (-1, 0, 0, 0, 3), {"window": (3, 0)}
    leaves = [x.requires_grad_() for x in qkv(1, 5, 13)]
    torch.compiler.reset()
    compiled = torch.compile(accel.attention, backend="aot_eager", fullgraph=True)
    out = (compiled if is_compiled else accel.attention)(
        *leaves, **draft_options([tree]), **options
    )
    exact = by_branch(*(x[0] for x in leaves), tree, 8, **options)
    gradients = (torch.autograd.grad(x.square().sum(), leaves) for x in (out, exact))
    for found, expected in zip(*gradients, strict=True):
        assert_matches(found, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"draft_mask": None}, "expected a draft_mask"),
        ({"align": "top_left"}, "expected a draft_mask too, and align"),
        ({"draft_depths": ints([[0, 1]])}, "expected shape"),
        pytest.param({"draft_depths": ints([[1, 2, 2]])}, "0 to 0", marks=pytest.mark.cpu_only),
        pytest.param({"draft_depths": ints([[0, -1, 1]])}, "0 to 1", marks=pytest.mark.cpu_only),
    ],
)
def test_bad_depths_are_refused(changes, message):
    with pytest.raises(ValueError, match=f"^draft_depths.*{message}"):
        accel.attention(*qkv(1, 3, 9), **draft_options([(-1, 0, 0)]) | changes)
