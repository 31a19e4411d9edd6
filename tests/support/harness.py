"""Runs a backend on the best device at hand, and compares it with the oracle."""

import importlib.metadata
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import torch

import accel
from accel._calls.attention import AttentionCall
from accel._calls.validate import validate
from accel._platform.device import describe
from accel.kernels.fallback import tiles
from accel.kernels.fallback.attention import attend_in_blocks
from accel.op_builder.attention.backends.sdpa import SDPA
from accel.op_builder.attention.dispatch import ATTENTION
from tests.support import oracle

ROOT = Path(__file__).parents[2]
DEVICE = torch.empty(0, device=accel.get_accelerator().device()).device
NAN, INF = float("nan"), float("inf")

# "masked" runs the SDPA backend as on a GPU: by masking, without reading lengths on the host.
BACKENDS = ["triton", "sdpa", "reference"] + ["masked", "native"] * (DEVICE.type == "cpu")
if any(importlib.metadata.distributions(name="intel_extension_for_pytorch")):
    BACKENDS.append("ipex")

KERNELS = ["triton"] + ["native"] * (DEVICE.type == "cpu")
"""The backends with kernels of their own."""

# Tolerances are relative to the largest expected value, and allow a few roundings of the dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def qkv(
    batch=2, queries=1, keys=40, heads=4, kv_heads=2, dim=16, value_dim=None, dtype=torch.float32
):
    return (
        randn(batch, queries, heads, dim, dtype=dtype),
        randn(batch, keys, kv_heads, dim, dtype=dtype),
        randn(batch, keys, kv_heads, value_dim or dim, dtype=dtype),
    )


def assert_matches(out, expected):
    atol = TOLERANCE[out.dtype] * max(float(expected.abs().max()) if expected.numel() else 0, 1e-3)
    torch.testing.assert_close(out.double(), expected.double(), atol=atol, rtol=0)


def assert_derivatives_match(found, expected, dtype=torch.float32, order=1):
    """Each order rounds twice as many operands as the last, and cancels terms of about 1."""
    for a, b in zip(found, expected, strict=True):
        size = max(float(b.abs().max()) if b.numel() else 0, 1)
        atol = 2**order * TOLERANCE[dtype] * size
        torch.testing.assert_close(a.double(), b.double(), atol=atol, rtol=0)


def assert_lse_matches(lse, expected):
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse.double(), expected.double(), atol=2e-4, rtol=1e-5)


def limit_tiles(monkeypatch, scores, fewest_queries):
    """Makes the fall-backs, and every second derivative, cut a call into smaller tiles."""
    for name in ("_CPU_LIMITS", "_GPU_LIMITS"):
        monkeypatch.setattr(tiles, name, tiles._Limits(scores, scores, fewest_queries))


def as_dynamo_reports(message):
    """With `fullgraph=True`, Dynamo wraps an error, and keeps its message only after torch 2.8."""
    return message if torch.__version__ >= "2.9" else "Observed exception"


@dataclass(frozen=True)
class Harness:
    backend: str

    @property
    def dtypes(self):
        is_interpreted = self.backend == "triton" and DEVICE.type == "cpu"
        return [torch.float32, torch.float16] + [torch.bfloat16] * (not is_interpreted)

    def __call__(self, q, k, v, **options):
        if self.backend == "masked":
            return self.unchecked(q, k, v, **options)
        return accel.attention(q, k, v, backend=self.backend, **options)

    def unchecked(self, q, k, v, **options):
        """Runs the backend without checking lengths and page numbers first, as on a GPU."""
        call = AttentionCall(q, k, v, **options)
        spec = validate(call)
        if self.backend in KERNELS:
            plan = ATTENTION.backends[self.backend].plan(call, spec, describe(q.device))
            out, lse = plan._run(call)
        else:
            backend = ATTENTION.backends.get(self.backend, SDPA)
            out, lse = attend_in_blocks(call, spec, backend.step(spec, q.is_cpu), on_host=False)
        return out if lse is None else (out, lse)

    def check(self, q, k, v, clean=None, **options):
        """`clean` is k and v as the oracle should see them. Returns the output and the LSE."""
        expected, expected_lse = oracle.attention(q, *(clean or (k, v)), **options)
        out, lse = self(q, k, v, return_lse=True, **options)
        assert out.dtype == q.dtype
        assert out.is_contiguous()
        assert lse.is_contiguous()
        assert_matches(out, expected)
        assert_lse_matches(lse, expected_lse)
        if self.backend not in KERNELS:  # The fall-backs take a different path without an LSE.
            assert_matches(self(q, k, v, **options), expected)
        return out, lse


def python(code, *arguments, env=None, check=True, **run):
    """Runs code in a fresh interpreter. A value of None in `env` unsets the variable."""
    return command("-c", textwrap.dedent(code), *arguments, env=env, check=check, **run)


def command(*arguments, env=None, check=True, **run):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": path, **(env or {})}
    merged = {name: str(value) for name, value in merged.items() if value is not None}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=merged, capture_output=True, text=True, **run
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
