"""accel's fall-back, while torch's SDPA is overridden with a function that calls accel."""

import pytest
import torch

import accel
from tests.support import oracle
from tests.support.harness import DEVICE, assert_matches, qkv


def through_accel(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **others):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return accel.attention(q, k, v, causal=is_causal, backend="sdpa").transpose(1, 2)


@pytest.fixture
def overridden():
    library, key = torch.library.Library("aten", "IMPL"), DEVICE.type.upper()
    for name in (key, "Autograd" + key):
        library.impl("scaled_dot_product_attention", through_accel, name)
    yield
    library._destroy()


def attend(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("tokens", [8, 128])  # In blocks, and as one fused call.
def test_the_fall_back_does_not_call_the_override(tokens, is_compiled, overridden):
    torch.compiler.reset()
    run = torch.compile(attend, backend="aot_eager", fullgraph=True) if is_compiled else attend
    leaves = [x.requires_grad_() for x in qkv(1, tokens, tokens, heads=2)]
    out, exact = run(*leaves), oracle.attention(*leaves, causal=True)[0]
    assert_matches(out.detach(), exact.detach())
    found, expected = (torch.autograd.grad(x.square().sum(), leaves) for x in (out, exact))
    for a, b in zip(found, expected, strict=True):
        assert_matches(a, b)
    with torch.inference_mode():
        assert_matches(attend(*leaves), exact.detach())
