"""Generates text from SmolLM2 with accel's attention, and optionally a quantised cache."""

from __future__ import annotations

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import accel
from accel.compat.transformers import QuantizedKVCache, register

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer(prompt: str, format: str | None = None, tokens: int = 60) -> str:
    register()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype="float32", attn_implementation="accel"
    )
    model.to(accel.get_accelerator().device())

    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    cache = None if format is None else QuantizedKVCache(model.config, format)
    ids = model.generate(
        **inputs.to(model.device), past_key_values=cache, max_new_tokens=tokens, do_sample=False
    )
    return str(tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--format", help="the cache's format, such as int8; by default unquantised")
    parser.add_argument("--tokens", type=int, default=60, help="the most tokens to generate")
    print(answer(**vars(parser.parse_args())))
