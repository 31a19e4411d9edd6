"""Generation, training and compilation with the transformers front, against eager attention."""

import copy

import pytest
import torch

from tests.support.harness import python
from tests.support.tiny_models import (
    IGNORE_DEPRECATION,
    SLOTS,
    assert_same,
    generate,
    logits_of,
    new_cache,
    padding,
    tiny,
    tokens,
)

transformers = pytest.importorskip("transformers")

pytestmark = IGNORE_DEPRECATION


def test_importing_accel_leaves_transformers_alone():
    python("import sys, accel, accel.compat; assert 'transformers' not in sys.modules")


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
    ("name", "value"),
    [("output_attentions", True)]
    + [(name, torch.ones(2, 4)) for name in ("head_mask", "indices", "block_indices", "sinks")],
)
def test_an_unsupported_argument_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}: "):
        logits_of(tiny("llama"), tokens(3), **{name: value})


@pytest.mark.parametrize("extra", [{"task_ids": torch.ones(2)}, {"deterministic": True}])
@pytest.mark.parametrize("kind", ["llama", "modernbert"])
def test_a_keyword_that_does_not_change_attention_is_accepted(kind, extra):
    model, ids = copy.deepcopy(tiny(kind)), tokens(3)
    if kind == "modernbert" and "deterministic" in extra:  # Its layers pass the keyword themselves.
        for layer in model.model.layers:
            layer.attn.deterministic_flash_attn = True
        extra = {}
    assert_same(model(ids, **extra).logits, tiny(kind, "eager")(ids).logits)


def test_continuous_batching_is_refused():
    model = copy.deepcopy(tiny("llama"))
    model._supports_flash_attn = False  # Stops transformers switching to an installed flash-attn.
    with pytest.raises(ValueError, match=r"accel.* is not supported"):
        model.generate_batch([[1, 2, 3]], transformers.GenerationConfig(max_new_tokens=2))
