"""The perplexity of SmolLM2-135M-Instruct with each cache format. It needs transformers."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import accel
from accel.compat.transformers import QuantizedKVCache, register

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHES: dict[str, dict[str, Any]] = {
    "int8": {"format": "int8"},
    "fp8": {"format": "fp8"},
    "fp8_e4m3fnuz": {"format": "fp8_e4m3fnuz"},
    "fp8_e5m2": {"format": "fp8_e5m2"},
    "int8 K, int4 V, groups=2": {"format": "int8", "value_format": "int4", "groups": 2},
    **{f"int4, groups={n}": {"format": "int4", "groups": n} for n in (8, 4, 2, 1)},
    "mxfp4": {"format": "mxfp4"},
}
_STEP = 256


def language_reference() -> str:
    """Prose that comes with Python. Its wording depends on the version."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "types"))


@torch.no_grad()
def log_probabilities(model: Any, ids: Tensor, cache: Any) -> Tensor:
    """The first pass attends to unquantised keys, so that pass is given only one token.

    Every later token reads all its keys from the cache, as it would if decoded by itself.
    """
    pieces = [ids[:, :1], *ids[:, 1:].split(_STEP, 1)]
    logits = [model(piece, past_key_values=cache).logits[0] for piece in pieces]
    return torch.cat(logits).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, from Python's language reference")
    parser.add_argument("--tokens", type=int, default=2048)
    arguments = parser.parse_args()

    register()
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype="float32", attn_implementation="accel"
    )
    model.to(accel.get_accelerator().device())
    text = arguments.text.read_text() if arguments.text else language_reference()
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids
    ids = ids[:, : arguments.tokens + 1].to(model.device)
    inputs, targets = ids[:, :-1], ids[0, 1:]
    exact = log_probabilities(model, inputs, DynamicCache())

    def report(name: str, found: Tensor) -> None:
        perplexity = cross_entropy(found, targets).exp()
        agreement = (found.argmax(-1) == exact.argmax(-1)).float().mean()
        print(f"| {name} | {perplexity:.2f} | {agreement:.1%} |", flush=True)

    print(f"{len(targets)} tokens\n\n| cache | perplexity | same top token |\n|---|---|---|")
    report("fp32", exact)
    for name, options in CACHES.items():
        report(name, log_probabilities(model, inputs, QuantizedKVCache(model.config, **options)))


if __name__ == "__main__":
    main()
