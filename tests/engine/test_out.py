"""`out=` holds the result that the call would have returned."""

import pytest
import torch

import accel
from tests.support.harness import DEVICE, KERNELS, NAN, as_dynamo_reports, ints, qkv, randn

backends = pytest.mark.parametrize("backend", [*KERNELS, "sdpa"])
PLACES = {
    "contiguous": lambda shape: randn(*shape),
    "sliced": lambda shape: randn(*shape[:-1], shape[-1] + 3)[..., 2:-1],
    "transposed": lambda shape: randn(*shape[::-1]).permute(*reversed(range(len(shape)))),
    "unaligned": lambda shape: randn(shape.numel() + 1)[1:].view(shape),
}


def mixed_step():
    """A prompt, a decode and a padding query, on pages."""
    q, k, v = randn(42, 4, 16), randn(6, 16, 2, 16), randn(6, 16, 2, 16)
    lens = {"cu_seqlens_q": ints([0, 40, 41]), "kv_lens": ints([40, 9])}
    return (q, k, v), lens | {"block_table": ints([[0, 1, 2], [3, 4, 5]]), "causal": True}


@backends
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("call", [lambda: (qkv(queries=2, value_dim=32), {}), mixed_step])
def test_out_gets_every_element_and_is_returned(backend, place, call):
    tensors, options = call()
    expected, expected_lse = accel.attention(*tensors, backend=backend, return_lse=True, **options)
    out = PLACES[place](expected.shape).fill_(NAN)
    options |= {"out": out, "backend": backend, "return_lse": True}
    result, lse = accel.attention(*tensors, **options)
    assert result is out
    assert torch.equal(out, expected)
    assert torch.equal(lse, expected_lse)
    is_copied = "the result is copied to out" in accel.explain(*tensors, **options).notes
    assert is_copied == (backend not in KERNELS or place != "contiguous")


@backends
def test_out_may_be_an_input(backend):
    q, k, v = qkv(queries=8, keys=8, heads=2)
    expected = accel.attention(q, k, v, backend=backend)
    for position in range(3):
        tensors = [x.clone() for x in (q, k, v)]
        assert torch.equal(
            accel.attention(*tensors, out=tensors[position], backend=backend), expected
        )


@backends
def test_autograd_notices_a_write_to_an_out_that_it_saved(backend):
    (q, k, v), weight = qkv(), randn(16).requires_grad_()
    out = torch.ones_like(q)
    loss = (out * weight).sum()
    accel.attention(q, k, v, out=out, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_follows_autocast_and_out_dtype_and_may_be_none():
    q, k, v = qkv()
    assert torch.equal(accel.attention(q, k, v, out=None), accel.attention(q, k, v))
    with torch.autocast(DEVICE.type, torch.float16):
        for dtype in (None, torch.float32):
            expected = accel.attention(q, k, v, out_dtype=dtype)
            out = accel.attention(q, k, v, out_dtype=dtype, out=torch.empty_like(expected))
            assert torch.equal(out, expected)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("error", "message", "out", "is_trained"),
    [
        (TypeError, "out: expected a tensor", [], False),
        (TypeError, "out: expected dtype", randn(2, 1, 4, 16).half(), False),
        (ValueError, "out: expected shape", randn(3, 2, 1, 4, 16), False),
        (ValueError, "out: expected memory", randn(16).expand(2, 1, 4, 16), False),
        (ValueError, "out: .* requires a gradient", randn(2, 1, 4, 16).requires_grad_(), False),
        (ValueError, "out: .* requires a gradient", randn(2, 1, 4, 16), True),
    ],
)
def test_a_bad_out_is_named(error, message, out, is_trained, is_compiled):
    q, k, v = qkv()
    run = accel.attention
    if is_compiled:
        message = as_dynamo_reports(message)
        torch.compiler.reset()
        run, error = torch.compile(run, backend="eager", fullgraph=True), RuntimeError
    with pytest.raises(error, match=message):
        run(q, k, v.requires_grad_(is_trained), out=out)


def test_out_compiles():
    q, k, v = qkv()
    torch.compiler.reset()
    run = torch.compile(
        lambda out: accel.attention(q, k, v, out=out), backend="aot_eager", fullgraph=True
    )
    out = PLACES["sliced"](q.shape)
    assert run(out) is out
    assert torch.equal(out, accel.attention(q, k, v))
