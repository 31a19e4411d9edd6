"""Tiny random models, and prompts for them."""

from pathlib import Path
from typing import Any

import torch
import transformers

from .engine import Tokens

_SIZES = {
    "vocab_size": 96, "hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2,
    "num_key_value_heads": 2, "intermediate_size": 64, "initializer_range": 0.2,
}  # fmt: skip


def tiny(kind: str, folder: Path, **options: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=False, **_SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.detach().uniform_(2, 8)
    model.save_pretrained(folder)
    return model.eval()


def random_prompts(*lengths: int) -> Tokens:
    """Those of 32 tokens or more begin with the same two pages."""
    shared = torch.randint(3, 96, (32,)).tolist()
    return [(shared * (n >= 32) + torch.randint(3, 96, (n,)).tolist())[:n] for n in lengths]
