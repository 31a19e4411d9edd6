"""Prefill, training and forward mode beside their peers: python -m benchmarks.prefill."""

from __future__ import annotations

import argparse
import random
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from triton.testing import do_bench

import accel
from .training.passes import (
    Attend,
    Thunk,
    check,
    dual,
    forward,
    gradients,
    header,
    heads_first,
    line,
)

ERROR_LIMIT = 2e-2


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    length: int
    dim: int
    causal: bool = False
    left: int | None = None
    softcap: float | None = None
    offsets: tuple[int, ...] = ()
    """The `cu_seqlens` of sequences that the batch's tokens are packed into."""
    kv_heads: int | None = None

    def tensors(self) -> list[Tensor]:
        heads = self.heads, *[self.kv_heads or self.heads] * 2
        shapes = [(self.batch, self.length, count, self.dim) for count in heads]
        return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]

    def leaves(self) -> list[Tensor]:
        return [x.requires_grad_() for x in self.tensors()]


DENSE = {
    "4x32x4096x128_causal": Case(4, 32, 4096, 128, True),
    "4x32x4096x128": Case(4, 32, 4096, 128),
    "1x16x16384x128_causal": Case(1, 16, 16384, 128, True),
    "16x16x1024x64": Case(16, 16, 1024, 64),
}
MASKED = {
    "packed": Case(
        1, 32, 16384, 128, True, offsets=(0, 300, 4400, 5100, 7000, 12900, 13000, 16384)
    ),
    "window_1024": Case(4, 32, 4096, 128, True, left=1023),
    "softcap_30": Case(4, 32, 4096, 128, True, softcap=30.0),
}
DUAL = {
    "jvp_16x16x1024x64": Case(16, 16, 1024, 64),
    "jvp_2x16x4096x64": Case(2, 16, 4096, 64),
    "jvp_2x16x4096x128": Case(2, 16, 4096, 128),
}


def ours(case: Case, backend: str | None) -> Attend:
    options: dict[str, Any] = {"causal": case.causal, "softcap": case.softcap, "backend": backend}
    options["window"] = None if case.left is None else (case.left, 0)
    if not case.offsets:
        return partial(accel.attention, **options)
    options["cu_seqlens_q"] = options["cu_seqlens_k"] = torch.tensor(case.offsets).int().cuda()
    return lambda *qkv: accel.attention(*(x.flatten(0, 1) for x in qkv), **options).view_as(qkv[0])


def sdpa(case: Case, backend: SDPBackend) -> Attend:
    options: dict[str, Any] = {"is_causal": case.causal, "enable_gqa": case.kv_heads is not None}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, **options)

    return heads_first(attend)


def _flex(case: Case) -> Attend:
    left, cap, is_packed = case.left, case.softcap or 1.0, bool(case.offsets)
    ends = torch.tensor(case.offsets[1:], dtype=torch.int64)
    sequence = torch.bucketize(torch.arange(case.length), ends, right=True).int().cuda()

    def keeps(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        keep = i >= j if left is None else (i >= j) & (i - j <= left)
        return keep & (sequence[i] == sequence[j]) if is_packed else keep

    def capped(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    torch.compiler.reset()
    mask = create_block_mask(keeps, None, None, case.length, case.length) if case.causal else None
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    score_mod = capped if case.softcap else None
    return heads_first(partial(compiled, score_mod=score_mod, block_mask=mask))


def milliseconds(thunks: Mapping[str, Thunk], turns: int = 9) -> dict[str, float]:
    """Milliseconds for each thunk. Its results must agree with the first thunk's.

    A GPU at its power limit slows down after a power-hungry kernel, so each turn is shuffled.
    """
    expected = next(iter(thunks.values()))()
    times: dict[str, list[float]] = {name: [] for name in thunks}
    for name, thunk in thunks.items():
        check(name, thunk(), expected, ERROR_LIMIT)
    for turn in range(turns):
        for name in random.Random(turn).sample(list(times), len(times)):
            times[name].append(do_bench(thunks[name], warmup=10, rep=40, return_mode="median"))
    return {name: statistics.median(each) for name, each in times.items()}


def peak_mib(thunk: Thunk) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    thunk()
    return (torch.cuda.max_memory_allocated() - before) >> 20


def _dense_rows(name: str, case: Case) -> None:
    contenders = {
        "cudnn": sdpa(case, SDPBackend.CUDNN_ATTENTION),
        "flash": sdpa(case, SDPBackend.FLASH_ATTENTION),
        "flex": _flex(case),
        "triton": ours(case, "triton"),
        "accel": ours(case, None),
    }
    tensors, (upstream, *_) = case.tensors(), case.tensors()
    leaves = [x.detach().requires_grad_() for x in tensors]
    steps = {
        name: partial(forward, tensors=tensors),
        f"{name}, with backward": partial(gradients, tensors=leaves, upstream=upstream),
    }
    for label, step in steps.items():
        ms = milliseconds({key: partial(step, attend) for key, attend in contenders.items()})
        fastest = min(ms["cudnn"], ms["flash"])
        ratios = ms["flex"] / ms["triton"], ms["cudnn"] / ms["triton"], fastest / ms["accel"]
        line(label, *(f"{x:.3f}" for x in ms.values()), *(f"{x:.2f}x" for x in ratios))


def _masked_row(name: str, case: Case) -> None:
    tensors, contenders = case.tensors(), {"flex": _flex(case), "accel": ours(case, None)}
    ms = milliseconds({key: partial(forward, f, tensors) for key, f in contenders.items()})
    line(name, f"{ms['flex']:.3f}", f"{ms['accel']:.3f}", f"{ms['flex'] / ms['accel']:.2f}x")


def _dual_row(name: str, case: Case) -> None:
    from jvp_flash_attention.jvp_attention import JVPAttn

    # The peer needs contiguous [batch, heads, length, dim], so both contenders get that layout.
    primals, tangents = ([x.transpose(1, 2).contiguous() for x in case.tensors()] for _ in range(2))
    contenders = {"accel": heads_first(ours(case, None)), "peer": JVPAttn.fwd_dual}
    thunks = {key: partial(dual, f, primals, tangents) for key, f in contenders.items()}
    ms = milliseconds(thunks)
    cells = (f"{ms[key]:.3f} ({peak_mib(thunks[key])} MiB)" for key in ("peer", "accel"))
    line(name, *cells, f"{ms['peer'] / ms['accel']:.2f}x")


_TABLES = (
    (DENSE, _dense_rows, (
        "cuDNN", "SDPA flash", "flex", "our Triton", "accel", "Triton against flex",
        "Triton against cuDNN", "accel against the fastest SDPA",
    )),
    (MASKED, _masked_row, ("flex", "accel", "against flex")),
    (DUAL, _dual_row, ("jvp-flash-attention", "accel", "against it")),
)  # fmt: skip


def main() -> None:
    known = [*DENSE, *MASKED, *DUAL]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=known, default=known)
    chosen = parser.parse_args().cases
    print(torch.cuda.get_device_name(), "milliseconds")
    for cases, row, titles in _TABLES:
        if names := [name for name in cases if name in chosen]:
            header("case", *titles)
            for name in names:
                row(name, cases[name])


if __name__ == "__main__":
    main()
