"""Times an offline vLLM engine on each attention backend. It needs vLLM 0.35.

The model is eight of Llama-3-8B's layers with random weights. The first contender is the baseline.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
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


_FULL = Sizes(64, 4096, 256, 16384, 64, 128, 16384, 16 << 30)
_TINY = Sizes(3, 40, 8, 48, 5, 4, 96, 4 << 20)


class Result(NamedTuple):
    seconds: list[float]
    """For the prompts, for the decode steps that follow them, and for the shared prefix."""
    tokens: list[list[int]]
    """The first two tokens of each request, of which the second comes from a decode step."""


def _randomise(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that the tokens would not depend on attention."""
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.detach().fill_(1)
        else:
            weight.detach().normal_(std=weight.shape[1] ** -0.5)


def _measure(contender: str, folder: str, sizes: Sizes, repeats: int, changes: Any) -> Result:
    from vllm import LLM, SamplingParams

    backend, _, cache_dtype = contender.partition(":")
    settings = {
        "attention_backend": backend, "kv_cache_dtype": cache_dtype or "auto", "block_size": 16,
        "load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16",
        "max_model_len": sizes.prefix + sizes.suffix + sizes.decoded_after_prefix,
        "max_num_seqs": sizes.requests, "max_num_batched_tokens": sizes.step,
        "kv_cache_memory_bytes": sizes.cache_bytes, "enable_prefix_caching": True,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    }  # fmt: skip
    engine, numbers = LLM(folder, **settings | changes), random.Random(0)
    engine.apply_model(_randomise)

    def draw(count: int) -> list[int]:
        return numbers.choices(range(engine.model_config.get_vocab_size()), k=count)

    def timed(prompts: list[list[int]], count: int) -> tuple[float, list[list[int]]]:
        greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        requests, times = [{"prompt_token_ids": x} for x in prompts], []
        for _ in range(1 + repeats):  # The first run compiles kernels.
            if not engine.reset_prefix_cache():
                raise SystemExit("the prefix cache could not be emptied")
            start = time.perf_counter()
            results = engine.generate(requests, greedy, use_tqdm=False)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:]), [list(x.outputs[0].token_ids[:2]) for x in results]

    unrelated, prefix = [draw(sizes.prompt) for _ in range(sizes.requests)], draw(sizes.prefix)
    related = [prefix + draw(sizes.suffix) for _ in range(sizes.requests)]
    prompts = timed(unrelated, 1)[0]
    whole, tokens = timed(unrelated, sizes.decoded)
    shared, more_tokens = timed(related, sizes.decoded_after_prefix)
    return Result([prompts, whole - prompts, shared], tokens + more_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "contenders", nargs="*", default=["FLASH_ATTN", "TRITON_ATTN", "ACCEL", "ACCEL:int8"],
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

    results = []
    with tempfile.TemporaryDirectory() as folder:
        names = ["LlamaForCausalLM"]
        config = transformers.LlamaConfig(num_hidden_layers=8, architectures=names, **model)
        config.save_pretrained(folder)
        for contender in arguments.contenders:  # vLLM keeps state for the life of a process.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                task = contender, folder, sizes, arguments.repeats, arguments.set
                results.append(pool.submit(_measure, *task).result())

    print("| backend | prompts | decode | shared prefix | same first two tokens |")
    print("|---" * 5 + "|")
    for contender, result in zip(arguments.contenders, results, strict=True):
        pairs = zip(result.seconds, results[0].seconds, strict=True)
        cells = " | ".join(f"{own:.2f} s, {base / own:.2f}x" for own, base in pairs)
        same = [a == b for a, b in zip(result.tokens, results[0].tokens, strict=True)]
        print(f"| {contender} | {cells} | {statistics.mean(same):.0%} |")


if __name__ == "__main__":
    main()
