"""Saves Q, K and V of SmolLM2-135M-Instruct on a long prompt. It needs transformers, and no GPU."""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 10, 20, 29)
TOKENS = 8192
QUERIES = 16


@torch.no_grad()
def capture() -> dict[int, list[Tensor]]:
    captured = {}

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        if module.layer_idx in LAYERS:
            tensors = q[:, :, -QUERIES:], k, v
            captured[module.layer_idx] = [x.transpose(1, 2).half().contiguous() for x in tensors]
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2), None

    AttentionInterface.register("capture", attend)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="capture"
    )
    # The prompt is Python's language reference: long, real prose that every install has.
    prompt = "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model.model(
        tokenizer(prompt, return_tensors="pt", max_length=TOKENS, truncation=True).input_ids
    )
    return captured


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    torch.save(capture(), path)
