"""mistral-inference has no attention but xformers', so transformers' Mistral is its reference."""

import importlib
from typing import Any

import pytest
import torch
import transformers

from .support import DEVICE, assert_near, plain, served, sharpened

_LAYERS, _NEW_TOKENS, _HEAD_DIM = 2, 6, 16
_RENAMED = {
    "model.embed_tokens": "tok_embeddings", "lm_head": "output", "model.": "",
    "self_attn.q_proj": "attention.wq", "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv", "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1", "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3", "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}  # fmt: skip


def twins(window: int | None) -> tuple[Any, Any]:
    config = transformers.MistralConfig(
        vocab_size=96, hidden_size=64, intermediate_size=80, num_hidden_layers=_LAYERS,
        num_attention_heads=4, num_key_value_heads=2, head_dim=_HEAD_DIM, sliding_window=window,
        initializer_range=0.1, attn_implementation="eager",
    )  # fmt: skip
    reference = sharpened(transformers.MistralForCausalLM(config), "q_proj")
    weights = {}
    for name, weight in reference.state_dict().items():
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        if name.endswith(("wq.weight", "wk.weight")):  # It rotates neighbours, and not halves.
            weight = weight.unflatten(0, (-1, 2, _HEAD_DIM // 2)).transpose(1, 2).flatten(0, 2)
        weights[name] = weight

    package = importlib.import_module("mistral_inference.transformer")
    arguments = package.TransformerArgs(
        dim=64, n_layers=_LAYERS, head_dim=_HEAD_DIM, hidden_dim=80, n_heads=4, n_kv_heads=2,
        norm_eps=config.rms_norm_eps, vocab_size=96, max_batch_size=3, sliding_window=window,
        rope_theta=config.rope_parameters["rope_theta"],
    )  # fmt: skip
    model = package.Transformer(arguments).to(DEVICE)
    model.load_state_dict(weights)
    return model, reference


@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("window", [None, 5])
def test_generation(window: int | None, chunk_size: int | None) -> None:
    model, reference = twins(window)
    prompts = [torch.randint(96, (length,)).tolist() for length in (12, 9, 10)]
    generate = importlib.import_module("mistral_inference.generate").generate
    with served(_LAYERS * (1 + _NEW_TOKENS)):
        results = generate(
            prompts, model, max_tokens=_NEW_TOKENS, temperature=0, chunk_size=chunk_size
        )

    for prompt, new, logprobs in zip(prompts, *results, strict=True):
        ids = torch.tensor(prompt + new, device=DEVICE)
        with plain(), torch.no_grad():
            expected = reference(ids[None, :-1]).logits[0].log_softmax(-1)
        assert new == expected[-_NEW_TOKENS:].argmax(-1).tolist()
        assert_near(torch.tensor(logprobs, device=DEVICE), expected.gather(1, ids[1:, None])[:, 0])
