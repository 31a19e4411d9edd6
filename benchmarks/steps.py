"""A serving engine's steps beside FlashAttention-3: python -m benchmarks.steps.

The peer is the one in vLLM's wheel. Queries are packed, and caches have vLLM's layout.
"""

import argparse
import functools
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import accel
from accel._samples.timing import copies_for_cold_cache
from accel.op_builder.attention.backends import hopper
from benchmarks.step_cases import PAGE, STEPS, SWEEP, Step
from benchmarks.turns import graphs_in_turns

DEVICE = torch.device("cuda", 0)

Attend = Callable[[Tensor, Tensor], Tensor]
"""Takes a copy of K and V."""


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


class Batch:
    """A step's tensors, with pages in random order and enough caches to keep L2 cold."""

    def __init__(self, step: Step) -> None:
        self.step, (queries, keys) = step, zip(*step.sequences, strict=True)
        shared = step.shared_keys // PAGE
        own = [-(-n // PAGE) - shared for n in keys]
        order = torch.randperm(shared + sum(own), dtype=torch.int32)
        rows = [torch.cat([order[:shared], pages]) for pages in order[shared:].split(own)]
        self.table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(DEVICE)
        self.lens = self.table.new_tensor(keys)
        self.offsets = self.table.new_tensor([0, *itertools.accumulate(queries)])
        self.most_queries, self.most_keys = max(queries), max(keys)
        self.q = _randn(sum(queries), step.heads, step.dim)
        first = self._cache(len(order))
        copies = min(32, copies_for_cold_cache(first[0].untyped_storage().nbytes()))
        self.caches = [first, *(self._cache(len(order)) for _ in range(copies - 1))]

    def _cache(self, pages: int) -> tuple[Tensor, Tensor]:
        step = self.step
        if step.is_latent:
            k = _randn(pages, PAGE, 1, step.dim)
            return k, k[..., :512]
        kv = _randn(pages, step.kv_heads, PAGE, 2 * step.dim).to(step.cache_dtype).transpose(1, 2)
        return kv[..., : step.dim], kv[..., step.dim :]


def ours(x: Batch, **more: Any) -> Attend:
    window = (x.step.window - 1, 0) if x.step.window else None
    options = {"cu_seqlens_q": x.offsets, "max_seqlen_q": x.most_queries, "kv_lens": x.lens}
    options |= {"block_table": x.table, "causal": True, "window": window, **more}
    return functools.partial(accel.attention, x.q, **options)


def with_prefixes(x: Batch) -> Attend:
    """They are found once for all layers, and so outside the time."""
    return ours(x, prefixes=accel.find_prefixes(x.table, x.lens, PAGE))


def flash_attention_3(x: Batch) -> Attend:
    """Its planning is outside the time too. With an fp8 cache, it takes its queries in fp8."""
    from vllm.vllm_flash_attn import flash_attn_interface as fa3

    step, q, more = x.step, x.q.to(x.step.cache_dtype), {}
    window = (step.window - 1, 0) if step.window else (-1, -1)
    if step.is_latent:
        q, more = q[..., 512:], {"q_v": q[..., :512]}
    plan = fa3.get_scheduler_metadata(
        len(x.lens), x.most_queries, x.most_keys, step.heads, step.kv_heads, q.shape[-1], x.lens,
        q.dtype, x.caches[0][1].shape[-1], x.offsets, page_size=PAGE, causal=True,
        window_size=window,
    )  # fmt: skip
    return lambda k, v: fa3.flash_attn_varlen_func(
        q, k[..., -q.shape[-1] :], v, x.most_queries, x.offsets, x.most_keys, seqused_k=x.lens,
        softmax_scale=step.dim**-0.5, causal=True, window_size=list(window), block_table=x.table,
        scheduler_metadata=plan, fa_version=3, **more,
    )  # fmt: skip


def portable(x: Batch, is_dense: bool = False) -> Attend:
    """The kernels that every other card runs. The dense cache is a copy, made outside the time."""
    # Naming the backend gives these calls a plan of their own, made while Hopper's kernel is off.
    attend = ours(x, backend="triton", **({"block_table": None} if is_dense else {}))
    caches = {k: [c[x.table].flatten(1, 2) if is_dense else c for c in (k, v)] for k, v in x.caches}
    with mock.patch.object(hopper, "why_not", return_value=["is switched off"]):
        attend(*caches[x.caches[0][0]])
    return lambda k, v: attend(*caches[k])


@torch.no_grad()
def measure(step: Step, contenders: Mapping[str, Callable[[Batch], Attend]]) -> dict[str, float]:
    """Each contender's microseconds."""
    x = Batch(step)
    attends = {name: prepare(x) for name, prepare in contenders.items()}
    first, *others = (attend(*x.caches[0]).float() for attend in attends.values())
    for name, out in zip(list(attends)[1:], others, strict=True):
        error = float((out - first).norm() / first.norm())
        if not error < (0.1 if step.cache_dtype.itemsize == 1 else 0.01):
            raise ArithmeticError(f"{name} differs by {error:.2g}")
    calls = {name: [functools.partial(f, *kv) for kv in x.caches] for name, f in attends.items()}
    times = graphs_in_turns(calls, DEVICE)
    torch.cuda.empty_cache()
    return times


def _table(steps: Mapping[str, Step], contenders: Mapping[str, Any]) -> dict[str, Any]:
    """The ratio is the first contender's time over the last one's."""
    print(f"\n| step | {' | '.join(contenders)} | ratio |\n{'|---' * (len(contenders) + 2)}|")
    results = {}
    for name, step in steps.items():
        results[name] = measure(step, contenders)
        times = list(results[name].values())
        cells = " | ".join(f"{us:.1f}" for us in times)
        print(f"| {name} | {cells} | {times[0] / times[-1]:.2f}x |", flush=True)
    return results


def plot(results: Mapping[str, Mapping[str, float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    ratios = [us["FlashAttention-3"] / us["accel"] for us in results.values()]
    colours = ["tab:blue" if ratio >= 1 else "tab:gray" for ratio in ratios]
    axes.bar_label(axes.barh(list(results), ratios, color=colours), fmt="%.2fx", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.set(title=title, xlabel="accel's speed against FlashAttention-3")
    figure.savefig(path, dpi=90)


def main() -> None:
    peers = {"FlashAttention-3": flash_attention_3, "accel": ours}
    sharing = {
        x: STEPS[x] for x in ("shared16k_b64", "decode_mixed", "decode_b256_600", "decode_b8_4k")
    }
    prompts = {x: STEPS[x] for x in ("prompts_8x1k", "prompt_8k", "chunk2k_of_32k", "d256_prompts")}
    tables: dict[str, Any] = {
        "steps": (STEPS, peers),
        "sweep": (SWEEP, peers),
        "prefixes": (sharing, peers | {"with prefixes": with_prefixes}),
        "portable": (
            prompts,
            {"dense": functools.partial(portable, is_dense=True), "paged": portable},
        ),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    parser.add_argument("--png", type=Path, help='draw the table "steps" in this file')
    arguments = parser.parse_args()
    if arguments.png and "steps" not in arguments.tables:
        parser.error('--png needs the table "steps"')
    print(torch.cuda.get_device_name(DEVICE), "microseconds")
    results = {name: _table(*tables[name]) for name in arguments.tables}
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    if arguments.png:
        plot(results["steps"], torch.cuda.get_device_name(DEVICE), arguments.png)


if __name__ == "__main__":
    main()
