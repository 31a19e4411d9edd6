"""Show the devices, versions, ops and plug-ins, and why any backend is unavailable."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import platform
import sys
from collections.abc import Iterator
from typing import Any

import torch

import accel
from accel._platform import env
from accel._platform.detect import detect, runtime_versions
from accel._platform.device import Device, describe
from accel._platform.plugins import Plugin, PluginError
from accel._platform.vendors import ACCELERATORS, count_devices, vendor_plugin
from accel.op_builder.common import ipex_support
from accel.op_builder.registry import OP_BUILDERS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def versions() -> dict[str, str | None]:
    # Vendors ship the triton package in distributions of other names.
    triton = importlib.metadata.packages_distributions().get("triton")
    return {
        "accel": accel.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **runtime_versions(),
        "triton": importlib.metadata.version(triton[0]) if triton else None,
        "ipex": ipex_support.installed_version(),
    }


def versions_line() -> str:
    return ", ".join(f"{name} {version}" for name, version in versions().items() if version)


def _device(accelerator: accel.Accelerator, index: int) -> dict[str, Any]:
    described = describe(accelerator.device(index))
    try:
        memory = accelerator.total_memory(index)
    except NotImplementedError:
        memory = None
    own = {"device": accelerator.device_name(index), "name": accelerator.product_name(index)}
    return dataclasses.asdict(described) | own | {"memory": memory, "fp8": described.fp8}


def _devices(accelerator: accel.Accelerator) -> list[dict[str, Any]]:
    plugin = vendor_plugin(accelerator.name)
    with plugin.blamed("describing its devices") if plugin else contextlib.nullcontext():
        return [_device(accelerator, index) for index in range(accelerator.device_count())]


def _op(plugin: Plugin, device: Device) -> dict[str, Any]:
    kind = plugin.load()
    with plugin.blamed("backends"):
        builder = kind(device)
        backends = {name: list(map(str, why)) for name, why in builder.backends().items()}
        is_compatible = bool(builder.is_compatible())
    for hook in () if plugin.is_built_in else ("create", "jobs", "checks"):
        with plugin.blamed(hook):
            getattr(builder, hook)()
    return {
        "builder": plugin.class_name,
        "distribution": plugin.distribution,
        "compatible": is_compatible,
        "build_ahead": bool(kind._build_flag()),
        "backends": {name: {"available": not x, "reasons": x} for name, x in backends.items()},
    }


def gather() -> dict[str, Any]:
    faults: dict[Plugin, str] = {}

    @contextlib.contextmanager
    def noting_faults() -> Iterator[None]:
        try:
            yield
        except PluginError as error:
            faults[error.plugin] = error.fault

    for plugin in ACCELERATORS.plugins:
        with noting_faults():
            count_devices(plugin)
    name, reason = detect()
    devices, described, ops = [], Device(name, name), {}
    with noting_faults():
        accelerator = accel.get_accelerator()
        devices, described = _devices(accelerator), describe(accelerator.device())
    for plugin in OP_BUILDERS.plugins:
        with noting_faults():
            ops[plugin.name] = _op(plugin, described)
    plugins = [
        {
            "name": plugin.name,
            "group": plugin.group.name,
            "distribution": plugin.distribution,
            "target": plugin.target,
            "error": faults.get(plugin),
        }
        for plugin in ACCELERATORS.plugins + OP_BUILDERS.plugins
        if not plugin.is_built_in
    ]
    return {
        "accelerator": name,
        "reason": reason,
        "devices": devices,
        "versions": versions(),
        "forced_backend": env.backend(),
        "strict": env.strict(),
        "tuning_dir": str(env.tuning_dir()),
        "ops": ops,
        "plugins": plugins,
    }


def run(arguments: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # A plug-in may print a banner.
        report = gather()
    if arguments.json:
        print(json.dumps(report, indent=2))
        return 0
    lines = [("accelerator", f"{report['accelerator']} ({report['reason']})")]
    for device in report["devices"]:
        size = "" if device["memory"] is None else f", {device['memory'] / 2**30:.0f} GiB"
        lines.append((device["device"], f"{device['name']}, {device['arch']}{size}"))
    lines += [("versions", versions_line()), ("user's tables", report["tuning_dir"])]
    if report["forced_backend"]:
        lines.append(("forced backend", report["forced_backend"]))
    for name, op in report["ops"].items():
        when = "on load" if op["build_ahead"] else "on first use"
        lines.append((name, f"{op['builder']}, compiled {when}"))
        for backend, state in op["backends"].items():
            lines.append((f"  {backend}", "; ".join(state["reasons"]) or "available"))
    for plugin in report["plugins"]:
        state = f"BROKEN: {plugin['error']}" if plugin["error"] else plugin["target"]
        lines.append(("plug-in", f"{plugin['name']} of {plugin['distribution']}, {state}"))
    print("\n".join(f"{label:<15} {text}" for label, text in lines))
    return 0
