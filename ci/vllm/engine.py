"""Runs a vLLM engine on the backend, and compares its tokens with transformers'."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch

import accel
from accel._calls.prefixes import PAGES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HAS_CUDA = torch.cuda.is_available()
SETTINGS: dict[str, Any] = {
    "attention_backend": "ACCEL", "dtype": "float32", "enforce_eager": True, "max_model_len": 256,
    "block_size": 16, "max_num_batched_tokens": 32, "max_num_seqs": 4,
    "kv_cache_memory_bytes": 64 << 20, "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},  # That would run every sampler's C++.
}  # fmt: skip
if HAS_CUDA:
    SETTINGS["gpu_memory_utilization"] = 0.02  # vLLM insists that this share of the card is free.

Tokens = list[list[int]]


class Call(NamedTuple):
    """What `accel.attention` was given, with an entry for each sequence."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    shared_pages: tuple[int, ...]
    format: str | None


class Run(NamedTuple):
    tokens: Tokens
    logprobs: list[float]
    cached: list[int]
    calls: set[Call]
    """The calls that ran outside CUDA graphs."""
    counters: dict[str, int]
    resident_bytes: int
    gpu_bytes: int


def generate(model: str, prompts: Tokens, count: int, rounds: int = 1, **changes: Any) -> list[Run]:
    """Each engine has its own process, as vLLM keeps state for the life of one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_generate, model, prompts, count, rounds, SETTINGS | changes).result()


def _generate(model: str, prompts: Tokens, count: int, rounds: int, settings: Any) -> list[Run]:
    from vllm import LLM, SamplingParams

    engine = LLM(model, skip_tokenizer_init=True, disable_log_stats=False, **settings)
    attention, logprobs = accel.attention, 0 if HAS_CUDA else None  # A CPU's need vLLM's C++.
    greedy = SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, logprobs=logprobs
    )
    calls: set[Call] = set()

    def record(q: Any, k: Any, v: Any, **options: Any) -> Any:
        prefixes = options.get("prefixes")
        shared = [] if prefixes is None else prefixes[:, PAGES].tolist()
        lengths = options["cu_seqlens_q"].diff().tolist(), options["kv_lens"].tolist()
        queries, keys, pages = map(tuple, (*lengths, shared))
        calls.add(Call(queries, keys, pages, getattr(k, "format", None)))
        return attention(q, k, v, **options)

    def run() -> Run:
        results = engine.generate([{"prompt_token_ids": x} for x in prompts], greedy)
        return Run(
            [list(x.outputs[0].token_ids) for x in results],
            [x.outputs[0].cumulative_logprob for x in results],
            [x.num_cached_tokens for x in results],
            calls,
            {x.name: x.value for x in engine.get_metrics() if hasattr(x, "value")},
            psutil.Process().memory_info().rss,
            torch.cuda.memory_reserved(),
        )

    with mock.patch("accel.attention", record):
        return [run() for _ in range(rounds)]


@torch.no_grad()
def greedy_choices(model: Any, prompts: Tokens, continuations: Tokens) -> Tokens:
    """transformers' top token at each position of the continuations."""
    choices = []
    for prompt, tokens in zip(prompts, continuations, strict=True):
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0]
        choices.append(logits[len(prompt) - 1 :].argmax(-1).tolist())
    return choices
