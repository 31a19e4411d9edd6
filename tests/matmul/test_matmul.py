"""The block-scaled product equals dequantising and then multiplying."""

import pickle
import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import accel
from accel._calls.matmul import as_matmul_call, validate_matmul
from accel._platform.device import describe
from accel._tuning.config import Config
from accel.kernels.fallback import matmul as torch_matmul
from accel.op_builder.common import triton_support
from accel.op_builder.scaled_matmul import plan as matmul_plan
from tests.support.harness import DEVICE, KERNELS, NAN, Harness, assert_matches, randn
from tests.support.weights import exact_product, mx_weights

pytestmark = pytest.mark.filterwarnings("ignore::accel.FallbackWarning")

FORMATS = ["mxfp4", "mxfp8"]
backends = pytest.mark.parametrize("backend", [*KERNELS, "reference"])


def weights(n, k, format="mxfp4"):
    return mx_weights(n, k, format=format)


@backends
@pytest.mark.parametrize("number", range(30))
def test_random_products(backend, number):
    rng, dtypes = random.Random(number), Harness(backend).dtypes
    rows = rng.choice([(), (1,), (2, 3), (16,), (17,), (70,), (0,), (200,), (530,)])
    n, k = rng.choice([1, 16, 77, 130]), rng.choice([32, 96, 512, 2112])
    dtype, w = rng.choice(dtypes[1:] * 2 + dtypes), weights(n + 1, k, rng.choice(FORMATS))[1:]
    x = torch.nn.functional.pad(randn(*rows, k, dtype=dtype), (1, 0), value=NAN)[..., 1:]
    bias = rng.choice([None, randn(n, dtype=dtype), randn(2 * n)[::2]])
    out_dtype = rng.choice([None, None, torch.float32])
    if rng.random() < 0.3:
        x, out_dtype = accel.quantize_mx(x, rng.choice(FORMATS), backend="reference"), dtype
    out = accel.scaled_matmul(x, w, bias, out_dtype=out_dtype, backend=backend)
    assert (out.shape, out.dtype) == ((*rows, n), out_dtype or dtype)
    assert_matches(out, exact_product(x, w, bias))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("weights_first", [False, True])
def test_triton_splits_sum_to_the_same_bits_every_time(triton, format, weights_first):
    dtype, device = triton.dtypes[-1], triton_support.scheduled_as(describe(DEVICE))
    x, w = randn(3, 1696, dtype=dtype), weights(70, 1696, format)
    call, config = (
        as_matmul_call(x, w),
        Config(16, 64, 4, 2, 8, (("weights_first", weights_first),), 128),
    )
    launch = matmul_plan.fitted(validate_matmul(call), device, [config], DEVICE)
    first, second = (launch.bind(DEVICE)(call) for _ in range(2))
    assert launch.splits == 3
    assert torch.equal(first, second)
    assert_matches(first, exact_product(x, w))


@pytest.mark.gpu
@pytest.mark.parametrize("formats", [("mxfp4", "mxfp4"), ("mxfp8", "mxfp4"), ("mxfp8", "mxfp8")])
def test_dot_scaled_gives_the_same_product(formats):
    x, w = weights(5, 1056, formats[0]), weights(70, 1056, formats[1])
    call, config = as_matmul_call(x, w), Config(16, 64, 4, 2, 2, (("dot_scaled", True),), 128)
    plan = matmul_plan.kernel_plan(validate_matmul(call), describe(DEVICE), [config], DEVICE)
    assert_matches(plan.forward(call), exact_product(x, w))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [1, 20, 64, 100, 256, 600])
def test_each_row_of_the_table_at_full_size(format, rows):
    x, w = randn(rows, 4096, dtype=torch.bfloat16), weights(4096, 4096, format)
    for factor in (x, accel.quantize_mx(x, format)):
        assert_matches(accel.scaled_matmul(factor, w, backend="triton"), exact_product(factor, w))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_large_mxfp8_weights_with_ragged_edges(dtype):
    x, w, bias = randn(200, 4128, dtype=dtype), weights(8201, 4128, "mxfp8"), randn(8201)
    assert_matches(accel.scaled_matmul(x, w, bias, backend="triton"), exact_product(x, w, bias))


@pytest.mark.graphs
def test_a_captured_product_replays():
    x, w, graph = randn(2, 4096, dtype=torch.bfloat16), weights(128, 4096), torch.cuda.CUDAGraph()
    accel.scaled_matmul(x, w)
    with torch.cuda.graph(graph):
        out = accel.scaled_matmul(x, w)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_matches(out, exact_product(x, w))


@backends
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_of_x_and_the_bias(backend, compiled):
    leaves, w = [randn(*s).half().requires_grad_() for s in [(2, 3, 64), (24,)]], weights(24, 64)

    def loss(x, bias):
        return accel.scaled_matmul(x, w, bias, backend=backend).mul_(0.5).float().sin().sum()

    if compiled:
        loss = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    rounded = accel.scaled_matmul(leaves[0], w, leaves[1], backend=backend).detach().double()
    upstream = 0.5 * (0.5 * rounded).cos()
    expected = upstream @ w.dequantize(torch.float64), upstream.sum((0, 1))
    for a, b in zip(torch.autograd.grad(loss(*leaves), leaves), expected, strict=True):
        assert_matches(a, b)


def test_the_fall_back_decodes_a_bounded_piece_at_a_time_and_keeps_none(monkeypatch, forgetful):
    sizes, decode, saved = [], torch_matmul.IN_TORCH.decode, []

    def watched(data, *others):
        sizes.append(len(data))
        return decode(data, *others)

    monkeypatch.setattr(matmul_plan, "IN_TORCH", torch_matmul.Dequantizer(watched, 5 * 64))
    x, w = randn(7, 64).requires_grad_(), weights(13, 64)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.dtype) or t, lambda t: t
    ):
        out = accel.scaled_matmul(x, w, backend="reference")
    assert_matches(out.detach(), exact_product(x.detach(), w))
    assert_matches(torch.autograd.grad(out.sum(), x)[0][0], w.dequantize().sum(0))
    assert (sizes, set(saved)) == ([5, 5, 3] * 2, {torch.uint8})


def test_transforms_and_second_derivatives_are_never_zero():
    x, tangent, w = randn(3, 32), randn(3, 32), weights(8, 32)

    def jvp(x, **options):
        return torch.func.jvp(lambda x: accel.scaled_matmul(x, w, **options), (x,), (tangent,))[1]

    assert_matches(jvp(x), exact_product(tangent, w))
    assert_matches(torch.compile(jvp, backend="aot_eager")(x), exact_product(tangent, w))
    assert_matches(torch.vmap(lambda row: accel.scaled_matmul(row, w))(x), exact_product(x, w))
    with pytest.raises(accel.BackendError, match="forward-mode"):
        jvp(x, backend="triton")
    leaf = x.double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: accel.scaled_matmul(x, w).square(), [leaf])


def test_the_custom_op_passes_opcheck():
    call = as_matmul_call(randn(3, 32).requires_grad_(), weights(8, 32), randn(8).requires_grad_())
    assert set(torch.library.opcheck(torch.ops.accel.scaled_matmul, tuple(call)).values()) == {
        "SUCCESS"
    }


def test_scaled_activations_compile_to_one_graph():
    x, w = randn(3, 64), weights(8, 64)

    def step(x, w):
        return accel.scaled_matmul(accel.quantize_mx(x, "mxfp8"), w)

    out = torch.compile(step, backend="aot_eager", fullgraph=True)(x, w)
    assert out.dtype == torch.bfloat16
    assert_matches(out, exact_product(accel.quantize_mx(x, "mxfp8"), w))


@pytest.mark.parametrize("format", FORMATS)
def test_the_module_stands_in_for_a_linear_layer(format):
    linear, x = torch.nn.Linear(64, 24, device=DEVICE), randn(2, 5, 64)
    module = accel.MXLinear.from_linear(linear, format)
    expected = exact_product(x, accel.quantize_mx(linear.weight, format), linear.bias.detach())
    assert [name for name, _ in module.named_parameters()] == ["bias"]
    loaded = accel.MXLinear(64, 24, format=format)
    loaded.load_state_dict(module.state_dict())
    with torch.no_grad():
        assert_matches(module(x), expected)
        assert_matches(loaded.to(DEVICE, torch.float16)(x.half()), expected)
        assert_matches(torch.compile(module, backend="aot_eager", fullgraph=True)(x), expected)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            assert module(x).dtype == torch.bfloat16


def test_code_that_looks_at_or_casts_a_layer():
    linear = torch.nn.Linear(64, 24, False, DEVICE, torch.bfloat16)
    module, x = accel.MXLinear.from_linear(linear), randn(2, 64)
    for name in ("dtype", "device", "shape", "ndim"):
        assert getattr(module.weight, name) == getattr(linear.weight, name)
    weight = module.weight
    assert (weight.size(-1), weight.numel(), weight.requires_grad) == (64, 24 * 64, False)
    assert accel.MXLinear.from_linear(module, "mxfp8") is module

    assert module.half().weight.dtype == torch.float16
    model = torch.nn.Sequential(module).type(torch.float32)
    assert (module.weight.dtype, module.blocks.data_ptr()) == (x.dtype, weight.blocks.data_ptr())
    assert_matches(model(x), exact_product(x, weight))
    assert module.to("meta").weight.device.type == "meta"


def test_the_builder_is_found_by_either_name():
    accelerator = accel.get_accelerator()
    assert accelerator.get_op_builder("scaled_matmul") is accel.ScaledMatmulBuilder
    op = accelerator.create_op_builder("ScaledMatmulBuilder").load()
    x, w = randn(2, 32), op.quantize_mx(randn(4, 32), "mxfp8")
    assert_matches(op.scaled_matmul(x, w), exact_product(x, w))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": randn(2, 96)}, ValueError, r"x: expected shape \[..., K=64\]"),
        ({"x": accel.quantize_mx(randn(2, 32), "mxfp8")}, ValueError, "x: expected shape"),
        ({"x": randn(2, 64).int()}, TypeError, "x: expected dtype"),
        ({"x": [1.0]}, TypeError, "x: expected a tensor"),
        ({"w": randn(8, 64)}, TypeError, "w: expected a QuantizedMX"),
        ({"w": accel.quantize_mx(randn(2, 8, 64), "mxfp4")}, ValueError, "w: expected 2 axes"),
        ({"bias": randn(1)}, ValueError, "bias: expected shape"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype"),
        ({"backend": "fast"}, ValueError, "backend"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        accel.scaled_matmul(**{"x": randn(2, 64), "w": weights(8, 64)} | change)


def test_a_state_dict_is_loaded_by_its_bits_or_refused():
    source, module = (
        accel.MXLinear.from_weight(weights(8, 64)),
        accel.MXLinear(64, 8, False, DEVICE),
    )
    state = source.state_dict()
    module.load_state_dict(state | {"scales": state["scales"].view(torch.float8_e8m0fnu)})
    assert torch.equal(module.scales, source.scales)
    with pytest.raises(TypeError, match="scales: expected dtype"):
        module.load_state_dict(state | {"scales": state["scales"].float()})


def test_a_saved_module_names_its_public_class_and_a_newer_state_dict_is_refused():
    module = accel.MXLinear.from_weight(weights(8, 64))
    assert b"accel._" not in pickle.dumps(module)
    state = module.state_dict()
    state._metadata[""]["version"] = 2
    with pytest.raises(ValueError, match="MXLinear: expected saved version 1, got 2"):
        module.load_state_dict(state)


def test_buffers_that_were_cast_or_replaced_are_refused():
    x, (cast, cut) = randn(2, 64), (accel.MXLinear.from_weight(weights(8, 64)) for _ in range(2))
    cast.blocks = cast.blocks.float()
    with pytest.raises(TypeError, match="w's blocks"):
        cast(x)
    cut.scales = cut.scales[:4]
    with pytest.raises(ValueError, match="w's scales"):
        cut(x)


def test_an_exported_product_can_be_changed_in_place_and_differentiated_twice():
    x, w = randn(2, 3, 32).requires_grad_(), weights(8, 32)
    model = torch.nn.Sequential(accel.MXLinear.from_weight(w), torch.nn.ReLU(inplace=True))
    found = []
    for out in (torch.export.export(model, (x,)).module()(x), (x @ w.dequantize().T).relu()):
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        found += torch.autograd.grad(first.square().sum(), x)
    assert_matches(*found)


def test_a_tracer_sees_the_quantisers_launch(triton):
    x = randn(2, 32)
    traced = make_fx(lambda x: accel.quantize_mx(x, "mxfp4", backend="triton").dequantize())(x + 9)
    assert torch.equal(traced(x), accel.quantize_mx(x, "mxfp4").dequantize())
