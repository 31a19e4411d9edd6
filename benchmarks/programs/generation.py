"""Decode steps of a whole transformers model: attn_implementation="accel" against "sdpa".

A GPU runs Llama-3-8B's layers with random weights, and a CPU runs SmolLM2-135M-Instruct.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import accel
from accel.compat.transformers import register

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_3_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 32768,
}  # fmt: skip
TINY = LLAMA_3_8B | {"hidden_size": 512, "intermediate_size": 64, "vocab_size": 256}

# cuDNN builds a plan for each new length, which can slow SDPA, so SDPA is timed both ways.
WITHOUT_CUDNN = "sdpa without cuDNN"
_OTHER_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MOST_ERROR = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


class Case(NamedTuple):
    batch: int
    live: int
    slots: int | None
    """The capacity of a static cache, or None for a dynamic cache."""
    steps: int
    """The decode steps in each timed turn."""
    has_mask: bool = True
    """Whether to pass a mask of ones, as `generate` does in transformers 5.17 but not later."""
    is_captured: bool = False

    def __str__(self) -> str:
        cache = f"dynamic, from {self.live}"
        if self.slots is not None:
            cache = f"static, {self.live} of {self.slots}"
        mode = "CUDA graph" if self.is_captured else "eager"
        return f"{cache} | {self.batch} | {'ones' if self.has_mask else 'none'} | {mode}"


GPU_CASES = [
    *(Case(batch, 128, None, 8, has_mask) for batch in (1, 8) for has_mask in (True, False)),
    Case(8, 16384, 32768, 2),
    Case(8, 16384, 32768, 2, has_mask=False),
    Case(8, 16384, 32768, 2, is_captured=True),
]
CPU_CASES = [
    Case(1, 128, 8192, 1),
    Case(1, 128, None, 1),
    Case(1, 128, None, 1, has_mask=False),
    Case(1, 4096, None, 1),
]


class Contender:
    """One attention implementation, on the shared model. Its own cache grows as in generation."""

    def __init__(self, name: str, model: Any, case: Case, most_steps: int) -> None:
        self.name, self._model, self._case = name, model, case
        self._cache, self._length = _random_cache(model, case), case.live
        self._token = torch.arange(case.batch, device=model.device)[:, None]
        # A CUDA graph's mask cannot grow, so it spans every slot. Causality hides the unused slots.
        width = case.slots if case.is_captured and case.slots else case.live + most_steps
        self._mask = self._token.new_ones(case.batch, width)
        self._graph: torch.cuda.CUDAGraph | None = None

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        self._model.set_attn_implementation(self.name.split()[0])
        is_limited = self.name == WITHOUT_CUDNN
        with sdpa_kernel(_OTHER_BACKENDS) if is_limited else contextlib.nullcontext():
            yield

    def forward(self) -> Tensor:
        self._length += 1
        mask = self._mask if self._case.is_captured else self._mask[:, : self._length]
        logits: Tensor = self._model(
            self._token,
            attention_mask=mask if self._case.has_mask else None,
            past_key_values=self._cache,
        ).logits
        return logits

    def capture(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._logits = self.forward()

    def step(self) -> Tensor:
        if self._graph is None:
            return self.forward()
        self._graph.replay()
        return self._logits

    def seconds_per_step(self) -> float:
        """The mean time of a step, synchronising after each one as `generate` does."""
        device = self._model.device
        synchronize = torch.get_device_module(device.type).synchronize
        with self.turn():
            synchronize(device)
            start = time.perf_counter()
            for _ in range(self._case.steps):
                self.step()
                synchronize(device)
            return (time.perf_counter() - start) / self._case.steps


def _random_cache(model: Any, case: Case) -> Any:
    config = model.config
    cache = transformers.DynamicCache(config=config)
    if case.slots is not None:
        cache = transformers.StaticCache(config, max_cache_len=case.slots)
    torch.manual_seed(0)
    shape = 2, case.batch, config.num_key_value_heads, case.live, config.head_dim
    for layer in range(config.num_hidden_layers):
        cache.update(*torch.randn(shape, dtype=model.dtype, device=model.device), layer)
    return cache


@torch.no_grad()
def compare(model: Any, case: Case, rounds: int) -> str:
    names = ["accel", "sdpa"] + [WITHOUT_CUDNN] * (model.device.type == "cuda")
    contenders = [Contender(name, model, case, 3 + rounds * case.steps) for name in names]
    logits = []
    for contender in contenders:
        with contender.turn():
            contender.step()
            if case.is_captured:
                contender.capture()
            logits.append(contender.step().float())
    error = max(float((logits[0] - other).norm() / other.norm()) for other in logits[1:])
    if not error < _MOST_ERROR[model.dtype]:
        raise SystemExit(f"{case}: the logits differ by {error:.1e}")

    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            times[contender.name].append(contender.seconds_per_step())
    ours, *others = (case.batch / statistics.median(times[name]) for name in names)
    rates = " / ".join(f"{rate:.1f}" for rate in others)
    return f"| {case} | {ours:.1f} | {rates} | {ours / max(others):.2f} | {error:.0e} |"


def _random_llama(sizes: dict[str, int], layers: int, device: torch.device) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="how many of Llama-3-8B's 32 layers")
    parser.add_argument("--rounds", type=int, default=11, help="the turns of each contender")
    parser.add_argument("--only", choices=["static", "dynamic"], help="one kind of cache")
    parser.add_argument("--tiny", action="store_true", help="small GPU cases, on any device")
    arguments = parser.parse_args()

    register()
    device = torch.device(accel.get_accelerator().device())
    if device.type == "cpu" and not arguments.tiny:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
        cases = CPU_CASES
    else:
        model = _random_llama(TINY if arguments.tiny else LLAMA_3_8B, arguments.layers, device)
        cases = [case for case in GPU_CASES if device.type == "cuda" or not case.is_captured]
    if arguments.tiny:
        cases = [c._replace(live=c.live // 64, slots=c.slots and c.slots // 64) for c in cases]

    rivals = "sdpa / without cuDNN" if device.type == "cuda" else "sdpa"
    print(
        f"torch {torch.__version__}, transformers {transformers.__version__}, {device}, "
        f"{model.config.num_hidden_layers} layers, {model.dtype}. Tokens per second:\n\n"
        f"| cache | batch | mask | mode | accel | {rivals} | ratio | logit error |\n"
        f"{'|---' * 8}|"
    )
    for case in cases:
        if arguments.only in (None, "static" if case.slots else "dynamic"):
            print(compare(model, case, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
