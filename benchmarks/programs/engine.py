"""Times an offline vLLM engine on each attention backend. It needs vLLM 0.35.

The model is eight of Llama-3-8B's layers with random weights. The first contender is the baseline.
All the engines run at once, and each takes about 20 GB of the card.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import transformers

from .generation import LLAMA_3_8B, TINY


class Sizes(NamedTuple):
    requests: int
    prompt: int
    decoded: int
    prefix: int
    suffix: int
    decoded_after_prefix: int
    step: int
    cache_bytes: int


_FULL = Sizes(64, 4096, 256, 16384, 64, 128, 16384, 10 << 30)
_TINY = Sizes(3, 40, 8, 48, 5, 4, 96, 4 << 20)
_WORKLOADS = "prompts", "prompts and decode", "shared prefix"

Tokens = list[list[int]]

_engine: Any = None  # vLLM keeps state for the life of a process, so each contender has its own.


def _randomise(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that the tokens would not depend on attention."""
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.detach().fill_(1)
        else:
            weight.detach().normal_(std=weight.shape[1] ** -0.5)


def _start(contender: str, folder: str, sizes: Sizes, changes: Any) -> None:
    from vllm import LLM

    global _engine
    backend, _, cache_dtype = contender.partition(":")
    settings = {
        "attention_backend": backend, "kv_cache_dtype": cache_dtype or "auto", "block_size": 16,
        "load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16",
        "max_model_len": sizes.prefix + sizes.suffix + sizes.decoded_after_prefix,
        "max_num_seqs": sizes.requests, "max_num_batched_tokens": sizes.step,
        "kv_cache_memory_bytes": sizes.cache_bytes, "enable_prefix_caching": True,
        "gpu_memory_utilization": 0.1,  # vLLM insists that this share of the card is free.
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        "kernel_config": {"enable_jit_warmup": False},
    }  # fmt: skip
    _engine = LLM(folder, **settings | changes)
    _engine.apply_model(_randomise)
    for workload in _WORKLOADS:  # The first run compiles kernels.
        _timed(workload, sizes)


def _requests(workload: str, sizes: Sizes) -> tuple[Tokens, int]:
    """The prompts, and how many tokens each asks for."""
    vocabulary = range(_engine.model_config.get_vocab_size())
    draw = functools.partial(random.Random(0).choices, vocabulary)
    if workload == "shared prefix":
        prefix = draw(k=sizes.prefix)
        prompts = [prefix + draw(k=sizes.suffix) for _ in range(sizes.requests)]
        return prompts, sizes.decoded_after_prefix
    prompts = [draw(k=sizes.prompt) for _ in range(sizes.requests)]
    return prompts, 1 if workload == "prompts" else sizes.decoded


def _timed(workload: str, sizes: Sizes) -> tuple[float, Tokens]:
    """Seconds, and each request's first two tokens, of which a decode step makes the second."""
    from vllm import SamplingParams

    prompts, count = _requests(workload, sizes)
    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    if not _engine.reset_prefix_cache():
        raise SystemExit("the prefix cache could not be emptied")
    start = time.perf_counter()
    results = _engine.generate([{"prompt_token_ids": x} for x in prompts], greedy, use_tqdm=False)
    return time.perf_counter() - start, [list(x.outputs[0].token_ids[:2]) for x in results]


@contextlib.contextmanager
def _engines(
    contenders: Sequence[str], model: dict[str, Any], sizes: Sizes, changes: Any
) -> Iterator[dict[str, Executor]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        names, spawn = ["LlamaForCausalLM"], multiprocessing.get_context("spawn")
        config = transformers.LlamaConfig(num_hidden_layers=8, architectures=names, **model)
        config.save_pretrained(folder)
        engines: dict[str, Executor] = {
            x: stack.enter_context(ProcessPoolExecutor(1, spawn)) for x in contenders
        }
        for started in [y.submit(_start, x, folder, sizes, changes) for x, y in engines.items()]:
            started.result()
        yield engines


def _report(engines: Mapping[str, Executor], sizes: Sizes, repeats: int) -> None:
    """The engines take turns, so that a drift in the card's or the host's speed hits all alike."""
    runs = collections.defaultdict(list)
    for _, workload, name in itertools.product(range(repeats), _WORKLOADS, engines):
        runs[name, workload].append(engines[name].submit(_timed, workload, sizes).result())

    def seconds(name: str) -> list[float]:
        prompts, whole, shared = (
            statistics.median(x for x, _ in runs[name, w]) for w in _WORKLOADS
        )
        return [prompts, whole - prompts, shared]

    def tokens(name: str) -> Tokens:
        return [x for workload in _WORKLOADS[1:] for x in runs[name, workload][0][1]]

    print(f"| backend | prompts | decode | shared prefix | same first two tokens |\n{'|---' * 5}|")
    baseline = next(iter(engines))
    for name in engines:
        pairs = zip(seconds(name), seconds(baseline), strict=True)
        cells = " | ".join(f"{own:.3f} s, {base / own:.3f}x" for own, base in pairs)
        same = [a == b for a, b in zip(tokens(name), tokens(baseline), strict=True)]
        print(f"| {name} | {cells} | {statistics.mean(same):.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "contenders", nargs="*", default=["FLASH_ATTN", "ACCEL", "ACCEL:int8"],
        metavar="BACKEND[:CACHE_DTYPE]",
    )  # fmt: skip
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="sizes small enough for a CPU")
    parser.add_argument("--set", type=json.loads, default={}, help="vllm.LLM's arguments, as JSON")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats: expected at least 1")
    model, sizes = (TINY, _TINY) if arguments.tiny else (LLAMA_3_8B, _FULL)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # `apply_model` cannot cross processes.
    with _engines(arguments.contenders, model, sizes, arguments.set) as engines:
        _report(engines, sizes, arguments.repeats)


if __name__ == "__main__":
    main()
