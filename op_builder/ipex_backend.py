"""intel-extension-for-pytorch as a backend.

Importing IPEX replaces torch's kernels for the whole process, and beside the wrong torch it tries
to exit. So its version is read from its metadata, and it is imported only once it has been chosen.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import os
import subprocess
import sys

import torch

from accel._device import Device
from accel._problem import Problem, Result, Spec
from accel.kernels import ipex
from accel.kernels.blocks import Attend
from accel.op_builder.backend import SHARED_FEATURES, BackendError, Plan, warn_once
from accel.op_builder.torch_backends import SdpaBackend

PACKAGE = "intel_extension_for_pytorch"


@functools.cache
def installed_version() -> str | None:
    try:
        return importlib.metadata.version(PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def _import_fault() -> str | None:
    if PACKAGE not in sys.modules:
        # A broken native library can crash or exit, which only another process survives.
        paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
        try:
            trial = subprocess.run(
                [sys.executable, "-c", f"import torch, {PACKAGE}"],
                env=os.environ | paths, capture_output=True, text=True, timeout=300,
            )  # fmt: skip
            if trial.returncode:
                last_line = trial.stderr.strip().rpartition("\n")[2][:200]
                return f"importing IPEX fails with status {trial.returncode}: {last_line}"
            importlib.import_module(PACKAGE)
        except (Exception, SystemExit) as error:
            return f"importing IPEX fails: {error!r}"
    return None


class IpexBackend(SdpaBackend):
    """On an XPU, IPEX serves torch's own SDPA. On a CPU, its kernels have their own names."""

    name = "ipex"
    features = SHARED_FEATURES

    def unavailable(self, device: Device) -> list[str]:
        if device.vendor not in ("cpu", "xpu"):
            return ["needs an XPU or a CPU"]
        version = installed_version()
        if version is None:
            return ["IPEX is not installed"]
        if version.split(".")[:2] != torch.__version__.split(".")[:2]:
            return [f"IPEX {version} does not match torch {torch.__version__}"]
        if ("xpu" in version) != (device.vendor == "xpu"):
            return [f"IPEX {version} was not built for the {device.vendor}"]
        return []

    def why_not(self, spec: Spec, device: Device) -> list[str]:
        is_double = spec.dtype == torch.float64
        return super().why_not(spec, device) + [f"does not support {spec.dtype}"] * is_double

    def step(self, spec: Spec, on_cpu: bool) -> Attend:
        is_fusable = spec.head_dim == spec.value_dim and not spec.uses("softcap", "num_splits")
        return ipex.attend if on_cpu and is_fusable else super().step(spec, on_cpu)

    def plan(self, problem: Problem, spec: Spec, device: Device) -> Plan:
        if fault := _import_fault():
            if problem.backend is None:
                warn_once(fault, f"Not using IPEX: {fault}")
            raise BackendError(fault)
        plan = super().plan(problem, spec, device)
        if device.vendor != "cpu" or not ipex.suits_paged_decode(problem, spec):
            return plan

        def run(problem: Problem) -> Result:
            lens, table = problem.kv_lens, problem.block_table
            assert lens is not None
            assert table is not None
            if lens.min() > 0 and lens.double().mean() >= ipex.MIN_PAGED_KEYS:
                return ipex.paged_decode(problem, spec, lens, table), None
            return plan._run(problem)

        note = f"pages are read in place when sequences average {ipex.MIN_PAGED_KEYS} keys or more"
        return dataclasses.replace(plan, _run=run, notes=[*plan.notes, note])
