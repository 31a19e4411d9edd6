"""What a serving engine does to a cache: slots, padding, moving pages, and one pool of layers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accel
from tests.support import oracle
from tests.support.caches import BARE, KINDS, OWN, in_kind, same_bits, stored
from tests.support.harness import DEVICE, KERNELS, NAN, ints, randn

writers = pytest.mark.parametrize("backend", [*KERNELS, "reference"])
WRAPPED = [kind for kind in KINDS if kind not in BARE]


@writers
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(data=st.data(), page_size=st.sampled_from([1, 5]), kind=st.sampled_from([None, *OWN]))
def test_a_token_goes_to_its_slot_as_it_would_by_a_table(backend, data, page_size, kind):
    order = data.draw(st.permutations([*range(3 * page_size), -1, -7, -(2**40)]))
    slots = order[: data.draw(st.integers(0, 6))]
    k, v = randn(2, len(slots), 2, 64).unbind()
    caches = [in_kind(randn(3, page_size, 2, 64), kind) for _ in "kv"]
    expected = [cache.clone() for cache in caches]
    for token, slot in enumerate(slots):
        if slot >= 0:
            new, table = (k[None, None, token], v[None, None, token]), ints([[slot // page_size]])
            accel.append_kv(*expected, *new, slot % page_size, block_table=table, backend="sdpa")
    strided = ints(slots, torch.int64).repeat_interleave(2)[::2]
    accel.append_kv(*caches, k, v, slot_mapping=strided, backend=backend)
    assert all(map(same_bits, caches, expected))


@writers
@pytest.mark.parametrize("is_compiled", [False, True])
def test_slots_are_rotated_by_their_positions(backend, is_compiled):
    k, q, angles = randn(3, 1, 8), randn(3, 2, 8), randn(9, 4)
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "backend": backend}
    dense, cache = torch.zeros(1, 3, 1, 8, device=DEVICE), torch.zeros(2, 4, 1, 8, device=DEVICE)
    at = ints([8, 2, 5])
    rotated = accel.append_kv(
        dense, None, k[None], None, 0, q=q[None], positions=at[None], **rotary
    )

    def append(cache, slots):
        return accel.append_kv(
            cache, None, k, None, slot_mapping=slots, q=q, positions=at, **rotary
        )

    torch.compiler.reset()
    run = torch.compile(append, backend="aot_eager", fullgraph=True) if is_compiled else append
    assert torch.equal(run(cache, ints([6, -1, 1])), rotated[0])
    assert torch.equal(cache.flatten(0, 1)[[6, 1]], dense[0, [0, 2]])
    assert int(cache.any(-1).sum()) == 2


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (TypeError, "kv_lens: expected a tensor or an int", {"slot_mapping": None}),
        (ValueError, "expected None with slot_mapping", {"kv_lens": 0}),
        (ValueError, "expected None with slot_mapping", {"block_table": ints([[0], [1]])}),
        (ValueError, "slot_mapping: expected shape", {"slot_mapping": ints([0])}),
        (TypeError, "slot_mapping: expected dtype", {"slot_mapping": randn(2)}),
        (ValueError, "k: expected shape", {"k": randn(2, 1, 1, 8)}),
        (ValueError, "positions: exp", dict.fromkeys(["rotary_cos", "rotary_sin"], randn(8, 4))),
    ]
    + [(ValueError, r"slot_mapping\[1\]: .* than 8, got 8", {"slot_mapping": ints([0, 8])})]
    * (DEVICE.type == "cpu"),
)
def test_bad_slots_are_named_and_nothing_is_written(error, message, change):
    cache = torch.zeros(2, 4, 1, 8, device=DEVICE)
    good = {"k": randn(2, 1, 8), "v": None, "slot_mapping": ints([0, 7])}
    with pytest.raises(error, match=message):
        accel.append_kv(cache, None, **good | change)
    assert not cache.any()


@writers
def test_a_length_or_a_page_of_minus_one_is_padding_on_every_device(backend):
    cache, k = torch.zeros(3, 2, 1, 8, device=DEVICE), torch.ones(3, 2, 1, 8, device=DEVICE)
    table, ones = ints([[0, 9], [2, -1], [1, 0]]), torch.ones(4, 4, device=DEVICE)
    rotary = {"rotary_cos": ones, "rotary_sin": 0 * ones}
    at = ints([[-1, -1], [0, 1], [0, 1]])
    for options in ({}, rotary, rotary | {"positions": at}):
        lens = ints([-1, 1, 0])
        accel.append_kv(
            cache.zero_(), None, k, None, lens, block_table=table, backend=backend, **options
        )
        assert cache[..., 0, 0].tolist() == [[0, 0], [1, 1], [0, 1]]


@pytest.mark.cpu_only
@pytest.mark.parametrize(("length", "page"), [(-2, 0), (0, -2)])
def test_other_negative_values_still_raise(length, page):
    cache, k = torch.zeros(1, 2, 1, 8), torch.ones(1, 1, 1, 8)
    with pytest.raises(ValueError, match="got -2"):
        accel.append_kv(cache, None, k, None, ints([length]), block_table=ints([[page]]))


def test_a_page_outside_the_window_may_be_freed(each):
    q, k, v = randn(1, 2, 2, 16), randn(4, 4, 1, 16), randn(4, 4, 1, 16)
    options = {"kv_lens": ints([11]), "causal": True, "window": (5, 0)}
    expected, _ = oracle.attention(q, k, v, block_table=ints([[1, 2, 3]]), **options)
    k[0], v[0] = NAN, NAN
    out = each(q, k, v, block_table=ints([[-1, 2, 3]]), **options)
    torch.testing.assert_close(out.double(), expected.double(), atol=1e-5, rtol=0)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("left", "page"), [(6, -1), (5, -2)])
def test_a_freed_page_that_a_query_sees_raises_as_does_a_bad_one(left, page):
    q, k, table = randn(1, 2, 2, 16), randn(4, 4, 1, 16), ints([[page, 2, 3]])
    with pytest.raises(ValueError, match=rf"block_table\[0, 0\]: .* got {page}"):
        accel.attention(q, k, k, block_table=table, kv_lens=ints([11]), window=(left, 0))


def test_k_and_v_may_share_a_scale_for_each_head_but_not_for_each_token():
    k, v = randn(2, 1, 1, 2, 8).unbind()

    def append(scales):
        codes = torch.zeros(2, 1, 4, 2, 8, dtype=torch.int8, device=DEVICE)
        accel.append_kv(
            *(accel.QuantizedKV(x, s) for x, s in zip(codes, scales, strict=True)), k, v, 0
        )

    per_head, per_token = torch.ones(2, device=DEVICE), torch.ones(2, 1, 4, 2, device=DEVICE)
    append([per_head, per_head])
    append(per_token)
    with pytest.raises(ValueError, match="v_cache: expected memory of its own"):
        append([per_token[0], per_token[0]])


def append_to_layer(k_cache, v_cache, new):
    accel.append_kv(k_cache, v_cache, new, -new, slot_mapping=ints([5]))


def append_then_read_v_in_k(k_cache, v_cache, new):
    accel.append_kv(k_cache, None, new, None, slot_mapping=ints([5]))
    return v_cache * 2


def attend_into_layer(k_cache, v_cache, new):
    accel.attention(v_cache + new, v_cache, v_cache, out=k_cache)


@pytest.mark.parametrize(
    ("step", "compiler", "dynamic"),
    [
        (append_to_layer, "aot_eager", False),
        (append_to_layer, "aot_eager", True),
        (append_to_layer, "inductor", False),
        (append_then_read_v_in_k, "aot_eager", False),
        (attend_into_layer, "aot_eager", False),
    ],
)
def test_a_compiled_write_reaches_the_layer_that_it_was_given(step, compiler, dynamic):
    def views(pool, layer):
        k = pool[layer, :, 0]
        return k, k[..., :8] if step is append_then_read_v_in_k else pool[layer, :, 1]

    torch.compiler.reset()
    compiled = torch.compile(step, backend=compiler, dynamic=dynamic, fullgraph=True)
    pool = randn(3, 2, 2, 4, 1, 16)
    expected = pool.clone()
    for layer in (0, 2, 0):
        new = randn(1, 1, 16)
        result = compiled(*views(pool, layer), new)
        torch.testing.assert_close(result, step(*views(expected, layer), new))
        torch.testing.assert_close(pool, expected)


def test_layers_whose_memory_does_not_interleave_share_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(append_to_layer, backend="aot_eager", fullgraph=True)
    pool, new = torch.zeros(3, 2, 2, 4, 1, 16, device=DEVICE), randn(1, 1, 16)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for layer in pool:
            compiled(layer[0], layer[1], new)
    assert torch.equal(pool[:, 0, 1, 1], new.expand(3, -1, -1))


@pytest.mark.parametrize("kind", WRAPPED)
def test_pages_are_copied_and_swapped_as_a_tensors_are(kind):
    cache = in_kind(randn(5, 3, 2, 64), kind)
    expected, before = cache.dequantize(), cache.clone()
    host = cache.cpu().clone()
    for x, swapped in (cache, host), (expected, host.dequantize().to(DEVICE)):
        x[ints([0, 1], torch.int64)] = x[[1, 0]]
        x[2] = x[4]
        x[3:, 1] = swapped[0, 2]
        x[4, :, 1:].copy_(swapped[1, :, 1:])
    assert torch.equal(cache.dequantize(), expected)
    assert cache.copy_(host) is cache
    assert same_bits(cache, before)


def test_codes_follow_the_scale_of_the_cache_that_they_are_copied_to():
    x = torch.tensor([1.0, -3.0, 50.0, 100.0], device=DEVICE).expand(1, 1, 2, 4)
    source = accel.quantize_kv(x, "int8", scale=1.0)
    target = accel.empty_kv(
        (2, 1, 2, 4), "int8", scale=torch.tensor([1, 0.5], device=DEVICE), device=DEVICE
    )
    target[1] = source[0]
    assert target.dequantize()[1, 0].tolist() == [[1, -3, 50, 100], [1, -3, 50, 63.5]]
    assert target.scales.tolist() == [1, 0.5]


@pytest.mark.parametrize(
    ("error", "message", "index", "source"),
    [
        (TypeError, "source: expected a QuantizedKV", 0, lambda x: x[1].dequantize()),
        (ValueError, "source: expected the format", 0, lambda x: in_kind(x.dequantize(), "fp8")[1]),
        (ValueError, "source: expected the format", 0, lambda x: x[1, :, :1]),
        (ValueError, "index: this slice shares", (0, ..., slice(8)), lambda x: x[1, ..., :8]),
        (RuntimeError, "size", 0, lambda x: x[1, :2]),
        (IndexError, "out of", 2, lambda x: x[1]),
    ],
)
def test_a_refused_copy_changes_nothing(error, message, index, source):
    cache = accel.quantize_kv(randn(2, 3, 2, 16), "int8")
    before = cache.clone()
    with pytest.raises(error, match=message):
        cache[index] = source(cache)
    assert same_bits(cache, before)


def test_a_copy_of_pages_compiles():
    def copy(cache, to, source):
        cache[to] = cache[source]

    cache = accel.quantize_kv(randn(3, 2, 2, 16), "fp8")
    expected = cache.dequantize()[[2, 1, 2]]
    torch.compiler.reset()
    torch.compile(copy, backend="aot_eager", fullgraph=True)(cache, ints([0]), ints([2]))
    assert torch.equal(cache.dequantize(), expected)


@pytest.mark.parametrize("kind", ["int4", "int8 per tensor"])
def test_a_page_is_contiguous_if_asked_for(kind):
    cache = in_kind(randn(3, 4, 2, 16), kind)
    made = cache.contiguous()
    assert not cache[1].data.is_contiguous()
    assert all(x.is_contiguous() for x in stored(made[1]))
    assert same_bits(made, cache)
    assert made.contiguous().data is made.data


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int4", "int8 per tensor"])
def test_pages_are_swapped_through_pinned_memory(kind):
    cache = in_kind(randn(3, 4, 2, 16), kind)
    host, expected = cache.cpu().pin_memory(), cache.dequantize()[[2, 1, 2]]
    assert all(x.is_pinned() for x in stored(host))
    host[1].copy_(cache[2], non_blocking=True)
    cache[0].copy_(host[1], non_blocking=True)
    assert torch.equal(cache.dequantize(), expected)
