"""Gradients that are easy to get wrong: of huge biases, of unused keys, and through dropout."""

from itertools import product

import pytest
import torch

import accel
from tests.support import oracle
from tests.support.harness import DEVICE, NAN, assert_derivatives_match, ints, qkv, randn

pytestmark = pytest.mark.filterwarnings("ignore::accel.FallbackWarning")
BACKENDS = ["triton", "sdpa", "reference"]


def compiled(function, compiler="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, backend=compiler, fullgraph=True)


@pytest.mark.parametrize("level", [-1e9, torch.finfo(torch.float32).min, 1e9])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_huge_bias_on_every_key_shares_the_gradient_among_them(backend, level):
    q, k, v = qkv(1, 1, 20, 1, 1)
    bias = torch.full((20,), level, device=DEVICE)
    for attend in [accel.attention] + [compiled(accel.attention)] * (level == -1e9):
        out = attend(q * 0, k, v.requires_grad_(), bias=bias, backend=backend)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), v)[0], torch.full_like(v, 0.05))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_huge_bias_on_some_rows_changes_no_gradient(backend):
    """A softmax ignores a shift. Scores of 0 survive this one, and so does a sink that joins it."""
    q, k, v = qkv(1, 40, 70, 2, 1)
    bias, sinks, shift = randn(2, 40, 70), randn(2), torch.zeros(2, 40, 1, device=DEVICE)
    q[:, 3:9], bias[:, 3:9], sinks[0], shift[:, 3:9] = 0, 0, -1e9, -1e9
    leaves, upstream = [x.requires_grad_() for x in (q, k, v, bias, sinks)], randn(1, 40, 2, 16)
    options = {"causal": True, "sinks": sinks}
    outs = (
        accel.attention(q, k, v, bias=bias + shift, **options, backend=backend),
        oracle.attention(q, k, v, bias=bias.double() + shift, **options)[0],
    )
    assert_derivatives_match(*(torch.autograd.grad((x * upstream).sum(), leaves) for x in outs))


@pytest.mark.parametrize(
    ("backend", "mode"),
    [*product(BACKENDS, ["eager", "compiled"]), *product(["reference"], ["func", "compiled func"])],
)
def test_the_keys_of_a_sequence_with_no_queries_may_be_nan(backend, mode):
    (_, k, v), q, sinks = qkv(keys=6), randn(1, 4, 16), randn(4)
    k[0] = v[0] = NAN
    leaves, offsets = [x.requires_grad_() for x in (q, k, v, sinks)], ints([0, 0, 1])

    def loss(q, k, v, sinks):
        return accel.attention(q, k, v, sinks=sinks, cu_seqlens_q=offsets, backend=backend).sum()

    function = torch.func.grad(loss, (0, 1, 2, 3)) if "func" in mode else loss
    result = (compiled(function) if "compiled" in mode else function)(*leaves)
    found = result if "func" in mode else torch.autograd.grad(result, leaves)
    exact = oracle.attention(q[None], k[1:], v[1:], sinks=sinks)[0]
    assert_derivatives_match([x.detach() for x in found], torch.autograd.grad(exact.sum(), leaves))


def check_that_both_passes_drop_alike(attend):
    """With V = I, the output holds the weights that the forward pass kept."""
    q, k, _ = (x.requires_grad_() for x in qkv(1, 16, 16, 1, 1))
    v = torch.eye(16, device=DEVICE)[None, :, None].requires_grad_()
    out, upstream = attend(q, k, v), randn(1, 16, 1, 16)
    expected = torch.einsum("bihj,bihd->bjhd", out.detach(), upstream)
    assert_derivatives_match(torch.autograd.grad(out, v, upstream), [expected])
    assert not torch.equal(out, attend(q, k, v))


@pytest.mark.parametrize(
    ("backend", "compiler", "budget"),
    [("triton", "aot_eager", 0.5), ("reference", "aot_eager", 0), (None, "inductor", 0.5)],
)
def test_a_compiler_that_recomputes_keeps_the_dropout_mask(backend, compiler, budget):
    def attend(q, k, v):
        return accel.attention(q.exp(), k, v, dropout_p=0.5, backend=backend)

    with torch._functorch.config.patch(activation_memory_budget=budget):
        check_that_both_passes_drop_alike(compiled(attend, compiler))


@pytest.mark.parametrize("is_paged", [False, True])
def test_every_backend_drops_the_same_weights(is_paged):
    """A checkpoint's second pass has gradients, and so may go to another backend than its first."""
    tensors, outs = qkv(3, 9, 48, 6, 2), []
    options = {"window": (20, 1), "block_table": ints([[2], [0], [1]]) if is_paged else None}
    for backend in BACKENDS:
        torch.manual_seed(5)
        outs.append(accel.attention(*tensors, **options, dropout_p=0.3, backend=backend))
    assert_derivatives_match(outs[1:], outs[:1] * 2)


@pytest.mark.parametrize("table", [None, [[1]], [[1, 0]]], ids=str)
def test_a_later_step_may_write_the_cache_before_the_backward_pass(table):
    (q, k, v), lens = qkv(2 if table else 1), ints([7])
    q = q[:1].requires_grad_()
    k, v = (x if table else accel.quantize_kv(x, "int8") for x in (k, v))
    options = {"kv_lens": lens, "block_table": table and ints(table)}
    out, exact = accel.attention(q, k, v, **options), oracle.attention(q, k, v, **options)[0]
    expected = torch.autograd.grad(exact.square().sum(), q)
    for x in (lens, k.data if table is None else k):
        x.zero_()
    assert_derivatives_match(torch.autograd.grad(out.square().sum(), q), expected)


@pytest.mark.parametrize("backend", ["sdpa", "reference"])
def test_the_fall_backs_copy_masks_and_constant_terms(backend):
    """A model may cache them in inference mode, or fill them again for its next batch."""
    q, k, v = qkv(queries=5, keys=11)
    with torch.inference_mode():
        sinks = randn(4)
    options = {"bias": randn(2, 1, 1, 11).expand(2, 4, 5, 11), "alibi_slopes": randn(4).abs()}
    out = accel.attention(q.requires_grad_(), k, v, **options, sinks=sinks, backend=backend)
    exact = oracle.attention(q, k, v, **options, sinks=sinks.clone())[0]
    expected = torch.autograd.grad(exact.square().sum(), q)
    for x in options.values():
        x.zero_()
    assert_derivatives_match(torch.autograd.grad(out.square().sum(), q), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("order", [1, 2])
def test_a_backward_pass_may_run_in_inference_mode(backend, order):
    tensors = [x.requires_grad_() for x in qkv(queries=5)]
    found = []
    for is_inference in (False, True):
        loss = accel.attention(*tensors, causal=True, backend=backend).square().sum()
        if order == 2:
            loss = torch.autograd.grad(loss, tensors[0], create_graph=True)[0].square().sum()
        with torch.inference_mode(is_inference):
            found.append(torch.autograd.grad(loss, tensors))
    assert_derivatives_match(*found)


@pytest.mark.parametrize("is_inference", [False, True])
def test_explicit_scores_leave_their_inputs_free(is_inference):
    q, k, v = qkv(queries=5, dtype=torch.float16)
    (expected,) = torch.autograd.grad(oracle.attention(q.requires_grad_(), k, v)[0].sum(), q)
    with torch.inference_mode(is_inference):
        k, v = k.clone(), v.clone()
    out = accel.attention(x := q * 1, k, v, backend="reference")
    x += out
    with torch.inference_mode(is_inference):
        k.zero_(), v.zero_()
    assert_derivatives_match(torch.autograd.grad(out.sum(), q), [expected], q.dtype)


@pytest.mark.cpu_only
def test_a_grouped_calls_output_may_be_written():
    q, k, v = qkv(queries=128, keys=128, heads=4, kv_heads=2)
    outs = accel.attention(q.requires_grad_(), k, v), oracle.attention(q, k, v)[0]
    assert_derivatives_match(*(torch.autograd.grad(x.mul_(2).sum(), q) for x in outs))
