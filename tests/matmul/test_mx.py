"""MXFP codes against ml_dtypes, and what holds them."""

import copy
import io

import ml_dtypes
import numpy as np
import pytest
import torch

import accel
from tests.support.harness import DEVICE, INF, KERNELS, NAN, ROOT, ints, randn

TYPES = {"mxfp4": ml_dtypes.float4_e2m1fn, "mxfp8": ml_dtypes.float8_e4m3fn}
FIXTURE = ROOT / "tests/fixtures/mx-v1.pt"

formats = pytest.mark.parametrize("format", TYPES)
backends = pytest.mark.parametrize("backend", [*KERNELS, "reference"])


def values_of(w):
    """By ml_dtypes, in fp64."""
    codes = w.blocks.cpu().numpy()
    if w.format == "mxfp4":
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], 32)
    scales = w.scales.cpu().numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    values = codes.view(TYPES[w.format]).astype(np.float64) * scales[..., None]
    return torch.from_numpy(values).flatten(-2).to(w.device)


def every_code(format, scales):
    """A row for each byte of codes with each of `scales`. The rest of its block is zeros."""
    byte, scale = torch.cartesian_prod(torch.arange(256), torch.tensor(scales)).byte().unbind(1)
    blocks = torch.zeros(len(byte), 1, 16 if format == "mxfp4" else 32, dtype=torch.uint8)
    blocks[torch.arange(len(byte)), 0, torch.arange(len(byte)) % 16] = byte
    return accel.QuantizedMX(blocks.to(DEVICE), scale[:, None].to(DEVICE))


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected.to(found.dtype), atol=0, rtol=0, equal_nan=True)


@formats
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_every_code_with_every_scale_decodes_as_in_ml_dtypes(format, dtype):
    w = every_code(format, range(256))
    assert_equal(w.dequantize(dtype), values_of(w))


@formats
def test_the_kernels_decode_every_code_as_ml_dtypes_does(triton, format):
    w = every_code(format, [0, 1, 110, 127, 254, 255] if DEVICE.type == "cpu" else range(256))
    for dtype in triton.dtypes:
        expected = values_of(w).to(dtype)
        is_finite = expected.isfinite().all(1)
        picker = torch.eye(32, dtype=dtype, device=DEVICE)
        found = accel.scaled_matmul(picker, w, backend="triton").T
        assert_equal(found[is_finite], expected[is_finite])
        # One value that is not finite spoils its row's sums.
        assert not found[~is_finite].isfinite().any()
        assert found[expected.isnan().any(1)].isnan().all()


@formats
@backends
def test_quantising_follows_the_specification(format, backend):
    info = ml_dtypes.finfo(TYPES[format])
    top = int(np.log2(float(info.max)))
    codes = np.arange(2 ** (info.bits - 1) - (info.bits == 8), dtype=np.uint8).view(TYPES[format])
    steps = torch.tensor(codes.astype(np.float32))
    ties = (steps[1:] + steps[:-1]) / 2
    near = torch.cat([ties, ties * 1.000001, ties * 0.999999, steps[-1:] * 1.1])
    near = torch.cat([near, -near]).repeat(31).view(-1, 31)
    near = torch.cat([near, torch.full((len(near), 1), 2.0**top)], 1)
    spread = torch.randn(64, 32) * 2.0 ** torch.linspace(-140, 125, 64)[:, None].double()
    x = torch.cat([near, spread.float(), torch.zeros(1, 32), torch.full((1, 32), -3.4e38)])

    largest = x.double().abs().amax(1, keepdim=True).numpy()
    exponent = np.maximum(np.frexp(largest)[1] - 1 - top, -127)
    exponent[largest == 0] = -127
    scaled = np.clip(x.double().numpy() / 2.0**exponent, float(info.min), float(info.max))
    expected = scaled.astype(TYPES[format]).astype(np.float64) * 2.0**exponent

    w = accel.quantize_mx(x.to(DEVICE), format, backend=backend)
    assert w.scales.cpu().tolist() == (exponent + 127).tolist()
    assert_equal(values_of(w).cpu(), torch.from_numpy(expected))


@formats
@backends
def test_a_nan_takes_the_nan_scale_and_an_infinity_saturates(format, backend):
    x = torch.ones(2, 64, device=DEVICE)
    x[0, 3], x[1, 40] = NAN, -INF
    w = accel.quantize_mx(x, format, backend=backend)
    values = w.dequantize()
    assert w.scales[0, 0] == 255
    assert values[0, :32].isnan().all()
    assert (values[0, 32:] == 1).all()
    assert -INF < values[1, 40] < -2e38


@formats
def test_packed_tensors_are_wrapped_and_not_copied(format):
    experts = accel.quantize_mx(randn(3, 5, 64), format)
    assert (experts.shape, experts.blocks.shape[:3]) == ((3, 5, 64), (3, 5, 2))
    codes = torch.float4_e2m1fn_x2 if format == "mxfp4" else torch.float8_e4m3fn
    typed = experts.blocks.flatten(-2).view(codes), experts.scales.view(torch.float8_e8m0fnu)
    for parts in ((experts.blocks, experts.scales), typed):
        w = accel.QuantizedMX(*parts)
        assert (w.format, w.blocks.data_ptr()) == (format, experts.blocks.data_ptr())
        assert_equal(w[1][2:4].dequantize(), values_of(experts)[1, 2:4])


def test_a_routers_index_picks_experts():
    experts = accel.quantize_mx(randn(3, 5, 64), "mxfp4")
    for index in (torch.tensor(1), ints(-1), ints([2, 0, 2]), ints([[1], [0]]), np.int64(1)):
        assert_equal(experts[index].dequantize(), values_of(experts)[index])
    pick = torch.compile(lambda i: experts[i].dequantize(), backend="aot_eager", fullgraph=True)
    assert_equal(pick(ints(1)), values_of(experts)[1])


def test_version_1_opens_whole():
    saved = torch.load(FIXTURE, weights_only=True)
    for format in TYPES:
        w, state, values = (saved[format][key] for key in ("tensor", "module", "values"))
        module = accel.MXLinear(64, 3, format=format)
        module.load_state_dict(state)
        assert w.format == format
        assert_equal(w.dequantize(), values)
        assert_equal(module.weight.dequantize(), values)


def test_what_is_saved_loads_and_a_newer_version_is_refused(monkeypatch):
    w, file = accel.quantize_mx(randn(3, 64), "mxfp4"), io.BytesIO()
    torch.save(w, file)
    for other in (torch.load(io.BytesIO(file.getvalue()), weights_only=True), copy.deepcopy(w)):
        assert_equal(other.dequantize(), w.dequantize())
    monkeypatch.setattr("accel._quant.mx.SAVED_VERSION", 0)
    with pytest.raises(ValueError, match="saved version"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.uint8, device=DEVICE)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: accel.quantize_mx(randn(4, 48), "mxfp4"), ValueError, "w: .* multiple of 32"),
        (lambda: accel.quantize_mx(randn(4, 0), "mxfp8"), ValueError, "w: .* multiple of 32"),
        (lambda: accel.quantize_mx(randn(4, 32), "int4"), ValueError, "format"),
        (lambda: accel.quantize_mx(zeros(4, 32), "mxfp4"), TypeError, "w: expected dtype"),
        (lambda: accel.QuantizedMX(zeros(4, 2, 16), zeros(4, 3)), ValueError, "scales: .*shape"),
        (lambda: accel.QuantizedMX(zeros(4, 2, 16), zeros(2, 4)), ValueError, "scales: .*shape"),
        (lambda: accel.QuantizedMX(zeros(4, 24), zeros(4, 1)), ValueError, "scales: .*shape"),
        (lambda: accel.QuantizedMX(zeros(4, 16), randn(4, 1)), TypeError, "scales: .*dtype"),
        (lambda: accel.QuantizedMX(zeros(16), zeros(1))[0], IndexError, "index"),
        (lambda: accel.QuantizedMX(zeros(2, 16), zeros(2, 1))[zeros(2)], IndexError, "index"),
        (lambda: accel.MXLinear(40, 8), ValueError, "in_features"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
