"""The FlashAttention kernels: outputs, gradients and tangents against fp64 autograd."""

import random
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad

import accel
from accel._calls.attention import AttentionCall
from accel._calls.schema import flatten
from accel.kernels.attention.arguments import WHOLE_CALL
from accel.op_builder.attention.backends import flash_run, fused_sdpa, hopper, inference
from examples import meanflow
from tests.support import oracle
from tests.support.caches import in_kind
from tests.support.harness import (
    DEVICE,
    NAN,
    assert_derivatives_match,
    assert_lse_matches,
    assert_matches,
    ints,
    qkv,
    randn,
)
from tests.support.random_calls import random_call

pytestmark = pytest.mark.filterwarnings("ignore::accel.FallbackWarning")

SIZES = [(16, 16), (64, 64), (40, 24)]


def attend(*tensors, **options):
    return accel.attention(*tensors, backend="triton", **options)


def prefill_call(number, dtypes):
    rng = random.Random(f"prefill {number}")
    q, k, v, options = random_call(rng, dtypes, SIZES, (1, 9, 33))
    options.pop("num_splits", None)
    return rng, [q, k, v], options


@pytest.fixture
def always_prefill(monkeypatch, forgetful):
    monkeypatch.setattr(inference, "_divide", lambda *_, **__: (WHOLE_CALL, None))
    monkeypatch.setattr(hopper, "why_not", lambda *_: ["is switched off"])


@pytest.mark.parametrize("number", range(16))
def test_random_prefills_into_every_kind_of_cache(triton, always_prefill, number):
    rng = random.Random(f"caches {number}")
    q, k, v, options = random_call(rng, triton.dtypes, [(64, 64), (32, 96)], (2, 33))
    options.pop("num_splits", None)
    k, v = (
        in_kind(x, rng.choice([None, "fp8 per head", "int8", "int4 in 2", "mxfp4"]), rng)
        for x in (k, v)
    )
    assert "FlashAttention" in accel.explain(q, k, v, backend="triton", **options).notes
    triton.check(q, k, v, **options)


@pytest.fixture
def descriptors(monkeypatch, forgetful):
    """Table rows that ask for them, on a card that has them or in the interpreter."""
    row_of = flash_run.row_of

    def asking(name, spec, device):
        row = row_of(name, spec, device)
        if device.vendor == "cpu" or (device.vendor == "cuda" and device.capability >= (9, 0)):
            row = replace(row, config=replace(row.config, options=(("descriptors", True),)))
        return row

    monkeypatch.setattr(flash_run, "row_of", asking)


@pytest.mark.parametrize("heads", [2, 6, 8])
def test_descriptors_end_where_each_sequence_does(triton, descriptors, heads):
    q, k, v = (randn(n, h, 40).half() for n, h in [(150, heads), (200, 2), (200, 2)])
    k[130:140] = v[130:140] = k[:3] = v[:3] = NAN
    offsets = {"cu_seqlens_q": ints([0, 131, 131, 150]), "cu_seqlens_k": ints([0, 140, 150, 200])}
    options = {"kv_starts": ints([3, 0, 5]), "kv_lens": ints([127, 10, 45]), **offsets}
    leaves, upstream = [x.requires_grad_() for x in (q, k, v)], torch.randn_like(q)
    out, exact = attend(*leaves, **options), oracle.attention(*leaves, **options)[0]
    assert_matches(out.detach(), exact.detach())
    found, expected = (torch.autograd.grad(x, leaves, upstream) for x in (out, exact))
    assert_derivatives_match(found, [x.nan_to_num() for x in expected], q.dtype)


@pytest.mark.parametrize("number", range(40))
def test_random_gradients(triton, number, request):
    if number % 2:
        request.getfixturevalue("descriptors")
    rng, tensors, options = prefill_call(number, triton.dtypes)
    if "block_table" in options:
        table = options.pop("block_table")
        tensors[1:] = (x[table.long()].flatten(1, 2) for x in tensors[1:])
    terms = [x for name in ("bias", "sinks") if (x := options.get(name)) is not None]
    leaves = [x.requires_grad_() for x in (*tensors, *terms) if x.is_floating_point()]
    results = attend(*tensors, return_lse=True, **options), oracle.attention(*tensors, **options)
    assert_matches(results[0][0].detach(), results[1][0].detach())
    assert_lse_matches(results[0][1].detach(), results[1][1].detach())

    used = rng.choice([[0], [0], [0, 1], [1]])
    upstream = [torch.randn_like(results[0][i]) for i in used]
    found, expected = (
        torch.autograd.grad(
            sum(
                (pair[i].nan_to_num(neginf=0) * x).sum()
                for i, x in zip(used, upstream, strict=True)
            ),
            leaves,
            materialize_grads=True,
        )
        for pair in results
    )
    assert_derivatives_match(found, [x.nan_to_num() for x in expected], tensors[0].dtype)


@pytest.mark.parametrize("number", range(24))
def test_random_tangents_with_any_absent(triton, number):
    rng, tensors, options = prefill_call(number + 100, triton.dtypes)
    tensors = [x.contiguous() for x in tensors]
    moving = rng.sample(range(3), rng.randint(1, 3))
    tangents = tuple(torch.randn_like(tensors[i]) + tensors[i] * 0 for i in moving)

    def through(function, **more):
        def of_moving(*given):
            changed = dict(zip(moving, given, strict=True))
            return function(*(changed.get(i, x) for i, x in enumerate(tensors)), **options, **more)

        return torch.func.jvp(of_moving, tuple(tensors[i] for i in moving), tangents)

    ((out, lse), found), (exact, expected) = (
        through(attend, return_lse=True),
        through(oracle.attention),
    )
    assert_matches(out, exact[0])
    assert_lse_matches(lse, exact[1])
    assert_derivatives_match(found, [x.nan_to_num() for x in expected], out.dtype)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (33, 33, {"causal": True}),
        (130, 130, {"causal": True}),
        (70, 150, {}),
        (150, 70, {"causal": True}),
        (70, 150, {"causal": True, "align": "top_left"}),
        (150, 150, {"window": (75, 9), "softcap": 2.0}),
    ],
    ids=str,
)
def test_long_enough_for_tiles_with_no_mask(queries, keys, options):
    tensors = tuple(x.requires_grad_() for x in qkv(1, queries, keys, 3, 1))
    tangents, upstream, results = qkv(1, queries, keys, 3, 1), randn(1, queries, 3, 16), []
    for function in (
        lambda *x: attend(*x, **options),
        lambda *x: oracle.attention(*x, **options)[0],
    ):
        out, tangent = torch.func.jvp(function, tensors, tangents)
        results.append(
            [
                x.detach()
                for x in (out, tangent, *torch.autograd.grad((out * upstream).sum(), tensors))
            ]
        )
    assert_derivatives_match(*results)


@pytest.mark.parametrize("dim", [128, 256])
def test_large_heads(triton, dim):
    dtype = triton.dtypes[-1]
    tensors, tangents = (qkv(1, 40, 70, 2, 1, dim, dtype=dtype) for _ in range(2))
    results = []
    for function in (attend, lambda *x: oracle.attention(*x)[0]):
        out, tangent = torch.func.jvp(
            function, tuple(x.requires_grad_() for x in tensors), tangents
        )
        results.append([x.detach() for x in (tangent, *torch.autograd.grad(out.sum(), tensors))])
    assert_derivatives_match(*results, dtype)


def test_keys_outside_every_window_may_be_nan_and_get_no_gradient():
    q, k, v = qkv(queries=3, keys=50)
    k[:, :40] = v[:, :40] = NAN
    gradients = torch.autograd.grad(
        attend(*(x.requires_grad_() for x in (q, k, v)), window=(7, 0)).sum(), (q, k, v)
    )
    assert all(x.isfinite().all() for x in gradients)
    assert not gradients[1][:, :40].any()


@pytest.mark.parametrize("shape", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_empty_calls_have_gradients_of_zero(shape):
    tensors = [x.requires_grad_() for x in qkv(**shape)]
    gradients = torch.autograd.grad(attend(*tensors).sum(), tensors)
    assert all(
        torch.equal(x, torch.zeros_like(given)) for x, given in zip(gradients, tensors, strict=True)
    )


def test_every_pass_drops_the_same_weights():
    q, k, v = tensors = tuple(x.requires_grad_() for x in qkv(2, 40, 64, 2, 2, 64))

    def with_dropout(*given):
        torch.manual_seed(1)
        return attend(*given, dropout_p=0.25)

    identity = torch.eye(64, device=DEVICE)[None, :, None].expand(v.shape)
    kept = with_dropout(q, k, identity).detach() != 0
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.02)
    for axis in range(4):  # Neighbours along each axis agree by chance alone.
        agreement = (kept == kept.roll(1, axis)).double().mean().item()
        assert agreement == pytest.approx(0.75**2 + 0.25**2, abs=0.03)

    def with_that_mask(q, k, v):
        weights = oracle.attention(q, k, identity)[0] * kept / 0.75
        return torch.einsum("bihj,bjhd->bihd", weights, v.double())

    tangents, results = qkv(2, 40, 64, 2, 2, 64), []
    for function in (with_dropout, with_that_mask):
        out, tangent = torch.func.jvp(function, tensors, tangents)
        results.append(
            [x.detach() for x in (out, tangent, *torch.autograd.grad(out.square().sum(), tensors))]
        )
    assert_derivatives_match(*results)


def test_deterministic_mode_gives_a_broadcast_bias_the_same_gradient_each_time(monkeypatch):
    buffers, new = [], flash_run._new_bias_gradient
    monkeypatch.setattr(
        flash_run, "_new_bias_gradient", lambda x: buffers.append(new(x)) or buffers[-1]
    )
    tensors, bias = qkv(3, 40, 40), randn(40).requires_grad_()
    torch.use_deterministic_algorithms(True)
    try:
        runs = [
            torch.autograd.grad(attend(*tensors, bias=bias).square().sum(), bias) for _ in range(2)
        ]
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(runs[0][0], runs[1][0])
    assert all(buffer.all() for buffer in buffers), "each element has one writer"
    exact = oracle.attention(*tensors, bias=bias)[0]
    assert_derivatives_match(runs[0], torch.autograd.grad(exact.square().sum(), bias))


def test_every_way_of_asking_for_a_tangent():
    primals, tangents = qkv(queries=5), qkv(queries=5)
    expected = torch.func.jvp(lambda *x: oracle.attention(*x)[0], primals, tangents)[1]
    with forward_ad.dual_level():
        found = [
            forward_ad.unpack_dual(attend(*map(forward_ad.make_dual, primals, tangents))).tangent
        ]
        assert forward_ad.unpack_dual(attend(*primals)).tangent is None
    linear = torch.func.linearize(attend, *primals)[1]
    found += [linear(*tangents), linear(*(2 * x for x in tangents)) / 2]
    assert_derivatives_match(found, [expected] * 3)


def test_what_the_kernels_lack_is_never_zero():
    (q, k, v), bias = qkv(queries=3), randn(40)
    q.requires_grad_()

    def nested(x):
        return torch.func.jvp(lambda y: attend(y, k, v), (x,), (x,))[1]

    for function, x in ((lambda b: attend(q, k, v, bias=b), bias), (nested, q)):
        with pytest.raises(accel.BackendError, match="does not support"):
            torch.func.jvp(function, (x,), (x,))
    with pytest.raises(accel.BackendError, match="gradients with block_table"):
        torch.func.jvp(lambda x: attend(x, k, v, block_table=ints([[0], [1]])), (q,), (q,))


def test_a_tangent_of_the_bias_takes_a_backend_that_has_it():
    tensors, bias = qkv(), randn(40)
    found, expected = (
        torch.func.jvp(function, (bias,), (bias.flip(0),))
        for function in (
            lambda b: accel.attention(*tensors, bias=b),
            lambda b: oracle.attention(*tensors, bias=b)[0],
        )
    )
    assert_derivatives_match(found, expected)


def test_the_custom_ops_keep_their_contracts():
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(queries=3))
    call = AttentionCall(q, k, v, bias=randn(3, 40), sinks=randn(4), causal=True)
    out, lse = torch.ops.accel.flash_forward(None, *flatten(call))
    training = call._replace(q=q.clone().requires_grad_(), bias=randn(40).requires_grad_())
    for op, arguments in (
        (torch.ops.accel.flash_forward, (None, *flatten(training))),
        (torch.ops.accel.flash_jvp, (q, None, v, None, *flatten(call))),
        (torch.ops.accel.flash_backward, (out, lse, out, lse, True, None, *flatten(call))),
    ):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_few_queries_go_to_split_k_and_many_to_flash_attention(monkeypatch, forgetful):
    monkeypatch.setattr(hopper, "why_not", lambda *_: ["is switched off"])

    def kernel(**shape):
        return accel.explain(*qkv(**shape), backend="triton").notes[0]

    assert kernel(queries=4, keys=9000).startswith("split-K")
    assert kernel(queries=300, keys=300) == "FlashAttention"


@pytest.mark.parametrize("queries", [5, 130])
def test_deepspeeds_call_is_sdpa(queries):
    builder = accel.get_accelerator().create_op_builder("FlashAttentionBuilder")
    op = builder.jit_load()
    assert not hasattr(op, "flash_attn_func")
    tensors = [x.transpose(1, 2).requires_grad_() for x in qkv(2, queries, 150, 2, 2)]
    outs = (
        op.flash_attn_func_v2(*tensors, 0.0, 0.2, True),
        torch.nn.functional.scaled_dot_product_attention(
            *(x.double() for x in tensors), is_causal=True, scale=0.2
        ),
    )
    assert_derivatives_match(
        *([out.detach(), *torch.autograd.grad(out.square().sum(), tensors)] for out in outs)
    )


@pytest.mark.gpu
def test_memory_is_linear_in_the_length():
    def peak(length):
        runtime = torch.get_device_module(DEVICE.type)
        tensors = tuple(
            x.requires_grad_() for x in qkv(1, length, length, 4, 4, 64, dtype=torch.bfloat16)
        )
        runtime.reset_peak_memory_stats()
        before = runtime.memory_allocated()
        torch.func.jvp(attend, tensors, tensors)[0].sum().backward()
        return runtime.max_memory_allocated() - before

    assert peak(40960) < 11 * peak(4096)


def test_meanflow_trains_as_with_plain_attention():
    ours, plain = (meanflow.train(x, steps=5, batch=2) for x in (attend, meanflow.plain_attention))
    assert ours == pytest.approx(plain, rel=1e-4)


def test_training_through_partial_attention_and_merge():
    q, k, v = tensors = [x.requires_grad_() for x in qkv(queries=5)]
    lens, upstream = ints([0, 9]), randn(2, 4, 5)
    parts = [
        attend(q, k[:, 9:], v[:, 9:], return_lse=True),
        attend(q, k[:, :9], v[:, :9], kv_lens=lens, return_lse=True),
    ]
    results = (
        accel.merge(*map(list, zip(*parts, strict=True)), backend="triton"),
        oracle.attention(*tensors, kv_starts=9 - lens),
    )
    assert_derivatives_match(
        *(
            torch.autograd.grad(out.square().sum() + (lse * upstream).sum(), tensors)
            for out, lse in results
        )
    )


def test_merge_has_first_and_second_derivatives_beside_empty_parts():
    outs, lses = randn(3, 2, 5, 2, 24), randn(3, 2, 2, 5)
    outs[0, 0], lses[0, 0], lses[:, 1, 0] = NAN, -torch.inf, -torch.inf
    leaves, results = (outs.requires_grad_(), lses.requires_grad_()), []
    for backend in ("triton", "reference"):
        out, lse = accel.merge(outs, lses, backend=backend)
        loss = out.square().sum() + lse[0].square().sum()
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        again = torch.autograd.grad(loss, leaves, create_graph=True)
        results.append([*first, *torch.autograd.grad(again[1].square().sum(), leaves)])
    assert_derivatives_match(*results)


def test_saved_tensors_may_come_back_with_other_strides():
    tensors = [x.requires_grad_() for x in qkv(queries=5)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous().mT, lambda x: x):
        outs = attend(*tensors), oracle.attention(*tensors)[0]
    assert_derivatives_match(*(torch.autograd.grad(x.square().sum(), tensors) for x in outs))


def test_an_exported_graph_refuses_tangents():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return accel.attention(q, k, v)

    tensors = qkv()
    exported = torch.export.export(Layer(), tensors, strict=True).module()
    with pytest.raises(RuntimeError, match="no forward derivative"):
        torch.func.jvp(exported, tensors, tensors)


@pytest.mark.graphs
def test_a_captured_training_step_drops_other_weights_at_each_replay():
    q, k, v = qkv(queries=200, keys=200, dim=64, dtype=torch.bfloat16)

    def step():
        leaf = v.detach().requires_grad_()
        return torch.autograd.grad(attend(q, k, leaf, dropout_p=0.5).sum(), leaf)[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gradient = step()
    replays = [graph.replay() or gradient.clone() for _ in range(2)]
    assert not torch.equal(*replays)
    assert replays[0].float().mean().item() == pytest.approx(2, abs=0.1)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::accel.FallbackWarning")
def test_plain_dense_work_takes_cudnn_for_a_few_shapes_if_the_table_prefers_it(
    monkeypatch, forgetful
):
    monkeypatch.setattr(fused_sdpa, "_cudnn_shapes", set())
    monkeypatch.setattr(fused_sdpa, "MOST_CUDNN_SHAPES", 1)
    for length, is_first in ((256, True), (300, False), (256, True)):
        tensors = [
            x.requires_grad_() for x in qkv(2, length, length, dim=128, dtype=torch.bfloat16)
        ]
        row = accel.explain(*tensors, causal=True, backend="triton").table_row
        wanted = "sdpa" if is_first and ("cudnn", True) in row.config.options else "triton"
        assert accel.explain(*tensors, causal=True).backend == wanted
        outs = accel.attention(*tensors, causal=True), oracle.attention(*tensors, causal=True)[0]
        results = ([x.detach(), *torch.autograd.grad(x.square().sum(), tensors)] for x in outs)
        assert_derivatives_match(*results, torch.bfloat16)


def test_with_one_key_the_scores_tangent_cancels():
    q, k, v = qkv(queries=30, keys=1, dtype=torch.float16)
    _, tangent = torch.func.jvp(lambda x: attend(x, k, v), (q,), (q * 100,))
    assert tangent.abs().max() < 1e-3


@pytest.mark.parametrize("compiled", [False, True])
def test_an_fp32_result_has_derivatives(compiled):
    tensors = qkv(queries=9, dtype=torch.float16)
    leaves = [x.clone().requires_grad_() for x in tensors]
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    out, exact = function(*leaves, out_dtype=torch.float32), oracle.attention(*leaves)[0]
    assert out.dtype == function(*tensors, out_dtype=torch.float32).dtype == torch.float32
    found, expected = (torch.autograd.grad(x.square().sum(), leaves) for x in (out, exact))
    assert_derivatives_match(found, expected, torch.float16)
    found = torch.func.jvp(lambda *x: attend(*x, out_dtype=torch.float32), tensors, tensors)
    expected = torch.func.jvp(lambda *x: oracle.attention(*x)[0], tensors, tensors)
    assert_derivatives_match(found, expected, torch.float16)


@pytest.mark.parametrize("size", [2000, 6000, 60000, -60000])
def test_a_huge_score_keeps_its_whole_weight_in_the_gradient(size):
    q, k, v = qkv(1, 70, 5, 1, 1, 128, dtype=torch.float16)
    q.zero_()[0, :, 0, 0] = torch.linspace(size / 2, size, 70)
    k.zero_()[0, :, 0, 0] = ints([59976 if size > 0 else 20000, *[30000] * 4])
    (d_v,) = torch.autograd.grad(attend(q, k, v.requires_grad_()).sum(), v)
    assert d_v[0, :, 0, 0].tolist() == [70, 0, 0, 0, 0]
