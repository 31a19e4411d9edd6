"""Tiny random transformers models, and ways to run them. Nothing is downloaded.

Importing this module skips the importing test file if transformers is absent.
"""

import functools

import pytest
import torch

from tests.support.harness import DEVICE, ints

transformers = pytest.importorskip("transformers")

from accel.compat.transformers import register  # noqa: E402

register()

# The tests pass `past_key_values`, since transformers 5.17 has no other name for the cache.
IGNORE_DEPRECATION = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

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
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": DECODER | {
        "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1],
        "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
    "falcon_h1": DECODER | {
        "num_hidden_layers": 1, "mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4,
        "mamba_chunk_size": 8,
    },
    "deepseek_v3": DECODER | {
        "num_hidden_layers": 1, "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 64,
        "qk_rope_head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 16,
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
PIECES = [8, 1, 3, 1]  # Tokens in a prompt, a decode step, a further prompt and another step.


@functools.cache
def tiny(kind, implementation="accel"):
    """A tiny model of `kind`, with the same weights for every attention implementation."""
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
    """Given `mask`, skips left padding, to which eager attention gives the mean of all values."""
    if mask is not None:
        assert found.isfinite().all()
        found, expected = (x[mask.cumsum(1) > 0] for x in (found, expected))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def generate(model, ids, mask, **options):
    options = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True} | options
    return model.generate(ids, attention_mask=mask, **options)
