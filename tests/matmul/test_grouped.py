"""The grouped product equals each expert's dense product on that expert's rows."""

import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import accel
from accel._calls.matmul import as_matmul_call, validate_matmul
from accel._platform.device import describe
from accel._tuning.config import Config
from accel.kernels.fallback.matmul import IN_TORCH
from accel.kernels.runtime.sizes import cdiv, most_tiles
from accel.op_builder.common import triton_support
from accel.op_builder.scaled_matmul import plan as matmul_plan
from tests.support.harness import DEVICE, KERNELS, NAN, Harness, assert_matches, ints, randn
from tests.support.weights import exact_grouped, mx_weights

pytestmark = pytest.mark.filterwarnings("ignore::accel.FallbackWarning")

backends = pytest.mark.parametrize("backend", [*KERNELS, "reference"])
# "tiled" is the fall-back as it runs on a GPU, without reading the offsets on the host.
ways = pytest.mark.parametrize("way", [*KERNELS, "reference", "tiled"])


def unchecked_plan(way, x, w, offsets, bias=None):
    """A plan and its call, which skip the check of the offsets' values as a GPU's do."""
    call = as_matmul_call(x, w, bias, backend=None if way == "tiled" else way, offsets=offsets)
    if way == "tiled":
        return matmul_plan.torch_plan(validate_matmul(call), IN_TORCH), call
    return matmul_plan.find_plan(call), call


@ways
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.sampled_from([0, 0, 1, 2, 16, 17, 35]), min_size=1, max_size=5),
    spare=st.sampled_from([0, 1, 20]),
    shape=st.sampled_from([(1, 32), (77, 96), (16, 288)]),
    format=st.sampled_from(["mxfp4", "mxfp8"]),
    precision=st.integers(0, 2),
)
@example(sizes=[0, 0], spare=0, shape=(16, 32), format="mxfp4", precision=1)
@example(sizes=[0, 0], spare=3, shape=(16, 32), format="mxfp4", precision=1)
@example(sizes=[0, 17, 0, 1, 0], spare=2, shape=(77, 96), format="mxfp4", precision=2)
def test_random_groups(way, sizes, spare, shape, format, precision):
    """NaN fills all that must not be read: idle experts, and the rows after the last offset."""
    dtypes, (n, k), used = Harness(way).dtypes, shape, sum(sizes)
    dtype, w = dtypes[min(precision, len(dtypes) - 1)], mx_weights(len(sizes), n, k, format=format)
    offsets = ints(list(itertools.accumulate(sizes)), [torch.int32, torch.int64][spare % 2])
    x, d_out = (randn(used + spare, width + 1, dtype=dtype)[:, 1:] for width in (k, n))
    bias, is_idle = randn(len(sizes), n, dtype=dtype), ints(sizes) == 0
    x[used:], d_out[used:], bias[is_idle], w.scales[is_idle] = NAN, NAN, NAN, 255

    plan, call = unchecked_plan(way, x, w, offsets, bias)
    out, d_x = plan.forward(call), plan.gradient_of_x(d_out, call)
    expected = exact_grouped(leaf := x.double().requires_grad_(), w, offsets, bias)
    assert out.dtype == d_x.dtype == dtype
    assert_matches(out, expected.detach())
    assert_matches(d_x, torch.autograd.grad(expected, leaf, d_out.double())[0])
    assert not out[used:].any()


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.sampled_from([1, 3, 16]))
def test_the_grid_has_a_tile_for_every_row(sizes, height):
    assert sum(cdiv(x, height) for x in sizes) <= most_tiles(sum(sizes), len(sizes), height)


@pytest.mark.parametrize("weights_first", [False, True])
def test_triton_splits_sum_to_the_same_bits_every_time(triton, weights_first):
    x, w = randn(4, 1056, dtype=triton.dtypes[-1]), mx_weights(3, 40, 1056)
    offsets, bias = ints([1, 1, 3]), randn(3, 40)
    call, device = as_matmul_call(x, w, bias, offsets=offsets), describe(DEVICE)
    config = Config(16, 64, 4, 2, 8, (("weights_first", weights_first),), 128)
    scheduled = triton_support.scheduled_as(device)
    launch = matmul_plan.fitted(validate_matmul(call), scheduled, [config], DEVICE)
    first, second = (launch.bind(DEVICE)(call) for _ in range(2))
    assert launch.splits == 2
    assert torch.equal(first, second)
    assert_matches(first, exact_grouped(x, w, offsets, bias))


@backends
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_of_x_and_the_bias(backend, compiled):
    leaves = [randn(*shape).half().requires_grad_() for shape in [(7, 64), (3, 24)]]
    w, d_out = mx_weights(3, 24, 64), randn(7, 24).half()

    def product(x, bias, offsets):
        return accel.grouped_matmul(x, w, offsets, bias, backend=backend).mul_(2)

    if compiled:
        product = torch.compile(product, backend="aot_eager", fullgraph=True, dynamic=True)
    for offsets in (ints([2, 2, 6]), ints([0, 9, 7, 9, 7, 9])[::2]):
        found, expected = (
            product(*leaves, offsets),
            2 * exact_grouped(leaves[0], w, offsets, leaves[1]),
        )
        assert_matches(found.detach(), expected.detach())
        gradients = [torch.autograd.grad(out, leaves, d_out.to(out)) for out in (found, expected)]
        for a, b in zip(*gradients, strict=True):
            assert_matches(a, b)


@backends
def test_a_second_derivative_and_batched_gradients(backend):
    x, w, offsets = randn(4, 32).requires_grad_(), mx_weights(2, 8, 32), ints([1, 3])
    found, d_outs = [], randn(2, 4, 8)
    for out in (
        accel.grouped_matmul(x, w, offsets, backend=backend),
        exact_grouped(x, w, offsets).float(),
    ):
        (batched,) = torch.autograd.grad(out, x, d_outs, retain_graph=True, is_grads_batched=True)
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        found.append([batched, *torch.autograd.grad(first.square().sum(), x)])
    for a, b in zip(*found, strict=True):
        assert_matches(a, b)


def test_transforms_and_autocast():
    x, tangent, w, offsets = randn(4, 32), randn(4, 32), mx_weights(2, 8, 32), ints([1, 3])

    def product(x):
        return accel.grouped_matmul(x, w, offsets)

    def jvp(x):
        return torch.func.jvp(product, (x,), (tangent,))[1]

    assert_matches(jvp(x), exact_grouped(tangent, w, offsets))
    assert_matches(torch.compile(jvp, backend="aot_eager")(x), exact_grouped(tangent, w, offsets))
    expected = torch.stack([exact_grouped(each, w, offsets) for each in (x, tangent)])
    assert_matches(torch.vmap(product)(torch.stack([x, tangent])), expected)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert product(x).dtype == torch.bfloat16


def test_the_custom_op_passes_opcheck():
    x, bias = randn(3, 32).requires_grad_(), randn(2, 8).requires_grad_()
    call = as_matmul_call(x, mx_weights(2, 8, 32), bias, offsets=ints([1, 3]))
    results = torch.library.opcheck(torch.ops.accel.scaled_matmul, tuple(call))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, 256, 400, 800, 4096])
def test_gpt_oss_shapes_with_each_row_of_the_table(rows):
    x, w = randn(rows, 2880, dtype=torch.bfloat16).requires_grad_(), mx_weights(32, 320, 2880)
    offsets = torch.randint(32, (rows,)).bincount(minlength=32).cumsum(0).to(DEVICE)
    out, expected = (
        accel.grouped_matmul(x, w, offsets, backend="triton"),
        exact_grouped(x, w, offsets),
    )
    assert_matches(out.detach(), expected.detach())
    d_out = torch.randn_like(out)
    assert_matches(*(torch.autograd.grad(y, x, d_out.to(y))[0] for y in (out, expected)))


@pytest.mark.graphs
@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_a_captured_product_follows_new_offsets(backend):
    x, w = randn(6, 4096, dtype=torch.bfloat16), mx_weights(3, 128, 4096)
    offsets, graph = ints([2, 4, 6]), torch.cuda.CUDAGraph()
    accel.grouped_matmul(x, w, offsets, backend=backend)
    with torch.cuda.graph(graph):
        out = accel.grouped_matmul(x, w, offsets, backend=backend)
    for ends in ([0, 6, 6], [1, 1, 3]):
        offsets.copy_(ints(ends))
        graph.replay()
        assert_matches(out, exact_grouped(x, w, offsets))


BAD_OFFSETS = [[3, 2, 5], [-1, 2, 5], [1, 2, 6], [1, 2**40, -(2**40)]]


@pytest.mark.cpu_only
@backends
@pytest.mark.parametrize("ends", BAD_OFFSETS)
def test_bad_offsets_raise_on_a_cpu(backend, ends):
    x, w = randn(5, 32), mx_weights(3, 8, 32)
    with pytest.raises(ValueError, match=r"offsets\[\d\]: expected \d to 5"):
        accel.grouped_matmul(x, w, ints(ends, torch.int64), backend=backend)


@pytest.mark.cpu_only
def test_bad_offsets_raise_when_compiled_or_transformed():
    x, w, offsets = randn(5, 32), mx_weights(3, 8, 32), ints(BAD_OFFSETS[0])

    def total(x):
        return accel.grouped_matmul(x, w, offsets).sum()

    for run in (torch.compile(total, backend="aot_eager", fullgraph=True), torch.func.grad(total)):
        with pytest.raises(ValueError, match=r"offsets\[1\]: expected 3 to 5"):
            run(x)


@pytest.mark.parametrize("way", [*KERNELS, "tiled"])
@pytest.mark.parametrize("ends", BAD_OFFSETS)
def test_unchecked_bad_offsets_stay_inside_the_tensors(way, ends, monkeypatch, forgetful):
    """NaN surrounds each input, and the result lies in the middle of a tensor of sevens."""
    x, bias = torch.full((37, 32), NAN, device=DEVICE), torch.full((7, 8), NAN, device=DEVICE)
    w, out = mx_weights(35, 8, 32), torch.full((37, 8), 7.0, device=DEVICE)
    x[16:21], bias[2:5], w.scales[:16], w.scales[19:] = 1, 1, 255, 255
    module = "runtime.kernel" if way == "triton" else "native.matmul"
    monkeypatch.setattr(f"accel.kernels.{module}.allocator", lambda *_: lambda: out[16:21])
    plan, call = unchecked_plan(way, x[16:21], w[16:19], ints(ends, torch.int64), bias[2:5])
    assert plan.forward(call).isfinite().all()
    assert (torch.cat([out[:16], out[21:]]) == 7).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": randn(1, 2, 64)}, ValueError, r"x: expected shape \[T, K=64\]"),
        ({"x": mx_weights(2, 64)}, TypeError, "x: expected a tensor"),
        ({"w": randn(3, 8, 64)}, TypeError, "w: expected a QuantizedMX"),
        ({"w": mx_weights(8, 64)}, ValueError, "w: expected 3 axes"),
        ({"w": mx_weights(3, 8, 64)[:0]}, ValueError, "w: expected at least one expert"),
        ({"offsets": None}, TypeError, "offsets: expected a tensor"),
        ({"offsets": [0, 1, 2]}, TypeError, "offsets: expected a tensor"),
        ({"offsets": randn(3)}, TypeError, "offsets: expected dtype"),
        ({"offsets": ints([0, 0, 1, 2])}, ValueError, r"offsets: expected shape \[E=3\]"),
        ({"offsets": ints([0, 1, 2]).to("meta")}, ValueError, "offsets: expected device"),
        ({"bias": randn(8)}, ValueError, r"bias: expected shape \[E=3, N=8\]"),
    ],
)
def test_bad_input_is_named(change, error, message):
    good = {"x": randn(2, 64), "w": mx_weights(3, 8, 64), "offsets": ints([0, 1, 2])}
    with pytest.raises(error, match=message):
        accel.grouped_matmul(**good | change)
