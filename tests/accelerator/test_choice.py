"""Every op chooses its backend by one rule, eager or compiled, and as its builder says."""

import warnings

import pytest
import torch

import accel
from accel._platform.device import TARGETS
from accel._platform.env import BACKENDS
from accel.op_builder.registry import BUILT_IN, find_builder
from tests.support.harness import DEVICE, qkv, randn

pytestmark = pytest.mark.usefixtures("forgetful")


def append_with_a_gradient():
    def run(cache, k):
        cache = cache.clone()
        accel.append_kv(cache, None, k, None, 1)
        return cache

    return run, (randn(2, 4, 2, 16), randn(2, 1, 2, 16).requires_grad_())


def merge():
    parts = randn(2, 1, 3, 2, 16).requires_grad_(), randn(2, 1, 2, 3).requires_grad_()
    return lambda *x: accel.merge(*x)[0], parts


def attention_with_a_gradient():
    return lambda *x: accel.attention(*x), [x.requires_grad_() for x in qkv(queries=3)]


def attention_that_triton_refuses():
    return lambda *x: accel.attention(*x, num_splits=2), attention_with_a_gradient()[1]


def matmul_with_a_tangent():
    w = accel.quantize_mx(randn(8, 32), "mxfp4", backend="reference")
    run = lambda x: torch.func.jvp(lambda x: accel.scaled_matmul(x, w), (x,), (x,))[1]  # noqa: E731
    return run, [randn(2, 32)]


def outcome(run, inputs):
    """The result and its gradients, or else the refusal's first line."""
    try:
        out = run(*inputs)
    except accel.BackendError as error:
        return str(error).splitlines()[0]
    wanted = [x for x in inputs if x.requires_grad]
    return out, *(torch.autograd.grad(out.square().sum(), wanted) if wanted else ())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "case",
    [
        append_with_a_gradient,
        merge,
        attention_with_a_gradient,
        attention_that_triton_refuses,
        matmul_with_a_tangent,
    ],
)
def test_a_compiled_call_gets_the_eager_calls_answer(monkeypatch, case, backend):
    run, inputs = case()
    monkeypatch.setenv("ACCEL_BACKEND", backend)
    torch.compiler.reset()
    expected = outcome(run, inputs)
    is_refused = isinstance(expected, str)
    found = outcome(torch.compile(run, backend="aot_eager", fullgraph=not is_refused), inputs)
    if is_refused:
        assert found == expected == f"backend {backend!r} cannot serve this call:"
    else:
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def export(run, inputs, **options):
    module = torch.nn.Module()
    module.forward = run
    return torch.export.export(module, tuple(inputs), strict=False, **options).module()


@pytest.mark.parametrize("case", [append_with_a_gradient, merge])
def test_a_call_on_meta_tensors_is_exported(case):
    run, inputs = case()
    on_meta = [x.detach().to("meta").requires_grad_(x.requires_grad) for x in inputs]
    assert export(run, on_meta)(*on_meta).shape == run(*inputs).shape


def test_an_append_with_a_gradient_is_exported_with_dynamic_sizes():
    run, _ = append_with_a_gradient()
    sizes = [{1: torch.export.Dim(name, max=512)} for name in ("slots", "tokens")]
    inputs = randn(2, 8, 2, 16), randn(2, 3, 2, 16).requires_grad_()
    exported = export(run, inputs, dynamic_shapes=sizes)
    others = randn(2, 9, 2, 16), randn(2, 5, 2, 16)
    torch.testing.assert_close(exported(*others), run(*others))


def test_a_compiled_fall_back_on_a_gpu_is_announced(monkeypatch):
    monkeypatch.setattr("accel.op_builder.common.choice.describe", lambda _: TARGETS["sm90"])
    run, inputs = append_with_a_gradient()
    torch.compiler.reset()
    with pytest.warns(accel.FallbackWarning, match="does not support gradients"):
        torch.compile(run, backend="aot_eager", fullgraph=True)(*inputs)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_builder_takes_the_backends_that_its_op_takes(name, backend):
    builder = find_builder(name)()
    op, (q, k, v) = builder.load(), qkv(dim=32)
    run = {
        "kv_cache": lambda: op.quantize_kv(k, "int8", backend=backend),
        "scaled_matmul": lambda: op.scaled_matmul(
            q, op.quantize_mx(k[0, 0], "mxfp4"), backend=backend
        ),
    }.get(name, lambda: op.attention(q, k, v, backend=backend))

    def is_served(call):
        try:
            call()
        except accel.BackendError:
            return False
        return True

    assert is_served(run) == is_served(lambda: builder.choose_backend(backend))
    assert is_served(run) or backend == "ipex" or (backend == "native" and DEVICE.type != "cpu")


def test_a_plug_in_that_ranks_triton_last_does_not_fall_back():
    class Builder(accel.OpBuilder):
        NAME = "last"
        create = object

        def backends(self):
            return {"own": [], "triton": ["absent"]}

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Builder(TARGETS["sm90"]).choose_backend() == "own"
