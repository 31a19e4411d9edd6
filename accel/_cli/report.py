"""Show the devices, versions and ops, and why any backend is unavailable."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import json
import platform
from typing import Any

import torch

import accel
from accel import _env
from accel._detect import detect
from accel._device import describe
from accel.op_builder import ipex_backend
from accel.op_builder.registry import BUILDERS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def versions() -> dict[str, str | None]:
    # Vendors ship the triton package in distributions of other names.
    triton = importlib.metadata.packages_distributions().get("triton")
    return {
        "accel": accel.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "triton": importlib.metadata.version(triton[0]) if triton else None,
        "ipex": ipex_backend.installed_version(),
    }


def versions_line() -> str:
    return ", ".join(f"{name} {version}" for name, version in versions().items() if version)


def gather() -> dict[str, Any]:
    name, reason = detect()
    accelerator = accel.get_accelerator()
    devices = []
    for index in range(accelerator.device_count()):
        facts = describe(accelerator.device(index))
        own = {
            "device": accelerator.device_name(index),
            "name": accelerator.product_name(index),
            "memory": accelerator.total_memory(index),
            "fp8": facts.fp8,
        }
        devices.append(dataclasses.asdict(facts) | own)
    ops = {}
    for kind in BUILDERS:
        builder = accelerator.create_op_builder(kind.NAME)
        ops[kind.NAME] = {
            "builder": kind.__name__,
            "compatible": builder.is_compatible(),
            "build_ahead": bool(kind._build_wish()),
            "backends": {
                backend: {"available": not reasons, "reasons": reasons}
                for backend, reasons in builder.backends().items()
            },
        }
    return {
        "accelerator": name,
        "reason": reason,
        "devices": devices,
        "versions": versions(),
        "forced_backend": _env.backend(),
        "strict": _env.strict(),
        "tuning_dir": str(_env.tuning_dir()),
        "ops": ops,
    }


def run(arguments: argparse.Namespace) -> int:
    report = gather()
    if arguments.json:
        print(json.dumps(report, indent=2))
        return 0
    lines = [("accelerator", f"{report['accelerator']} ({report['reason']})")]
    for device in report["devices"]:
        size = f"{device['memory'] / 2**30:.0f} GiB"
        lines.append((device["device"], f"{device['name']}, {device['arch']}, {size}"))
    lines += [("versions", versions_line()), ("user's tables", report["tuning_dir"])]
    if report["forced_backend"]:
        lines.append(("forced backend", report["forced_backend"]))
    for name, op in report["ops"].items():
        when = "on load" if op["build_ahead"] else "on first use"
        lines.append((name, f"{op['builder']}, compiled {when}"))
        for backend, state in op["backends"].items():
            lines.append((f"  {backend}", "; ".join(state["reasons"]) or "available"))
    print("\n".join(f"{label:<16}{text}" for label, text in lines))
    return 0
