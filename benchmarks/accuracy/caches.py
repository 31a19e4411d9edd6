"""The model, texts and caches that the perplexity and recall benchmarks share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import accel
from accel.compat.transformers import QuantizedKVCache, register

TEXTS = sorted((Path(__file__).parent / "texts").glob("*.txt"))
UNQUANTISED = "bf16"
CACHES: dict[str, dict[str, Any]] = {
    **{name: {"format": name} for name in ("int8", "fp8", "fp8_e4m3fnuz", "fp8_e5m2")},
    "int8 K, int4 V": {"format": "int8", "value_format": "int4"},
    "int4, groups=4": {"format": "int4", "groups": 4},
    "int4": {"format": "int4"},
    "int4, recent=32": {"format": "int4", "recent": 32},
    "int4, recent=0": {"format": "int4", "recent": 0},
    "mxfp4": {"format": "mxfp4"},
}


def new_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, nargs="+", default=TEXTS, help="files of your own")
    parser.add_argument("--cache", nargs="+", choices=CACHES, default=list(CACHES))
    return parser


def load(name: str) -> tuple[Any, Any]:
    """The model in bf16, and its tokenizer."""
    register()
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype="bfloat16", attn_implementation="accel"
    )
    return model.to(accel.get_accelerator().device()), AutoTokenizer.from_pretrained(name)


def tokens_of(path: Path, tokenizer: Any, count: int) -> list[int]:
    ids: list[int] = tokenizer(path.read_text(encoding="utf-8"), verbose=False).input_ids
    if len(ids) < count:
        raise SystemExit(f"{path}: expected at least {count} tokens, got {len(ids)}")
    return ids[:count]


def new_cache(name: str, config: Any) -> Any:
    if name == UNQUANTISED:
        return DynamicCache(config=config)
    return QuantizedKVCache(config, **CACHES[name])
