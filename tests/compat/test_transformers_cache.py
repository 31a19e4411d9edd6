"""The transformers front with dynamic, static and quantised caches."""

import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from tests.support.harness import DEVICE, NAN, assert_matches, ints
from tests.support.tiny_models import (
    IGNORE_DEPRECATION,
    WINDOW,
    assert_same,
    generate,
    in_pieces,
    logits_of,
    new_cache,
    padding,
    tiny,
    tokens,
)

transformers = pytest.importorskip("transformers")

from accel.compat.transformers import QuantizedKVCache  # noqa: E402

pytestmark = IGNORE_DEPRECATION


@pytest.mark.parametrize(
    ("kind", "pads"), [("llama", "absent"), ("llama", "holes"), ("llama4_text", "left")]
)
def test_unused_static_slots_are_never_read(kind, pads):
    model, ids, mask = tiny(kind), tokens(8), padding(pads)
    cache, pieces = new_cache("static", model), [2, 1, 1, 3, 1]
    cache.early_initialization(2, 2, 32, torch.float32, DEVICE)

    def poison(end):
        for layer in cache.layers:
            layer.keys[:, :, end:] = layer.values[:, :, end:] = NAN

    poison(0)
    found = in_pieces(model, ids, mask, cache, pieces, poison)
    assert_same(found, logits_of(tiny(kind, "eager"), ids, mask), mask)


class NoSync(TorchDispatchMode):
    """Fails on `.item()` and on copies off the device. It misses accel's reads of CPU lengths."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function is not torch.ops.aten._local_scalar_dense.default
        result = function(*arguments, **options or {})
        assert function is not torch.ops.aten._to_copy.default or result.device == DEVICE
        return result


@pytest.mark.parametrize(
    "cache", ["dynamic", "static", {}, {"recent": 2}, {"recent": 2, "capacity": 9}], ids=str
)
@torch.no_grad()
def test_a_decode_step_never_syncs(cache):
    model, ids, mask = tiny("gemma2"), tokens(9), padding("holes", 9)
    is_stock = isinstance(cache, str)
    cache = new_cache(cache, model) if is_stock else QuantizedKVCache(model.config, **cache)
    logits_of(model, ids[:, :8], mask[:, :8], cache)
    with NoSync():
        logits_of(model, ids[:, 8:], mask, cache)


class Rounded(transformers.DynamicCache):
    """The reference for a quantised cache: plain tensors, quantised and then dequantised."""

    def __init__(self, format="int8", value_format=None, groups=1, config=None):
        super().__init__(config=config)
        self.formats, self.groups = (format, value_format or format), groups

    def update(self, keys, values, layer, *_, **__):
        is_prompt = layer >= len(self.layers) or self.layers[layer].get_seq_length() == 0
        rounded = (
            accel.quantize_kv(x, format, groups=self.groups if format == "int4" else 1).dequantize()
            for x, format in zip((keys, values), self.formats, strict=True)
        )
        stored = super().update(*rounded, layer)
        return (keys, values) if is_prompt else stored


@functools.cache
def one_layer(kind, implementation="accel"):
    """With two layers, a last-bit difference in the first could change a code in the second."""
    model = copy.deepcopy(tiny(kind, implementation))
    del model.model.layers[1:]
    return model


@pytest.mark.parametrize(
    ("kind", "pads", "encoding"),
    [
        ("llama", "absent", {}),
        ("llama", "holes", {"format": "fp8"}),
        ("mistral", "left", {"format": "int4", "groups": 2}),
        ("gpt_oss", "right", {"format": "mxfp4"}),
        ("llama4_text", "left", {"value_format": "int4", "groups": 2}),
    ],
)
def test_a_quantised_cache_is_a_rounded_one(kind, pads, encoding):
    model, ids, mask = one_layer(kind), tokens(13), padding(pads, 13)
    cache, slots = QuantizedKVCache(model.config, capacity=9, recent=0, **encoding), []
    found = in_pieces(
        model, ids, mask, cache, after_each=lambda _: slots.append(cache.layers[0].keys.shape[1])
    )
    assert_same(found, in_pieces(one_layer(kind, "eager"), ids, mask, Rounded(**encoding)), mask)
    assert slots == [9, 9, 64, 64]
    assert cache.layers[0].keys.format == encoding.get("format", "int8")


@pytest.mark.parametrize("capacity", [0, 9])
@pytest.mark.parametrize("kind", ["lfm2", "qwen3_next", "falcon_h1", "deepseek_v3"])
def test_hybrid_and_mla_models_have_their_attention_layers_rounded(kind, capacity):
    model, eager, ids, mask = tiny(kind), tiny(kind, "eager"), tokens(13), padding("left", 13)

    def run(model, cache):
        logits = in_pieces(model, ids[:, :12], mask, cache, [8, 1, 3])
        cache.reorder_cache(ints([1, 0], torch.int64))
        last = in_pieces(model, ids[:, 12:].flip(0), None, cache, [1])
        return torch.cat([logits, last], 1)

    cache = QuantizedKVCache(model.config, "int4", capacity=capacity, recent=0)
    in_pieces(model, ids.flip(1), None, cache)
    cache.reset()
    assert_same(run(model, cache), run(eager, Rounded("int4", config=eager.config)), mask)
    assert cache.get_seq_length() == 13
    assert cache.layers[-1].keys.format == "int4"


@pytest.mark.parametrize("capacity", [0, 16])
def test_mla_under_sdpa_reads_no_unused_slot(capacity):
    """SDPA drops the mask of a decode step, and MLA's cache hands it plain tensors."""
    ids, models = tokens(13), (tiny("deepseek_v3", name) for name in ("sdpa", "accel"))
    caches = ((x, QuantizedKVCache(x.config, "int4", capacity=capacity, recent=2)) for x in models)
    assert_same(*(in_pieces(model, ids, None, cache) for model, cache in caches))


@pytest.mark.parametrize(
    ("kind", "formats"),
    [
        ("gpt_oss", {"format": "int4"}),
        ("llama4_text", {"format": "mxfp4"}),
        ("deepseek_v3", {"format": "int4"}),
        ("qwen3_next", {"value_format": "int4"}),
    ],
)
def test_four_bits_leave_a_short_text_unrounded_by_default(kind, formats):
    model, ids, mask = tiny(kind), tokens(13), padding("left", 13)
    found = in_pieces(model, ids, mask, QuantizedKVCache(model.config, **formats))
    assert_same(found, logits_of(tiny(kind, "eager"), ids, mask), mask)


@pytest.mark.parametrize("options", [{}, {"recent": 2}, {"recent": 8, "capacity": 20}], ids=str)
def test_a_cache_filled_in_inference_mode_goes_on_outside_it(options):
    model, ids = tiny("gemma2"), tokens(10)

    def run(mode):
        cache = QuantizedKVCache(model.config, **options)
        with mode():
            in_pieces(model, ids[:, :9], None, cache, [8, 1])
        cache.crop(-1)
        return generate(model, ids, torch.ones_like(ids), past_key_values=cache)

    assert torch.equal(run(torch.inference_mode), run(torch.no_grad))


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_a_quantised_cache_generates_and_can_be_reset(search):
    model, ids = one_layer("llama"), tokens(4, batch=1).repeat(1, 3)
    mask, cache = torch.ones_like(ids), QuantizedKVCache(model.config)
    expected = generate(one_layer("llama", "eager"), ids, mask, past_key_values=Rounded(), **search)
    in_pieces(model, tokens(13), None, cache)
    cache.reset()
    assert torch.equal(generate(model, ids, mask, past_key_values=cache, **search), expected)


def test_a_quantised_cache_is_copied_cropped_and_rebatched():
    ids, step = tokens(13), tokens(1, batch=3)

    @torch.no_grad()
    def run(model, original):
        in_pieces(model, ids, None, original)
        cache = copy.deepcopy(original)
        cache.crop(-4)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(ints([3, 0, 1], torch.int64))
        assert (original.get_seq_length(), cache.get_seq_length()) == (13, 9)
        return logits_of(model, step, None, cache)

    model = one_layer("llama")
    found = run(model, QuantizedKVCache(model.config))
    assert_same(found, run(one_layer("llama", "eager"), Rounded()))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_quantised_cache_refuses_other_implementations(implementation):
    model = tiny("llama", implementation)
    with pytest.raises(AttributeError, match="needs attn_implementation='accel'"):
        in_pieces(model, tokens(13), None, QuantizedKVCache(model.config))


def test_a_quantised_cache_refuses_what_it_would_get_wrong():
    model = tiny("llama")
    cache = QuantizedKVCache(model.config)
    with pytest.raises(ValueError, match="no gradient"):
        logits_of(model, tokens(3), None, cache)
    in_pieces(model, tokens(13), None, cache)
    with pytest.raises(ValueError, match=r"^tokens_to_remove: "):
        cache.crop(2)
    with torch.no_grad(), pytest.raises(ValueError, match="expected causal attention"):
        logits_of(model, tokens(3), None, cache, is_causal=False)


@pytest.mark.parametrize(
    ("kind", "arguments", "name"),
    [
        ("llama", {"format": "int3"}, "format"),
        ("llama", {"value_format": torch.float16}, "format, value_format"),
        ("llama", {"groups": 2}, "groups"),
        ("llama", {"capacity": -1}, "capacity"),
        ("t5", {}, "config"),
        ("llama", {"recent": -1}, "recent"),
        ("llama", {"recent": 1.5}, "recent"),
        ("mamba", {}, "config"),
        ("deepseek_v4", {}, "config"),
        ("deepseek_v3", {"value_format": "int4"}, "value_format"),
    ],
)
def test_a_quantised_cache_names_a_bad_argument(kind, arguments, name):
    with pytest.raises((ValueError, TypeError), match=f"^{name}: "):
        QuantizedKVCache(transformers.AutoConfig.for_model(kind), **arguments)


@pytest.mark.parametrize(("kind", "recent"), [("llama", 0), ("llama", 2), ("mistral", 8)])
@torch.no_grad()
def test_a_quantised_cache_takes_a_callers_mask_and_autocast(kind, recent):
    model, ids = tiny(kind), tokens(8)
    own = torch.ones(2, 1, 2, 8, dtype=torch.bool, device=DEVICE).tril(6)
    own = own.triu(7 - WINDOW) if kind == "mistral" else own
    results = []
    with torch.autocast(DEVICE.type, torch.bfloat16):
        for mask in (own, None):
            cache = QuantizedKVCache(model.config, recent=recent)
            logits_of(model, ids[:, :6], None, cache)
            results.append(logits_of(model, ids[:, 6:], mask, cache))
    assert_matches(*results)
