"""Appending, against a loop over tokens."""

import random
from itertools import accumulate

import pytest
import torch

import accel
from accel._calls.append import AppendCall
from accel._platform.device import describe
from accel.kernels.fallback import append as torch_append
from accel.kernels.native import append as native_append
from accel.op_builder.kv_cache import plan as append_plan
from tests.support import oracle
from tests.support.caches import KINDS, OWN, in_kind, same_bits, stored
from tests.support.harness import DEVICE, KERNELS, assert_matches, ints, randn

writers = pytest.mark.parametrize("backend", [*KERNELS, "reference"])


def rotated(x, cos, sin, is_interleaved):
    """One token's heads, as complex numbers."""
    pairs, x = len(cos), x.double().clone()
    real = slice(0, 2 * pairs, 2) if is_interleaved else slice(pairs)
    imaginary = slice(1, 2 * pairs, 2) if is_interleaved else slice(pairs, 2 * pairs)
    turned = torch.complex(x[:, real], x[:, imaginary]) * torch.complex(cos.double(), sin.double())
    x[:, real], x[:, imaginary] = turned.real, turned.imag
    return x


def unchecked(backend, *arguments, kv_lens, **options):
    """As on a GPU, where nothing looks at lengths and page numbers before the backend."""
    call = AppendCall(*arguments, kv_lens=kv_lens, **options)
    bind = {"triton": append_plan._bind, "native": native_append.bind}.get(backend)
    return (bind(call) if bind else torch_append.append)(call)


def random_append(rng, dtypes):
    torch.manual_seed(rng.getrandbits(32))
    dtype, index = rng.choice(dtypes), rng.choice([torch.int32, torch.int64])
    batch, heads, page = rng.randint(1, 3), rng.choice([1, 3]), rng.choice([0, 1, 5])
    dim, value_dim = rng.choice([(64, 64), (192, 128)])
    options, outer, counts = {}, (batch, 10), [rng.choice([1, 4])] * batch
    tokens = (batch, counts[0])
    if rng.random() < 0.4:
        counts = [rng.randint(0, 4) for _ in range(batch)]
        tokens = (sum(counts) + rng.randint(0, 2),)
        options["cu_seqlens"] = ints([0, *accumulate(counts)], index)
    if page:
        outer = (batch * 10 // page, page)
        options["block_table"] = torch.randperm(outer[0]).view(batch, -1).to(DEVICE, index)
    lens = [rng.randint(0, 10 - count) for count in counts]
    if rng.random() < 0.7:
        angles = randn(12, rng.choice([3, 16, dim // 2])) * 3
        table_dtype = rng.choice([dtype, torch.float32])
        options["rotary_cos"] = angles.cos().to(table_dtype)
        options["rotary_sin"] = angles.sin().to(table_dtype).T.contiguous().T
        options["rotary_interleaved"] = rng.random() < 0.5
        if rng.random() < 0.5:
            options["positions"] = torch.randint(12, tokens).to(DEVICE, index)
        if rng.random() < 0.7:
            options["q"] = randn(*tokens, 2 * heads, dim + 1, dtype=dtype)[..., 1:]
    k, v = randn(*tokens, heads, dim + value_dim, dtype=dtype).split([dim, value_dim], -1)
    caches = [randn(*outer, heads, size, dtype=dtype) * 2 for size in (dim, value_dim)]
    return caches, k, v, ints(lens, index), counts, options


def expected_writes(k, v, lens, counts, options):
    """For each new token: its index in a cache, its K and V, and its rotated Q or None."""
    token = 0
    for b, count in enumerate(counts):
        for slot in range(lens[b], lens[b] + count):
            new = [x.flatten(0, -3)[token] for x in (k, v, options.get("q", k))]
            if "rotary_cos" in options:
                at = options["positions"].flatten()[token] if "positions" in options else slot
                angle = options["rotary_cos"][at], options["rotary_sin"][at]
                new[::2] = (rotated(x, *angle, options["rotary_interleaved"]) for x in new[::2])
            place = b, slot
            if "block_table" in options:
                page = 10 // options["block_table"].shape[1]
                place = int(options["block_table"][b, slot // page]), slot % page
            yield place, *new
            token += 1


@writers
@pytest.mark.parametrize("number", range(30))
def test_random_appends_write_their_slots_and_no_others(backend, number, triton):
    caches, k, v, lens, counts, options = random_append(random.Random(number), triton.dtypes)
    expected, before = [cache.double() for cache in caches], lens.clone()
    q = accel.append_kv(*caches, k, v, lens, backend=backend, **options)
    assert (q is None) == ("q" not in options)
    for token, (place, *new) in enumerate(expected_writes(k, v, lens.tolist(), counts, options)):
        expected[0][place], expected[1][place] = new[:2]
        if q is not None:
            assert_matches(q.flatten(0, -3)[token], new[2])
    assert_matches(caches[0], expected[0])
    assert torch.equal(caches[1].double(), expected[1])
    assert torch.equal(lens, before)


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_triton_and_torch_write_the_same_bits_in_every_format(kind, number, triton):
    results = []
    for backend in ("triton", "reference"):
        rng = random.Random(f"{kind} {number}")
        plain, k, v, lens, counts, options = random_append(rng, triton.dtypes)
        caches = [in_kind(x, rng.choice([kind, kind, None]), rng) for x in plain]
        expected = [oracle.dequantized(cache).double().clone() for cache in caches]
        results.append([*caches, accel.append_kv(*caches, k, v, lens, backend=backend, **options)])
    assert all(a is b or same_bits(a, b) for a, b in zip(*results, strict=True))

    found = [oracle.dequantized(cache).double() for cache in caches]
    for place, *new in expected_writes(k, v, lens.tolist(), counts, options):
        for side in (0, 1):
            assert (found[side][place] - new[side]).norm() < 0.2 * new[side].norm()
            expected[side][place] = found[side][place]
    assert all(map(torch.equal, found, expected))


@writers
@pytest.mark.parametrize("kind", OWN)
def test_appending_token_by_token_equals_quantising_at_once(backend, kind):
    (format, options), x = OWN[kind], randn(2, 3, 2, 64)
    whole = accel.quantize_kv(x, format, backend=backend, **options)
    if "scale" in options:
        options = {"scale": whole.scales}
    cache = accel.empty_kv(x.shape, format, device=DEVICE, **options)
    for step in range(3):
        accel.append_kv(cache, None, x[:, step : step + 1], None, step, backend=backend)
    assert same_bits(cache, whole)


@writers
@pytest.mark.parametrize("kind", [None, "int4", "mxfp4", "bare e4m3"])
@pytest.mark.parametrize(
    ("lens", "table", "written"),
    [
        ([4, 4], None, []),
        ([3, 2**31 - 1], None, [(0, 3)]),
        ([-1, 0], None, [(1, 0), (1, 1)]),
        ([2**40, -(2**40)], None, []),
        ([3, 0], [[1], [-1]], [(1, 3)]),
        ([0, 2], [[2], [0]], [(0, 2), (0, 3)]),
        ([0, 0], [[2**32], [-2]], []),
    ],
)
def test_a_token_with_no_slot_is_dropped(backend, kind, lens, table, written):
    memory = in_kind(randn(4, 6, 1, 32), kind)
    before, k = oracle.dequantized(memory).clone(), torch.full((2, 2, 1, 32), 96.0, device=DEVICE)
    table = table and ints(table, torch.int64)
    cache = memory[1:3, 1:5]
    unchecked(backend, cache, None, k, None, kv_lens=ints(lens, torch.int64), block_table=table)
    for outer, slot in written:
        before[outer + 1, slot + 1] = 96
    assert torch.equal(oracle.dequantized(memory), before)


@writers
def test_lengths_on_the_host_raise_past_capacity_and_write_nothing(backend):
    cache, k = torch.zeros(2, 16, 1, 8, device=DEVICE), randn(2, 1, 1, 8)
    for lens in [16] + [ints([3, 16])] * (DEVICE.type == "cpu"):
        with pytest.raises(ValueError, match="expected room for 1 more in 16 slots, got 16"):
            accel.append_kv(cache, None, k, None, lens, backend=backend)
    assert not cache.any()


@writers
def test_latent_attention_rotates_only_the_tail(backend):
    cache, latent, tail = (
        torch.zeros(1, 4, 1, 96, device=DEVICE),
        randn(1, 1, 1, 64),
        randn(1, 1, 1, 32),
    )
    angles = randn(4, 16)
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    accel.append_kv(cache[..., 64:], cache[..., :64], tail, latent, 2, backend=backend, **rotary)
    turned = rotated(tail[0, 0], angles[2].cos(), angles[2].sin(), False)
    assert_matches(cache[0, 2], torch.cat([latent[0, 0], turned], -1))


@writers
@pytest.mark.parametrize(("batch", "tokens", "slots"), [(0, 1, 4), (2, 0, 4), (2, 0, 0)])
def test_nothing_to_append(backend, batch, tokens, slots):
    k, cache = (
        randn(batch, tokens, 2, 32),
        accel.empty_kv((batch, slots, 2, 32), "int4", device=DEVICE),
    )
    accel.append_kv(cache, None, k, None, ints([0] * batch), backend=backend)
    assert not cache.dequantize().any()
    assert accel.quantize_kv(k, "fp8", scale="head", backend=backend).shape == k.shape


@pytest.mark.filterwarnings("ignore::accel.FallbackWarning")
def test_gradients_flow_into_a_plain_cache_and_triton_refuses_them():
    k, cache = randn(2, 2, 1, 8).requires_grad_(), torch.zeros(2, 4, 1, 8, device=DEVICE)
    with pytest.raises(accel.BackendError, match="does not support gradients"):
        accel.append_kv(cache, None, k, None, 1, backend="triton")
    unchecked("reference", cache, None, k, None, kv_lens=ints([1, 3]))
    cache.sum().backward()
    assert k.grad[..., 0, 0].tolist() == [[1, 1], [1, 0]]
    assert not any(x.requires_grad for x in stored(accel.quantize_kv(k, "int8", backend="triton")))


@writers
def test_autograd_notices_a_write_to_a_cache_that_it_saved(backend):
    cache, weight = randn(1, 4, 1, 8), randn(8).requires_grad_()
    loss = (cache * weight).sum()
    accel.append_kv(cache, None, randn(1, 1, 1, 8), None, 0, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_builder_offers_both_functions():
    op = accel.get_accelerator().create_op_builder("KVCacheBuilder").load()
    cache = op.quantize_kv(torch.zeros(1, 2, 1, 8, device=DEVICE), "int8", scale=0.5)
    op.append_kv(cache, None, torch.full((1, 1, 1, 8), 1000.0, device=DEVICE), None, 1)
    assert cache.data[0, :, 0, 0].tolist() == [0, 127]
    assert accel.KVCacheBuilder(describe(DEVICE)).is_compatible()


CACHE, NEW, TABLE = randn(2, 4, 1, 8), randn(2, 1, 1, 8), randn(4, 2)
ROTARY = {"rotary_cos": TABLE, "rotary_sin": TABLE}
SHARED = accel.empty_kv((2, 4, 1, 16), "fp8", device=DEVICE)
BAD = [
    (TypeError, "k: expected a tensor", {"k": None}),
    (TypeError, "v: expected a tensor", {"v": None}),
    (TypeError, "v_cache: expected a cache", {"v_cache": None}),
    (TypeError, "k_cache: expected dtype", {"k_cache": CACHE.half()}),
    (ValueError, "k_cache: expected shape", {"k_cache": CACHE[:1]}),
    (ValueError, "v_cache: expected shape", {"v_cache": randn(2, 5, 1, 8)}),
    (ValueError, "k_cache: .* expanded view", {"k_cache": CACHE[:1].expand(2, -1, -1, -1)}),
    (ValueError, "v_cache: expected memory of its own", {"v_cache": CACHE}),
    (ValueError, "k_cache: this slice shares", {"k_cache": SHARED[..., 8:][:, :4]}),
    (ValueError, "k: expected shape", {"k": NEW[0, 0, 0]}),
    (TypeError, "kv_lens", {"kv_lens": [0, 0]}),
    (ValueError, "kv_lens", {"kv_lens": -1}),
    (ValueError, "kv_lens: expected shape", {"kv_lens": ints([0])}),
    (ValueError, "block_table: expected shape", {"block_table": ints([0, 1])}),
    (TypeError, "rotary_sin: expected a tensor", {"rotary_cos": TABLE}),
    (ValueError, "rotary_cos: expected shape", {"rotary_cos": randn(4, 5), "rotary_sin": TABLE}),
    (ValueError, "rotary_cos: expected at least 4", {"kv_lens": 3} | dict.fromkeys(ROTARY, TABLE[:3])),
    (ValueError, "need rotary_cos", {"q": NEW}),
    (ValueError, "positions: expected shape", ROTARY | {"positions": ints([0, 0])}),
    (ValueError, "backend: expected one of", {"backend": "cuda"}),
] + [
    (ValueError, r"block_table\[1, 0\]: expected a page", {"block_table": ints([[0], [2]])}),
    (ValueError, "positions: expected 0 to 3", ROTARY | {"positions": ints([[0], [4]])}),
] * (DEVICE.type == "cpu")  # fmt: skip


@pytest.mark.parametrize(("error", "message", "change"), BAD)
def test_bad_input_is_named(error, message, change):
    good = {"k_cache": CACHE, "v_cache": CACHE.clone(), "k": NEW, "v": NEW, "kv_lens": 0}
    accel.append_kv(**good)
    with pytest.raises(error, match=message):
        accel.append_kv(**good | change)


@writers
def test_a_token_with_no_angle_is_dropped(backend):
    cache, angles = torch.zeros(2, 4, 1, 8, device=DEVICE), dict.fromkeys(ROTARY, TABLE[:3])
    unchecked(backend, cache, None, NEW, None, kv_lens=ints([2, 3]), **angles)
    assert cache.any(-1)[..., 0].nonzero().tolist() == [[0, 2]]
