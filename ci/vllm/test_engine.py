"""An offline engine gives transformers' greedy tokens."""

import itertools
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers

from .engine import SMOLLM2, Tokens, generate, greedy_choices
from .models import random_prompts, tiny

_SHARED = "You answer questions about rivers, mountains and the weather in plain words. " * 3
_TEXTS = "Water boils at", _SHARED + "The longest river is", "def gcd(a, b):", _SHARED + "Snow is"
_WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture(scope="module")
def smollm2() -> tuple[Any, Tokens]:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    return model, transformers.AutoTokenizer.from_pretrained(SMOLLM2)(list(_TEXTS)).input_ids


def test_chunked_prefill_a_mixed_batch_and_a_prefix_hit(smollm2: tuple[Any, Tokens]) -> None:
    model, prompts = smollm2
    (run,) = generate(SMOLLM2, prompts, 16)
    assert run.tokens == greedy_choices(model, prompts, run.tokens)
    assert run.cached[3] >= 32
    assert any(1 < x.queries[-1] < x.keys[-1] for x in run.calls)
    assert any(min(x.queries) == 1 < max(x.queries) for x in run.calls)
    assert any(max(x.queries) == 1 and any(x.shared_pages) for x in run.calls)


@pytest.mark.parametrize(("format", "least"), [("int8", 0.95), ("fp8", 0.85), ("int4", 0.8)])
def test_a_quantised_cache(smollm2: tuple[Any, Tokens], format: str, least: float) -> None:
    """Rounding flips some close choices. A misread cache agrees on almost none."""
    model, prompts = smollm2
    (run,) = generate(SMOLLM2, prompts, 16, kv_cache_dtype=format)
    assert {x.format for x in run.calls} == {format}
    same = torch.tensor(run.tokens) == torch.tensor(greedy_choices(model, prompts, run.tokens))
    assert same.float().mean() >= least


@pytest.mark.parametrize("tensor_parallel_size", [1, 2])
def test_windows_and_sinks(tmp_path: Path, tensor_parallel_size: int) -> None:
    model = tiny("granite_swa", tmp_path, **_WINDOWS, attention_multiplier=0.1)
    prompts = random_prompts(70, 5, 45)
    (run,) = generate(str(tmp_path), prompts, 40, tensor_parallel_size=tensor_parallel_size)
    assert run.tokens == greedy_choices(model, prompts, run.tokens)

    for layer in model.model.layers:  # The comparison must be able to see a missing sink.
        layer.self_attn.sinks.detach().fill_(-torch.inf)
    assert run.tokens != greedy_choices(model, prompts, run.tokens)


def test_a_compiled_model(tmp_path: Path) -> None:
    model, prompts = tiny("llama", tmp_path), random_prompts(70, 5, 45)
    (run,) = generate(str(tmp_path), prompts, 20, enforce_eager=False)
    assert run.tokens == greedy_choices(model, prompts, run.tokens)


def test_a_flood_that_forces_preemption(tmp_path: Path) -> None:
    model, prompts = tiny("llama", tmp_path), random_prompts(*range(8, 56))
    changes = {"num_gpu_blocks_override": 20, "max_num_seqs": 16, "max_num_batched_tokens": 128}
    runs = generate(str(tmp_path), prompts, 60, 6, **changes)
    for run in runs:
        assert {len(tokens) for tokens in run.tokens} == {60}
        assert run.tokens == greedy_choices(model, prompts, run.tokens)
    # Only a preempted request reads tokens past the longest prompt several at a time.
    steps = itertools.chain.from_iterable(zip(*x[:2], strict=True) for x in runs[0].calls)
    assert any(queries > 1 and keys > 56 for queries, keys in steps)
    assert runs[-1].resident_bytes - runs[1].resident_bytes < 8 << 20
    assert runs[-1].gpu_bytes == runs[1].gpu_bytes


def test_what_cannot_be_served_is_refused_at_start_up(tmp_path: Path) -> None:
    tiny("llama", tmp_path)
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        generate(str(tmp_path), [[1]], 1, kv_cache_dtype="int8_per_token_head")
