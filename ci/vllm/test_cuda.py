"""What vLLM offers only on a GPU: CUDA graphs, speculative decoding and batch invariance."""

from pathlib import Path
from typing import Any

import pytest
import torch

from .engine import HAS_CUDA, SETTINGS, generate, greedy_choices
from .models import random_prompts, tiny

pytestmark = pytest.mark.skipif(not HAS_CUDA, reason="vLLM has these features only on a GPU")


def graphs(mode: str) -> dict[str, Any]:
    """Piecewise graphs need the model compiled, and full graphs do not."""
    compilation = {
        "mode": 3 * ("PIECEWISE" in mode), "cudagraph_mode": mode,
        "prefill_cudagraph_capture_token_sizes": [8, SETTINGS["max_num_batched_tokens"]],
    }  # fmt: skip
    return {"enforce_eager": False, "compilation_config": compilation}


@pytest.mark.parametrize("mode", ["FULL", "FULL_AND_PIECEWISE"])
def test_graphs(tmp_path: Path, mode: str) -> None:
    model, prompts = tiny("llama", tmp_path), random_prompts(70, 5, 45, 33, 90, 12)
    for run in generate(str(tmp_path), prompts, 40, 2, **graphs(mode)):
        assert run.tokens == greedy_choices(model, prompts, run.tokens)
        assert max(run.cached) >= 32
        assert not any(max(x.queries) == 1 for x in run.calls)
        assert bool(run.calls) == (mode != "FULL")


@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
def test_graphs_of_a_quantised_cache(tmp_path: Path, format: str) -> None:
    """A misread cache would agree with the unquantised model on about one token in 96."""
    model, prompts = tiny("llama", tmp_path, initializer_range=0.08), random_prompts(70, 5, 45, 33)
    (run,) = generate(str(tmp_path), prompts, 40, kv_cache_dtype=format, **graphs("FULL"))
    same = torch.tensor(run.tokens) == torch.tensor(greedy_choices(model, prompts, run.tokens))
    assert same.float().mean() >= 0.7


@pytest.mark.parametrize("mode", ["NONE", "FULL_DECODE_ONLY"])
def test_speculative_decoding(tmp_path: Path, mode: str) -> None:
    """The drafter is the model with another `rope_theta`, so only some of its drafts are right."""
    model, prompts = tiny("llama", tmp_path), random_prompts(70, 5, 45, 33)
    tiny("llama", tmp_path / "draft", rope_theta=9000.0)
    drafts = {
        "method": "draft_model", "model": str(tmp_path / "draft"), "num_speculative_tokens": 3,
        "attention_backend": "ACCEL",
    }  # fmt: skip
    (run,) = generate(str(tmp_path), prompts, 60, speculative_config=drafts, **graphs(mode))
    assert run.tokens == greedy_choices(model, prompts, run.tokens)
    accepted, drafted = (
        run.counters[f"vllm:spec_decode_num_{x}_tokens"] for x in ("accepted", "draft")
    )
    assert drafted / 10 < accepted < drafted


def test_batch_invariance(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    tiny("llama", tmp_path, head_dim=64)
    prompts = random_prompts(170, 5, 45, 99)
    (alone,), (together,) = (
        generate(str(tmp_path), prompts, 40, dtype="bfloat16", **batch)
        for batch in ({"max_num_seqs": 1, "max_num_batched_tokens": 256}, {})
    )
    assert any(min(x.queries) == 1 < max(x.queries) for x in together.calls)
    assert (together.tokens, together.logprobs) == (alone.tokens, alone.logprobs)
