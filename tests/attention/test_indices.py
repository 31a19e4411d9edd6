"""On a CPU, a bad page or length raises the same error however the call is transformed."""

import pytest
import torch

import accel

pytestmark = pytest.mark.cpu_only


def attend(x, table, lens):
    cache = x.expand(4, 4, 2, 16)
    return accel.attention(x, cache, cache, block_table=table, kv_lens=lens)


def append(x, table, lens):
    cache = x.expand(4, 4, 2, 16).clone()
    accel.append_kv(cache, None, x, None, lens, block_table=table)
    return cache


def compiled(function, x, table):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)(x.requires_grad_(), table)


WAYS = {
    "eager": lambda f, x, table: f(x, table),
    "jvp": lambda f, x, table: torch.func.jvp(lambda x: f(x, table), (x,), (x,))[0],
    "grad": lambda f, x, table: torch.func.vjp(lambda x: f(x, table), x)[0],
    "compiled": compiled,
    "lazily negated": lambda f, x, table: f(torch.complex(x, -x).conj().imag, table),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("op", [attend, append])
def test_a_bad_page_raises_under_every_transform(op, way):
    x, lens = torch.randn(1, 1, 2, 16), torch.tensor([6])

    def run(x, table):
        return op(x, table, lens)

    good = torch.tensor([[0, 3]])
    torch.testing.assert_close(WAYS[way](run, x, good), run(x, good))
    with pytest.raises(
        ValueError, match=r"block_table\[0, 1\]: expected a page from 0 to 3, got 9"
    ):
        WAYS[way](run, x, torch.tensor([[0, 9]]))


@pytest.mark.parametrize("way", ["jvp", "compiled"])
def test_a_bad_length_raises_before_the_kernel(way):
    def run(x, lens):
        return accel.attention(x, x, x, kv_lens=lens, backend="triton")

    with pytest.raises(ValueError, match=r"kv_lens\[0\]: expected 0 to 3, got 4"):
        WAYS[way](run, torch.randn(1, 3, 2, 16), torch.tensor([4]))


def test_each_sample_of_a_vmap_is_checked():
    x, lens = torch.randn(1, 1, 2, 16), torch.tensor([6])
    run = torch.func.vmap(lambda table: attend(x, table, lens))
    assert run(torch.tensor([[[0, 1]], [[2, 3]]])).shape == (2, *x.shape)
    with pytest.raises(ValueError, match="got 9"):
        run(torch.tensor([[[0, 1]], [[2, 9]]]))


def test_a_compiled_append_with_a_gradient_checks_a_length_given_as_an_int():
    def run(x, _):
        accel.append_kv(torch.zeros(1, 4, 2, 16), None, x, None, 4)

    torch.compiler.reset()
    with pytest.raises(ValueError, match="kv_lens: expected room for 1 more in 4 slots"):
        torch.compile(run, backend="aot_eager")(torch.randn(1, 1, 2, 16).requires_grad_(), None)
