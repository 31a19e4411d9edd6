"""The transformers front on real models, which are downloaded from the Hugging Face Hub."""

import pytest
import torch

from tests.support.harness import DEVICE

transformers = pytest.importorskip("transformers")

from accel.compat.transformers import register  # noqa: E402
from examples import generate  # noqa: E402

PROMPTS = ["Water boils at", "The three largest cities in the world, by their population, are"]


@pytest.mark.parametrize("name", [generate.MODEL, "openai-community/gpt2"])
def test_left_padded_greedy_tokens_are_eager_attentions(name):
    register()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(DEVICE)
    assert inputs.attention_mask[:, 0].tolist() == [0, 1]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)

    def run(implementation, cache):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        return model.generate(
            **inputs, max_new_tokens=12, do_sample=False, cache_implementation=cache,
            disable_compile=True, output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip

    expected = run("eager", "dynamic")
    for cache in ("dynamic", "static"):
        found = run("accel", cache)
        assert torch.equal(found.sequences, expected.sequences)
        torch.testing.assert_close(found.logits, expected.logits, atol=2e-3, rtol=0)


def test_the_example_answers_through_a_quantised_cache():
    assert "Paris" in generate.answer("What is the capital of France?", "int8", tokens=10)
