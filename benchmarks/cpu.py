"""The C++ kernels beside the read limit, torch and any IPEX: python -m benchmarks.cpu."""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import accel
from accel._calls.attention import AttentionCall
from accel._calls.validate import validate
from accel._platform import cpu
from accel._quant.cache import data_of
from accel._samples.timing import copies_for_cold_cache, distinct_calls
from accel._samples.workload import Workload
from accel.kernels.fallback import ipex
from accel.op_builder.common import ipex_support
from accel.op_builder.common.accuracy import TOLERANCE, relative_error

DEVICE = torch.device("cpu")
_TURNS = 7
_FIRST_CALL = """
import time, torch, accel
x, start = torch.ones(1, 1, 8, 128), time.perf_counter()
accel.attention(x, x, x, backend="native")
print(time.perf_counter() - start)
"""

Thunks = list[Callable[[], Tensor]]
"""One call for each copy of the inputs."""


def _reader() -> Callable[[Tensor, int], Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(__file__).with_name("read_limit.cpp"), f"{folder}/read.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-o", target]
        subprocess.run(["c++", str(source), *flags], check=True)
        read_all = ctypes.CDLL(target).read_all
    read_all.argtypes = ctypes.c_void_p, ctypes.c_long, ctypes.c_int
    return lambda x, streams: read_all(x.data_ptr(), x.nbytes // 64, streams)


def _checked(thunks: Thunks, expected: Tensor) -> Thunks:
    if not (error := relative_error(thunks[0](), expected)) < TOLERANCE[torch.bfloat16]:
        raise ArithmeticError(f"a result is off by {error:.2g}")
    return thunks


def _attend(call: AttentionCall, backend: str = "native") -> Tensor:
    out: Tensor = accel.attention(call.q, call.k, call.v, backend=backend, **call.options)
    return out


def _decodes(calls: list[AttentionCall], attend: Callable[..., Tensor] = _attend) -> Thunks:
    return _checked([partial(attend, call) for call in calls], _attend(calls[0], "reference"))


def _ipex_pair(workload: Workload) -> tuple[Thunks, Thunks]:
    """IPEX's paged kernel and ours, on the same pages in IPEX's layout."""

    def in_its_layout(call: AttentionCall) -> AttentionCall:
        k, v = (data_of(x).transpose(1, 2).contiguous().transpose(1, 2) for x in (call.k, call.v))
        return call._replace(k=k, v=v)

    def attend(call: AttentionCall) -> Tensor:
        assert call.kv_lens is not None
        assert call.block_table is not None
        return ipex.paged_decode(call, spec, call.kv_lens, call.block_table)

    calls = [in_its_layout(call) for call in distinct_calls(workload, DEVICE)]
    spec = validate(calls[0])
    return _decodes(calls, attend), _decodes(calls)


def _contenders(keys: int) -> dict[str, Thunks]:
    plain, read = Workload((keys,)), _reader()
    dense = distinct_calls(plain, DEVICE)
    blocks = [torch.cat([data_of(call.k), data_of(call.v)]) for call in dense]
    found: dict[str, Thunks] = {
        f"read {n}": [partial(read, x, n) for x in blocks] for n in (1, 2, 4, 8)
    }
    found |= {"bf16": _decodes(dense), "sdpa": _decodes(dense, partial(_attend, backend="sdpa"))}
    found["bf16, pages of 16"] = _decodes(distinct_calls(replace(plain, page_size=16), DEVICE))
    for cache in ("int8", "fp8", "int4", "mxfp4"):
        found[cache] = _decodes(distinct_calls(replace(plain, cache=cache), DEVICE))
    if ipex_support.installed_version() and not ipex_support.import_fault():
        for page in (16, 128):
            pair = _ipex_pair(replace(plain, page_size=page))
            found[f"IPEX {page}"], found[f"IPEX's pages of {page}"] = pair

    x, w = torch.randn(1, 2880).bfloat16(), torch.randn(5760, 2880).bfloat16()
    copies = range(copies_for_cold_cache(w.nbytes))
    found["linear"] = [partial(torch.nn.functional.linear, x, w.clone()) for _ in copies]
    for format in ("mxfp4", "mxfp8"):
        weights = [accel.quantize_mx(w, format)]
        weights += [
            accel.quantize_mx(w, format) for _ in range(copies_for_cold_cache(weights[0].nbytes))
        ]
        thunks: Thunks = [partial(accel.scaled_matmul, x, each) for each in weights]
        found[f"matmul, {format}"] = _checked(thunks, x.float() @ weights[0].dequantize().T)
    return found


def _milliseconds(contenders: Mapping[str, Thunks]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_TURNS):
        for name, thunks in contenders.items():
            for thunk in thunks:
                start = time.perf_counter()
                thunk()
                times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(turns) for name, turns in times.items()}


def _cells(ms: Mapping[str, float]) -> dict[str, str]:
    limit = min(ms[name] for name in ms if name.startswith("read"))
    notes = {x: f"{limit / ms[x]:.0%} of the limit" for x in ms if x.startswith("bf16")}
    for name in ("int8", "fp8", "int4", "mxfp4", "sdpa"):
        notes[name] = f"{ms[name] / ms['bf16']:.2f} of bf16's time"
    for name in ms:
        if name.startswith("IPEX's"):
            notes[name] = f"{ms[f'IPEX {name.split()[-1]}'] / ms[name]:.2f}x IPEX"
        elif name.startswith("matmul"):
            notes[name] = f"{ms['linear'] / ms[name]:.2f}x torch's bf16"
    return {"read limit": f"{limit:.2f}"} | {x: f"{ms[x]:.2f}, {notes[x]}" for x in notes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=8192)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    print(f"{cpu.brand()}, {cpu.instruction_set()}, torch {torch.__version__}, milliseconds")
    contenders, columns = _contenders(arguments.keys), []
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        columns.append(_cells(_milliseconds(contenders)))
    print(f"| threads | {' | '.join(map(str, arguments.threads))} |")
    print("|---" * (len(columns) + 1) + "|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")

    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"ACCEL_CACHE_DIR": cache}
        for state in ("an empty", "a warm"):
            seconds = float(
                subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=variables)
            )
            print(f"first call, with {state} cache: {seconds:.2f} s")


if __name__ == "__main__":
    main()
