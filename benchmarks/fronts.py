"""The wall time of an eager decode call through each front: python -m benchmarks.fronts."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor

from accel._calls.attention import AttentionCall
from accel._quant.cache import data_of
from accel._samples.workload import Workload
from accel.compat import xformers
from accel.compat.flash_attn import flash_attn_with_kvcache
from benchmarks.cases import CASES
from benchmarks.decode import measure
from benchmarks.peers import PEERS, Contender, Prepare, through_xformers


def _flash_attn(workload: Workload, first: AttentionCall) -> Prepare:
    def prepare(call: AttentionCall) -> Callable[[], Tensor]:
        q, k, v = call.q, data_of(call.k), data_of(call.v)
        return lambda: flash_attn_with_kvcache(q, k, v, cache_seqlens=call.kv_lens, causal=True)

    return prepare


def main() -> None:
    contenders: dict[str, Contender] = {
        "accel.compat.flash_attn": _flash_attn,
        "accel.compat.xformers": functools.partial(through_xformers, xformers),
        "xformers": PEERS["xformers"],
    }
    times = measure(CASES["b1_1k"], contenders, eager=True)["eager"]
    print(f"| {' | '.join(times)} |\n{'|---' * len(times)}|")
    print(f"| {' | '.join(f'{us:.1f}' for us in times.values())} |")


if __name__ == "__main__":
    main()
