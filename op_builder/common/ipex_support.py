"""Whether intel-extension-for-pytorch can be used.

Importing IPEX replaces torch's kernels for the whole process, and exits if torch's version differs.
So its version is read from its metadata, and IPEX is imported only once it has been chosen.
"""

import functools
import importlib.metadata
import os
import subprocess
import sys

import torch

from accel._common.torch_state import constant_while_tracing
from accel._platform.device import Device
from accel._platform.vendors import find_vendor

PACKAGE = "intel_extension_for_pytorch"


@functools.cache
@constant_while_tracing
def installed_version() -> str | None:
    try:
        return importlib.metadata.version(PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def import_fault() -> str | None:
    if PACKAGE not in sys.modules:
        # A broken native library can crash or exit, so try the import in a subprocess first.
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


def unavailable(device: Device) -> list[str]:
    on_cpu = device.vendor == "cpu"
    if not (on_cpu or find_vendor(device.vendor).has_ipex):
        return ["needs an XPU or a CPU"]
    version = installed_version()
    if version is None:
        return ["IPEX is not installed"]
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        return [f"IPEX {version} does not match torch {torch.__version__}"]
    if ("xpu" in version) == on_cpu:
        return [f"IPEX {version} was not built for the {device.vendor}"]
    return []
