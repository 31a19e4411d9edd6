"""Quantising, and the object that it returns."""

import copy
import io
import pickle

import pytest
import torch

import accel
from accel import QuantizedKV
from tests.support import oracle
from tests.support.caches import KINDS, OWN, in_kind, same_bits, xformers_rows
from tests.support.harness import (
    BACKENDS,
    DEVICE,
    INF,
    KERNELS,
    NAN,
    ROOT,
    Harness,
    assert_matches,
    ints,
    qkv,
    randn,
)

FP8 = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3fnuz": torch.float8_e4m3fnuz,
    "fp8_e5m2": torch.float8_e5m2,
}
# Of a head's largest value: half of the format's widest step, or for MXFP4 what saturating loses.
STEP = {
    "fp8": 1 / 28, "fp8_e4m3fnuz": 1 / 30, "fp8_e5m2": 1 / 14, "int8": 1 / 254, "int4": 1 / 14,
    "mxfp4": 1 / 4,
}  # fmt: skip

writers = pytest.mark.parametrize("backend", [*KERNELS, "reference"])


def row(*values, dim=32):
    x = torch.zeros(1, 1, 1, dim, device=DEVICE)
    x[..., : len(values)] = torch.tensor(values)
    return x


@writers
@pytest.mark.parametrize("kind", OWN)
def test_the_error_is_within_half_a_step(kind, backend):
    (format, options), x = OWN[kind], randn(2, 5, 3, 64)
    if "scale" not in options:
        x *= torch.logspace(-30, 30, 5, device=DEVICE)[:, None, None]
    cache = accel.quantize_kv(x, format, backend=backend, **options)
    assert (cache.shape, cache.device, cache.format) == (x.shape, x.device, format)
    largest = x.abs().max() if "scale" in options else x.abs().amax(-1, keepdim=True)
    assert ((cache.dequantize() - x).abs() <= 1.001 * STEP[format] * largest).all()
    torch.testing.assert_close(cache.dequantize(torch.float64), oracle.dequantized(cache))


@pytest.mark.parametrize("kind", OWN)
@pytest.mark.parametrize("backend", KERNELS)
def test_a_kernel_writes_the_bits_that_torch_does(kind, backend):
    format, options = OWN[kind]
    for dtype in Harness(backend).dtypes:
        x = randn(7, 3, 2 * 192, dtype=dtype)[..., ::2] * 3
        x[0, 0], x[1, 0], x[2, 0, 5], x[3, 0, 70], x[4] = 0, 1.5, INF, -INF, x[4] * 1e-4
        x[5] = (x[5] * 2).round() / 4  # Ties.
        x[6] *= x[6] > 0  # Zeros of both signs.
        kernel, plain = (
            accel.quantize_kv(x, format, backend=name, **options) for name in (backend, "reference")
        )
        assert same_bits(kernel, plain)


@writers
@pytest.mark.parametrize("format", FP8)
def test_fp8_rounds_as_torch_does_and_saturates(format, backend):
    dtype = FP8[format]
    points = torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num(0, 0, 0).sort()[0]
    ties = (points + points.roll(1)) / 2
    x = torch.stack([points, ties, ties.nextafter(points), ties.nextafter(-points.abs())])
    cache = accel.quantize_kv(x[None].to(DEVICE), format, scale=1.0, backend=backend)
    assert torch.equal(cache.data.cpu().view(torch.uint8)[0], x.to(dtype).view(torch.uint8))

    top = torch.finfo(dtype).max
    found = accel.quantize_kv(row(1e6, -1e6, INF, NAN), format, scale=1.0, backend=backend)
    torch.testing.assert_close(found.dequantize(), row(top, -top, top, NAN), equal_nan=True)


@writers
def test_mxfp4_follows_the_ocp_rules(backend):
    given = row(7.9, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -5.1, -0.26) * 2**-9
    cache = accel.quantize_kv(given, "mxfp4", backend=backend)
    assert cache.scales.item() == 127 - 9
    assert torch.equal(cache.dequantize(), row(6, 0, 1, 1, 2, 2, 4, 4, -6, -0.5) * 2**-9)
    assert cache.data.flatten()[:2].tolist() == [0x07, 0x22]


@writers
@pytest.mark.parametrize("format", STEP)
def test_nan_spoils_its_own_head_and_infinity_saturates(format, backend):
    x = torch.cat([row(1, NAN), row(1, INF, -INF), row()], 1)
    spoilt, saturated, zero = accel.quantize_kv(x, format, backend=backend).dequantize()[0, :, 0]
    assert spoilt.isnan().all()
    assert saturated.isfinite().all()
    assert saturated[1] > 1e37
    assert saturated[2] < -1e37
    assert not zero.any()


@writers
def test_int4_keeps_a_narrow_range_far_from_zero(backend):
    x = torch.linspace(1001.5, 1002.5, 32, device=DEVICE).view(1, 1, 1, 32)
    x = torch.cat([x, -x])
    assert (accel.quantize_kv(x, "int4", backend=backend).dequantize() - x).abs().max() < 0.09


def test_a_shifted_cache_gives_an_fp64_result():
    q, k, v = qkv(dim=32)
    out = accel.attention(q, k, v := in_kind(v, "int4"), out_dtype=torch.float64, backend="sdpa")
    assert_matches(out.float(), oracle.attention(q, k, v)[0])


def test_int4_at_the_top_of_fp16_stays_finite(each):
    v = row(65504, -65504).half()
    out = each(v, v * 0, accel.quantize_kv(v, "int4"))
    torch.testing.assert_close(out[..., :2], v[..., :2], rtol=0.01, atol=0)


@pytest.mark.parametrize("dtype", FP8.values())
def test_every_fp8_byte_is_read_as_torch_reads_it(each, dtype):
    v = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(1, 1, 2, 128).view(dtype)
    for q_dtype in each.dtypes:
        q = randn(1, 1, 2, 16, dtype=q_dtype)
        torch.testing.assert_close(each(q, q, v), v.to(q_dtype), atol=0, rtol=0, equal_nan=True)


def test_every_other_code_is_read_exactly(each):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(1, 1, 2, 128)
    pairs = torch.tensor([2.0, -7.0], device=DEVICE).half().expand(1, 1, 2, 2)
    exponents = torch.arange(120, 136, dtype=torch.uint8, device=DEVICE).view(1, 1, 2, 8)
    q = randn(1, 1, 2, 16, dtype=torch.float16)
    for scales, format in ((None, "int8"), (pairs, "int4"), (exponents, "mxfp4")):
        v = QuantizedKV(codes, scales, format)
        assert torch.equal(each(q, q, v), oracle.dequantized(v).half())


def test_scales_are_applied_to_the_output_and_the_lse(each):
    q, k, v = qkv(keys=2)
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    wrapped = QuantizedKV(k, 0.5), QuantizedKV(v, torch.tensor(2.0, device=DEVICE))
    assert wrapped[0].data.data_ptr() == k.data_ptr()
    each.check(q, *wrapped, clean=(k.float() * 0.5, v.float() * 2))


@pytest.mark.parametrize("kind", ["fp8", "int8", "int4", "int4 in 4", "mxfp4", "fp8 per head"])
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_queries_and_scales_far_outside_fp16(each, kind, size):
    q, k, v = qkv(keys=70, dim=64, dtype=each.dtypes[-1] if DEVICE.type != "cpu" else torch.float32)
    each_key = torch.logspace(-3, 0, 70, device=DEVICE).to(v.dtype)[:, None, None]
    k, v = in_kind(k / size, kind), in_kind(v * each_key * size, kind)
    out = each(q * size, k, v)
    assert_matches(out / size, oracle.attention(q * size, k, v)[0] / size)


@pytest.mark.parametrize("kind", ["int8", "int4", "mxfp4"])
def test_small_values_beside_a_large_one_that_is_hidden(each, kind):
    q, k, v = qkv(keys=40, dim=64, dtype=torch.float16)
    v = v.float() * 1e-2
    v[:, 3] *= 1e20
    keep = torch.arange(40, device=DEVICE) != 3
    each.check(q * 1000, in_kind(k.float() / 1000, kind), in_kind(v, kind), bias=keep)


@pytest.mark.parametrize("groups", [1, 2, 4, 8])
def test_xformers_rows_are_read_in_place(groups):
    x = randn(2, 5, 2, 64)
    packed, _ = xformers_rows(x, "int4", groups)
    cache = QuantizedKV.from_xformers(packed, "int4", groups=groups)
    assert (cache.dequantize() - x).abs().max() < (x.max() - x.min()) / 29
    packed.zero_()
    assert not cache.dequantize().any()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "bare" not in kind])
def test_it_slices_moves_and_saves_like_a_tensor(kind):
    cache = in_kind(randn(3, 6, 4, 64), kind)
    whole, rows = cache.dequantize(), torch.tensor([2, 0], device=DEVICE)
    everything = slice(None)
    for index in [
        1, (1, 2), slice(1, None), (everything, slice(1, 5, 2)), rows, (None, 0), (rows, rows),
        (..., slice(1, 3), everything), (..., slice(32)), (..., slice(32, 64)), slice(0),
        whole[..., 0, 0] > 0,
    ]:  # fmt: skip
        assert torch.equal(cache[index].dequantize(), whole[index]), index
    assert cache[1:].data.untyped_storage() is cache.data.untyped_storage()

    file = io.BytesIO()
    torch.save({"cache": cache, "part": cache[1:], "codes": cache.data}, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True, map_location="cpu")
    assert torch.equal(loaded["part"].dequantize(), cache[1:].to("cpu").dequantize())
    pickled = pickle.loads(pickle.dumps(cache))
    for other in (loaded["cache"].to(DEVICE), pickled, copy.deepcopy(cache), cache.clone()):
        assert same_bits(other, cache)
        assert other.data.data_ptr() != cache.data.data_ptr()
    assert copy.copy(cache).data.data_ptr() == cache.data.data_ptr()
    assert cache.to("meta").shape == cache.shape


def test_version_1_files_open():
    saved = torch.load(ROOT / "tests/fixtures/quantized-v1.pt", weights_only=True)
    assert {cache.format for cache, _ in saved.values()} == set(STEP)
    for cache, values in saved.values():
        assert torch.equal(cache.dequantize(), values)


def test_a_newer_file_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("accel._quant.kv.SAVED_VERSION", 2)
        newer = pickle.dumps(accel.empty_kv((1, 1, 1, 8), "int4"))
    with pytest.raises(ValueError, match="expected saved version 1, got 2"):
        pickle.loads(newer)


@pytest.mark.parametrize(
    ("format", "groups", "row_bytes"),
    [("fp8", 1, 132), ("int8", 1, 132), ("int4", 1, 68), ("int4", 4, 80), ("mxfp4", 1, 68)],
)
def test_an_empty_cache_holds_zeros_in_the_documented_bytes(format, groups, row_bytes):
    cache = accel.empty_kv((3, 5, 2, 128), format, groups=groups, device=DEVICE)
    assert cache.nbytes == 3 * 5 * 2 * row_bytes
    assert torch.equal(cache.dequantize(), torch.zeros(3, 5, 2, 128, device=DEVICE))


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name not in (*KERNELS, "ipex")])
def test_the_fallbacks_dequantise_in_bounded_pieces(backend, monkeypatch):
    sizes, dequantize = [], QuantizedKV.dequantize

    def spy(cache, dtype):
        sizes.append(cache.shape.numel())
        return dequantize(cache, dtype)

    q, k, v = qkv(queries=3, keys=100)
    k, v, options = in_kind(k, "int4"), in_kind(v, "fp8"), {"causal": True, "sinks": randn(4)}
    options |= {"kv_lens": ints([100, 37]), "bias": randn(100), "draft_mask": randn(2, 3, 3) > 0}
    monkeypatch.setattr("accel.kernels.fallback.attention._DEQUANTISED_ELEMENTS", 1000)
    monkeypatch.setattr(QuantizedKV, "dequantize", spy)
    q.requires_grad_()
    outs = (Harness(backend)(q, k, v, **options), oracle.attention(q, k, v, **options)[0])
    assert 0 < max(sizes) <= 1000
    assert_matches(*(out.detach() for out in outs))
    assert_matches(*(torch.autograd.grad(out.square().sum(), q)[0] for out in outs))


def codes(dtype=torch.uint8, dim=16):
    return torch.zeros(2, 5, 3, dim, device=DEVICE).to(dtype)


def scales(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


X, E4M3 = randn(2, 5, 3, 24), torch.float8_e4m3fn
BAD = [
    (ValueError, "format: expected one of", lambda: accel.quantize_kv(X, "int3")),
    (ValueError, "x: .* multiple of 32 for mxfp4", lambda: accel.quantize_kv(X, "mxfp4")),
    (ValueError, "x: .* multiple of 16 for int4 in 2", lambda: accel.quantize_kv(X, "int4", groups=2)),
    (ValueError, "groups: expected 1, 2, 4 or 8", lambda: accel.quantize_kv(X, "int4", groups=3)),
    (ValueError, "groups: expected 1 for fp8", lambda: accel.quantize_kv(X, "fp8", groups=2)),
    (ValueError, "scale: expected 'token' for int4", lambda: accel.quantize_kv(X, "int4", scale="head")),
    (ValueError, "scale: expected", lambda: accel.quantize_kv(X, "fp8", scale="channel")),
    (ValueError, "scale: expected", lambda: accel.quantize_kv(X, "fp8", scale=scales(2, 5, 3))),
    (ValueError, "positive, finite", lambda: accel.quantize_kv(X, "fp8", scale=1e-50)),
    (ValueError, "positive, finite", lambda: accel.quantize_kv(X.cpu(), "fp8", scale=torch.zeros(3))),
    (ValueError, "x: expected", lambda: accel.quantize_kv(X[0, 0], "fp8")),
    (TypeError, "x: expected dtype", lambda: accel.quantize_kv(codes(), "fp8")),
    (ValueError, "scale: expected", lambda: accel.empty_kv(X.shape, "fp8", scale="head")),
    (ValueError, "has none", lambda: accel.empty_kv(X.shape, torch.bfloat16, scale=2.0)),
    (ValueError, "shape: expected at least 0", lambda: accel.empty_kv((1, -1, 1, 8), "fp8")),
    (TypeError, "unquantised cache takes no scales", lambda: QuantizedKV(X.bfloat16(), 0.5)),
    (ValueError, "format: raw bytes", lambda: QuantizedKV(codes())),
    (TypeError, "data: expected dtype", lambda: QuantizedKV(codes(E4M3), format="fp8_e4m3fnuz")),
    (ValueError, "scales: expected shape", lambda: QuantizedKV(codes(E4M3), scales(2))),
    (ValueError, "scales: expected shape", lambda: QuantizedKV(codes(E4M3), scales(2, 5))),
    (ValueError, "scales: expected shape", lambda: QuantizedKV(codes(), scales(2, 5, 3, 2, dtype=torch.uint8), "mxfp4")),
    (TypeError, "scales: expected dtype", lambda: QuantizedKV(codes(), scales(2, 5, 3), "int4")),
    (TypeError, "scales: expected a tensor", lambda: QuantizedKV(codes(), None, "int4")),
    (TypeError, "scale_shift: expected a tensor", lambda: QuantizedKV.from_xformers(codes(torch.int32), "fp8")),
    (ValueError, "multiple of 16", lambda: QuantizedKV.from_xformers(codes(torch.int32, 17), "int4", groups=2)),
    (IndexError, "slices on the last two", lambda: QuantizedKV(codes(E4M3))[0, 0, 0]),
    (IndexError, "whole runs of 32", lambda: accel.empty_kv((1, 1, 1, 64), "mxfp4")[..., :16]),
    (TypeError, "use dequantize", lambda: QuantizedKV(codes(E4M3)).to(torch.float16)),
    (TypeError, "k: .* wrap integer codes", lambda: accel.attention(X, X.to(torch.int8), X)),
    (ValueError, "k: expected shape", lambda: accel.attention(X, QuantizedKV(codes(E4M3)), X)),
    (ValueError, "no gradient", lambda: accel.attention(X, X.to(E4M3).requires_grad_(), X)),
]  # fmt: skip


@pytest.mark.parametrize(("error", "message", "call"), BAD)
def test_bad_input_is_named(error, message, call):
    with pytest.raises(error, match=message):
        call()
