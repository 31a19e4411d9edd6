import pytest
import torch

import accel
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

pytestmark = pytest.mark.parametrize("backend", ["triton", "reference"])


def partials(q, k, v, sizes, **options):
    pieces = zip(k.split(sizes, 1), v.split(sizes, 1), strict=True)
    results = [oracle.attention(q, *piece, **options) for piece in pieces]
    return [out.to(q.dtype) for out, _ in results], [lse.float() for _, lse in results]


@pytest.mark.parametrize("sizes", [[3136], [3072, 64], [0, 3000, 0, 136], [49] * 64])
@pytest.mark.parametrize("stack", [list, tuple, torch.stack])
def test_merging_equals_one_pass(backend, sizes, stack):
    q, k, v = qkv(queries=3, keys=3136, value_dim=24, dtype=torch.float16)
    outs, lses = partials(q, k, v, sizes)
    out, lse = accel.merge(stack(outs), stack(lses), backend=backend)
    expected, expected_lse = oracle.attention(q, k, v)
    assert out.dtype == torch.float16
    assert_matches(out, expected)
    assert_lse_matches(lse, expected_lse)


def test_packed_and_strided_parts(backend):
    _, k, v = qkv()
    q, offsets = randn(70, 4, 16), ints([0, 60, 70])
    outs, lses = (
        torch.stack(x, -1).movedim(-1, 0) for x in partials(q, k, v, [15, 25], cu_seqlens_q=offsets)
    )
    out, lse = accel.merge(outs, lses, backend=backend)
    expected, expected_lse = oracle.attention(q, k, v, cu_seqlens_q=offsets)
    assert_matches(out, expected)
    assert_lse_matches(lse, expected_lse)


@pytest.mark.parametrize("no_keys", [-INF, INF])
def test_a_part_without_keys_is_the_identity(backend, no_keys):
    out, lse = randn(2, 1, 4, 16), randn(2, 4, 1)
    garbage, empty = torch.full_like(out, NAN), torch.full_like(lse, no_keys)
    merged = accel.merge([garbage, out], [empty, lse], backend=backend)
    torch.testing.assert_close(merged, (out, lse))
    merged = accel.merge([garbage, garbage], [empty, empty], backend=backend)
    torch.testing.assert_close(merged, (torch.zeros_like(out), torch.full_like(lse, -INF)))


def test_an_empty_batch(backend):
    out, lse = accel.merge(randn(3, 0, 1, 4, 16), randn(3, 0, 4, 1), backend=backend)
    assert (out.shape, lse.shape) == ((0, 1, 4, 16), (0, 4, 1))


def test_gradients_match_finite_differences(backend):
    leaves = [x.requires_grad_() for x in (randn(3, 2, 2, 4), randn(3, 2, 2))]
    with pytest.warns(UserWarning, match="not a double precision"):
        assert torch.autograd.gradcheck(
            lambda *x: accel.merge(*x, backend=backend), leaves, eps=1e-2, atol=1e-3, fast_mode=True
        )


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "outs: expected at least one part"),
        (None, [(4, 1)], TypeError, "outs: expected a tensor or a list"),
        ([(1, 4, 8), (2, 4, 8)], [(4, 1)], ValueError, r"outs\[1\]: expected shape \[1, 4, 8\]"),
        ([(1, 4, 8)] * 2, [(4, 1)], ValueError, "lses: expected shape .parts=2"),
        ([(2, 1, 4, 8)], [(2, 1, 4)], ValueError, "heads=4, queries=1"),
        ([(4, 8)], [(4,)], ValueError, "outs: expected one or more parts"),
    ],
)
def test_bad_parts(backend, outs, lses, error, message):
    outs, lses = (x and [torch.zeros(shape, device=DEVICE) for shape in x] for x in (outs, lses))
    with pytest.raises(error, match=message):
        accel.merge(outs, lses, backend=backend)
