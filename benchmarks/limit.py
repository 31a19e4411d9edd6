"""The bandwidth limit on a workload's time: a kernel that only reads a cache's worth of bytes."""

import functools

import torch
import triton
import triton.language as tl

from accel._samples.timing import device_microseconds


@triton.jit
def _sum_blocks(source: tl.tensor, sums: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64)
    element = block * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + block, tl.sum(tl.load(source + element, element < count, other=0.0)))


def read_microseconds(nbytes: int, copies: int, device: torch.device) -> float:
    count = nbytes // 4
    sources = torch.randn(copies, count, device=device)
    sums = torch.empty(triton.cdiv(count, 2048), device=device)
    times = []
    for block, warps in ((2048, 4), (8192, 8), (16384, 8)):
        launch = _sum_blocks[(triton.cdiv(count, block),)]
        reads = [functools.partial(launch, x, sums, count, block, num_warps=warps) for x in sources]
        times.append(device_microseconds(reads, device))
    return min(times)
