"""The transformers front against eager attention, on tiny random models. Nothing is downloaded."""

import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel.op_builder.attention.op import attend_view
from tests.support import oracle
from tests.support.harness import DEVICE, NAN, assert_matches, ints, python, randn

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402

from accel.compat.transformers import QuantizedKVCache, register  # noqa: E402

# transformers 5.17 knows no other name for it.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

register()
attend = transformers.AttentionInterface()["accel"]
make_mask = transformers.AttentionMaskInterface()["accel"]

VOCABULARY, WINDOW, SLOTS = 64, 5, 24
DECODER = {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 32,
    "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2,
}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
HYBRID = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": WINDOW},
    "gemma2": DECODER | HYBRID | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "qwen2_moe": DECODER | HYBRID | EXPERTS | {
        "use_sliding_window": True, "num_experts": 2, "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "gpt_oss": DECODER | HYBRID | EXPERTS | {"num_local_experts": 2},
    "llama4_text": DECODER | {
        "attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "moe_layers": [],
        "intermediate_size_mlp": 32,
    },
    "t5": {"d_model": 32, "d_kv": 32, "d_ff": 32, "num_layers": 2, "num_heads": 2},
    "bert": DECODER | {"num_attention_heads": 1},
    "modernbert": DECODER | {"num_attention_heads": 1, "local_attention": 4, "cls_token_id": 1,
                             "sep_token_id": 2},
    "bloom": {"hidden_size": 32, "n_layer": 1, "n_head": 1},
}  # fmt: skip
HEADS = {
    "t5": transformers.AutoModelForSeq2SeqLM,
    "bert": transformers.AutoModelForMaskedLM,
    "modernbert": transformers.AutoModelForMaskedLM,
}
PADDINGS = {
    "absent": None,
    "ones": [[1] * 8, [1] * 8],
    "left": [[0, 0, 0, 1, 1, 1, 1, 1], [1] * 8],
    "right": [[1, 1, 1, 1, 1, 1, 0, 0], [1] * 8],
    "holes": [[0, 1, 1, 0, 0, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 1]],
}
PIECES = [8, 1, 3, 1]  # A prompt, a decode step, a further prompt and another step.


@functools.cache
def tiny(kind, implementation="accel"):
    """The weights are the same for every implementation."""
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, decoder_start_token_id=0, **special, **CONFIGS[kind]
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        head = HEADS.get(kind, transformers.AutoModelForCausalLM)
        return head.from_config(config, attn_implementation=implementation).to(DEVICE).eval()


def tokens(length, batch=2):
    return torch.randint(1, VOCABULARY, (batch, length)).to(DEVICE)


def padding(name, length=8):
    rows = PADDINGS[name]
    return rows and ints([row + [1] * (length - 8) for row in rows], torch.int64)


def new_cache(kind, model):
    if kind == "static":
        return transformers.StaticCache(model.config, max_cache_len=SLOTS)
    return transformers.DynamicCache(config=model.config)


def logits_of(model, ids, mask=None, cache=None, **options):
    return model(ids, attention_mask=mask, past_key_values=cache, **options).logits


@torch.no_grad()
def in_pieces(model, ids, mask, cache, pieces=PIECES, after_each=lambda end: None):
    logits, end = [], 0
    for piece in ids.split(pieces, 1):
        end += piece.shape[1]
        logits.append(logits_of(model, piece, None if mask is None else mask[:, :end], cache))
        after_each(end)
    return torch.cat(logits, 1)


def assert_same(found, expected, mask=None):
    """Eager attention gives a padding token that sees nothing the mean of all values."""
    if mask is not None:
        assert found.isfinite().all()
        found, expected = (x[mask.cumsum(1) > 0] for x in (found, expected))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def generate(model, ids, mask, **options):
    options = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True} | options
    return model.generate(ids, attention_mask=mask, **options)


@pytest.fixture
def calls(monkeypatch):
    """The options of each call that reaches the core."""
    seen, real, real_viewing = [], accel.attention, attend_view

    def attention(q, k, v, **options):
        seen.append({"keys": k.shape[-3], **options})
        return real(q, k, v, **options)

    def attend(q, k, v, options, view):
        seen.append({"keys": k.shape[2], **options})
        return real_viewing(q, k, v, options, view)

    monkeypatch.setattr(accel, "attention", attention)
    monkeypatch.setattr("accel.compat.transformers._attention.attend_view", attend)
    return seen


def test_importing_accel_leaves_transformers_alone():
    python("import sys, accel, accel.compat; assert 'transformers' not in sys.modules")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("kind", "pads"),
    [(kind, pads) for kind in ("llama", "mistral") for pads in PADDINGS]
    # A soft cap and a scale; a window that only the mask tells of; sinks; chunks.
    + [(kind, "left") for kind in ("gemma2", "qwen2_moe", "gpt_oss", "llama4_text")],
)
def test_decoders_match_eager(kind, pads, cache, calls):
    ids, mask = tokens(13), padding(pads, 13)
    found, expected = (
        in_pieces(model, ids, mask, new_cache(cache, model))
        for model in (tiny(kind), tiny(kind, "eager"))
    )
    assert_same(found, expected, mask)
    assert len(calls) == 2 * len(PIECES)


@pytest.mark.parametrize("pads", PADDINGS)
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_encoders_match_eager(kind, pads, calls):
    ids, mask = tokens(8), padding(pads)
    with torch.no_grad():
        found, expected = (tiny(kind, name)(ids, mask).logits for name in ("accel", "eager"))
    assert_same(found, expected, mask)
    assert len(calls) == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("pads", ["absent", "right", "holes"])
def test_t5_matches_eager_with_its_position_bias_and_cross_attention(pads, cache):
    ids, mask, prompt = tokens(8), padding(pads), tokens(3)
    options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 3}
    found, expected = (
        generate(
            tiny("t5", name), ids, mask, decoder_input_ids=prompt, cache_implementation=cache,
            **options,
        ).logits
        for name in ("accel", "eager")
    )  # fmt: skip
    assert_same(torch.stack(found), torch.stack(expected))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("kind", "pads"), [("llama", "right"), ("mistral", "left"), ("gpt_oss", "holes")]
)
def test_generation_matches_eager(kind, pads, cache):
    ids, mask = tokens(8), padding(pads)
    found, expected = (
        generate(tiny(kind, name), ids, mask, cache_implementation=cache)
        for name in ("accel", "eager")
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("kind", "pads"),
    [("llama", "absent"), ("gemma2", "right"), ("gpt_oss", "left"), ("t5", "holes")],
)
def test_gradients_match_eager(kind, pads):
    ids, mask = tokens(8), padding(pads)
    labels = ids if mask is None else ids.masked_fill(mask.cumsum(1) < 2, -100)

    def gradients(model):
        loss = model(ids, attention_mask=mask, labels=labels, use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_same(gradients(tiny(kind)), gradients(tiny(kind, "eager")))


def test_dropout_acts_and_survives_checkpointing():
    model, ids = copy.deepcopy(tiny("llama")).train(), tokens(8)

    def gradient():
        torch.manual_seed(1)
        model.zero_grad()
        model(ids, padding("right"), labels=ids, use_cache=False).loss.backward()
        return model.model.embed_tokens.weight.grad

    without = gradient()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    dropped = gradient()
    model.gradient_checkpointing_enable()
    assert_same(gradient(), dropped)
    assert (dropped - without).abs().max() > 0.01


@pytest.mark.parametrize("cache", [None, "dynamic", "static"])
@pytest.mark.parametrize("pads", ["absent", "ones"])
def test_a_plain_prompt_stays_plain(pads, cache, calls):
    model = tiny("mistral")  # Its window hides nothing from so short a prompt.
    mask = padding(pads)
    cache = cache and new_cache(cache, model)
    logits_of(model, tokens(4), mask if mask is None else mask[:, :4], cache)
    assert calls == [{"keys": 4, "causal": True, "scale": 32**-0.5}] * 2


@pytest.mark.cpu_only
def test_a_mask_of_ones_on_the_host_leaves_a_decode_step_plain(calls):
    model = tiny("llama")
    in_pieces(model, tokens(8), padding("ones"), new_cache("dynamic", model), [7, 1])
    assert calls[-1] == {"keys": 8, "causal": True, "scale": 32**-0.5}


def test_a_mask_of_ones_for_other_keys_is_refused():
    mask = make_mask(
        batch_size=1, q_length=1, kv_length=5, attention_mask=ints([[1] * 5]).bool(),
        mask_function=masking_utils.bidirectional_mask_function, device=DEVICE,
    )  # fmt: skip
    with pytest.raises(ValueError, match="made for 1 queries and 5 keys"):
        attend(None, randn(1, 2, 1, 8), *randn(2, 1, 2, 9, 8), mask)


def test_a_decode_steps_mask_is_not_read_under_vmap():
    def starts(keep):
        sizes = {"batch_size": 1, "q_length": 1, "kv_length": 3, "q_offset": 2}
        return make_mask(**sizes, attention_mask=keep[None], device=DEVICE).options["kv_starts"]

    assert torch.vmap(starts)(ints([[1, 1, 1], [0, 1, 1]]).bool()).tolist() == [[0], [1]]


@pytest.mark.parametrize("pads", ["left", "right"])
def test_a_prompt_padded_on_one_side_needs_no_dense_mask(pads, calls):
    logits_of(tiny("mistral"), tokens(8), padding(pads))
    assert [("bias" in call, call["window"]) for call in calls] == [(False, (WINDOW - 1, 0))] * 2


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
    """On a CPU, the core reads lengths in ways that this does not see."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function is not torch.ops.aten._local_scalar_dense.default
        result = function(*arguments, **options or {})
        assert function is not torch.ops.aten._to_copy.default or result.device == DEVICE
        return result


@pytest.mark.parametrize("cache", ["dynamic", "static", "quantized"])
@torch.no_grad()
def test_a_decode_step_never_syncs(cache):
    model, ids, mask = tiny("gemma2"), tokens(9), padding("holes", 9)
    cache = QuantizedKVCache(model.config) if cache == "quantized" else new_cache(cache, model)
    logits_of(model, ids[:, :8], mask[:, :8], cache)
    with NoSync():
        logits_of(model, ids[:, 8:], mask, cache)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packed_sequences_do_not_see_each_other(kind, use_cache, calls):
    ids, lengths = tokens(12, batch=1), [7, 2, 3]
    positions = torch.cat([torch.arange(n) for n in lengths])[None].to(DEVICE)
    expected = torch.cat([logits_of(tiny(kind, "eager"), x) for x in ids.split(lengths, 1)], 1)
    run = functools.partial(logits_of, tiny(kind), ids, position_ids=positions, use_cache=use_cache)
    offsets = ints([0, 7, 9, 12])
    found = run(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=7, max_length_k=7)
    assert_same(found, expected)
    assert all(call["max_seqlen_k"] == 7 for call in calls)
    if not use_cache:  # Only then does transformers find the sequences from the positions.
        assert_same(run(), expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("overlay", ["or_mask_function", "and_mask_function", "block_sequence_ids"])
def test_an_overlay_on_the_causal_mask_is_kept(overlay, cache):
    ids, mask = tokens(8), padding("left")
    patterns = {
        "or_mask_function": lambda b, h, i, j: j == i + 1,
        "and_mask_function": lambda b, h, i, j: (i - j) % 2 == 0,
        "block_sequence_ids": ints([[-1, -1, -1, -1, 0, 0, 0, -1]] * 2),
    }

    @torch.no_grad()
    def run(model):
        past, embeddings = new_cache(cache, model), randn(2, 8, 0)
        made = masking_utils.create_causal_mask(
            model.config, embeddings, mask, past, **{overlay: patterns[overlay]}
        )
        return logits_of(model, ids, made, past)

    assert_same(run(tiny("llama")), run(tiny("llama", "eager")), mask)


@pytest.mark.parametrize("is_additive", [False, True])
def test_a_callers_own_mask_replaces_the_causal_one(is_additive):
    ids, keep = tokens(8), (randn(2, 1, 8, 8) > 0) | torch.eye(8, dtype=torch.bool, device=DEVICE)
    additive = torch.where(keep, 0.0, torch.finfo(torch.float32).min)
    found = logits_of(tiny("mistral"), ids, additive if is_additive else keep)
    assert_same(found, logits_of(tiny("mistral", "eager"), ids, additive))


def test_a_model_that_asks_for_a_real_mask_gets_eager_attentions():
    def make(name):
        config = tiny("llama", name).config
        return masking_utils.create_causal_mask(
            config, randn(2, 8, 0), padding("left"), None, allow_is_causal_skip=False
        )

    assert torch.equal(make("accel"), make("eager"))


def test_a_decoder_can_be_made_bidirectional():
    ids, mask = tokens(8), padding("right")
    found, expected = (
        logits_of(tiny("llama", name), ids, mask, is_causal=False) for name in ("accel", "eager")
    )
    assert_same(found, expected)


@pytest.mark.parametrize(
    ("queries", "given", "meaning"),
    [
        (3, {}, {"causal": True, "align": "top_left"}),
        (1, {}, {}),
        (3, {"is_causal": False}, {}),
        (1, {"sliding_window": 2}, {"window": (1, 0)}),
        (7, {"sliding_window": 2, "is_causal": False}, {"window": (1, 1)}),
    ],
)
def test_no_mask_means_what_it_does_to_transformers(queries, given, meaning):
    module, (q, k, v) = torch.nn.Module(), (randn(2, n, 2, 32) for n in (queries, 7, 7))
    module.is_causal = True
    out, _ = attend(module, *(x.transpose(1, 2) for x in (q, k, v)), None, **given)
    assert_matches(out, oracle.attention(q, k, v, **meaning)[0])


@pytest.mark.parametrize("inside", [True, False], ids=["mask_inside", "generate"])
def test_static_decoding_compiles_to_one_graph(inside):
    torch.compiler.reset()
    model, ids, mask = copy.deepcopy(tiny("llama")), tokens(11), padding("holes", 11)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    if inside:
        cache, wide = new_cache("static", model), torch.nn.functional.pad(mask, (0, SLOTS - 11))
        step = torch.compile(model, fullgraph=True, backend=backend)
        with torch.no_grad():
            logits_of(model, ids[:, :8], wide, cache)
            found = [logits_of(step, ids[:, [n]], wide, cache) for n in (8, 9, 10)]
        assert_same(torch.cat(found, 1), logits_of(tiny("llama", "eager"), ids, mask)[:, 8:])
    else:
        config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
        config._compile_all_devices = True
        options = {"cache_implementation": "static", "disable_compile": False}
        found = generate(model, ids, mask, compile_config=config, **options)
        assert torch.equal(found, generate(tiny("llama", "eager"), ids, mask))
    assert [code.count("torch.ops.accel.attention") for code in graphs] == [2]


@pytest.mark.graphs
@pytest.mark.parametrize("pads", ["ones", "left"])
def test_generate_compiles_to_cuda_graphs_by_itself(pads):
    torch.compiler.reset()
    model, ids, mask = copy.deepcopy(tiny("llama")), tokens(8), padding(pads)
    found = generate(model, ids, mask, cache_implementation="static", disable_compile=False)
    assert hasattr(model, "_compiled_call")
    assert torch.equal(found, generate(tiny("llama", "eager"), ids, mask))


def test_training_with_a_window_and_padding_compiles():
    torch.compiler.reset()
    ids, mask = tokens(8), padding("holes")
    compiled = torch.compile(tiny("gemma2"), fullgraph=True, backend="aot_eager")
    found, expected = (
        logits_of(model, ids, mask, use_cache=False)
        for model in (compiled, tiny("gemma2", "eager"))
    )
    assert_same(found, expected, mask)


@pytest.mark.parametrize(
    ("name", "value"), [("output_attentions", True), ("head_mask", torch.ones(2, 4)), ("novel", 0)]
)
def test_an_unsupported_argument_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}: "):
        logits_of(tiny("llama"), tokens(3), **{name: value})


def test_bad_masks_and_offsets_are_refused_by_name():
    model, ids, offsets = tiny("llama"), tokens(8), ints([0, 3, 8])
    with pytest.raises(TypeError, match=r"^attention_mask: .*int64"):
        logits_of(model, ids, torch.ones(2, 1, 8, 8, dtype=torch.int64, device=DEVICE))
    stale = masking_utils.create_causal_mask(model.config, randn(2, 5, 0), None, None)
    with pytest.raises(ValueError, match=r"^attention_mask: made for 5 queries"):
        logits_of(model, ids, stale)
    with pytest.raises(ValueError, match=r"^cu_seq_lens_q, cu_seq_lens_k: "):
        logits_of(model, ids[:1], cu_seq_lens_q=offsets)
    with pytest.raises(ValueError, match=r"^cu_seq_lens_q: .*one row"):
        logits_of(model, ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def test_a_mask_follows_its_layer_to_another_device():
    config = tiny("llama").config
    mask = masking_utils.create_causal_mask(config, randn(2, 8, 0), padding("holes"), None)
    moved = mask.to("meta", non_blocking=True).options
    assert (moved["bias"].is_meta, moved["kv_starts"].is_meta, moved["causal"]) == (True,) * 3


def test_a_model_with_attention_of_its_own_is_refused():
    with pytest.raises((ValueError, TypeError), match="computes with its attention mask"):
        logits_of(tiny("bloom"), tokens(4))


def test_continuous_batching_is_refused():
    model = copy.deepcopy(tiny("llama"))
    model._supports_flash_attn = False  # Or transformers may switch to an installed flash-attn.
    with pytest.raises(ValueError, match=r"accel.* is not supported"):
        model.generate_batch([[1, 2, 3]], transformers.GenerationConfig(max_new_tokens=2))


class Rounded(transformers.DynamicCache):
    """What a quantised cache should amount to, in plain tensors."""

    def __init__(self, format="int8", value_format=None, groups=1):
        super().__init__()
        self.formats, self.groups = (format, value_format or format), groups

    def update(self, keys, values, layer, *_, **__):
        is_prompt = self.get_seq_length(layer) == 0
        rounded = (
            accel.quantize_kv(x, format, groups=self.groups if format == "int4" else 1).dequantize()
            for x, format in zip((keys, values), self.formats, strict=True)
        )
        stored = super().update(*rounded, layer)
        return (keys, values) if is_prompt else stored


@functools.cache
def one_layer(kind, implementation="accel"):
    """In a second layer, the last bit of the first's output could change a code."""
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
    cache, slots = QuantizedKVCache(model.config, capacity=9, **encoding), []
    found = in_pieces(
        model, ids, mask, cache, after_each=lambda _: slots.append(cache.layers[0].keys.shape[1])
    )
    assert_same(found, in_pieces(one_layer(kind, "eager"), ids, mask, Rounded(**encoding)), mask)
    assert slots == [9, 9, 256, 256]
    assert cache.layers[0].keys.format == encoding.get("format", "int8")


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
        ("qwen3_next", {}, "config"),
    ],
)
def test_a_quantised_cache_names_a_bad_argument(kind, arguments, name):
    with pytest.raises((ValueError, TypeError), match=f"^{name}: "):
        QuantizedKVCache(transformers.AutoConfig.for_model(kind), **arguments)


@torch.no_grad()
def test_a_quantised_cache_takes_a_callers_mask_and_autocast():
    model, ids = tiny("llama"), tokens(8)
    own = torch.ones(2, 1, 2, 8, dtype=torch.bool, device=DEVICE).tril(6)
    results = []
    with torch.autocast(DEVICE.type, torch.bfloat16):
        for mask in (own, None):
            cache = QuantizedKVCache(model.config)
            logits_of(model, ids[:, :6], None, cache)
            results.append(logits_of(model, ids[:, 6:], mask, cache))
    assert_matches(*results)


def test_a_mask_made_for_one_query_serves_them_all():
    keep, (q, k, v) = ints([[1, 1, 0, 1]] * 2).bool(), randn(3, 2, 2, 4, 16)
    mask = transformers.AttentionMaskInterface()["accel"](
        batch_size=2, q_length=1, kv_length=4, attention_mask=keep, device=DEVICE,
        mask_function=masking_utils.bidirectional_mask_function, allow_is_bidirectional_skip=True,
    )  # fmt: skip
    out, _ = transformers.AttentionInterface()["accel"](None, q, k, v, mask)
    exact = oracle.attention(*(x.transpose(1, 2) for x in (q, k, v)), bias=keep[:, None, None])[0]
    assert_matches(out, exact)
