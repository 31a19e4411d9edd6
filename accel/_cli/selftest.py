"""Check every backend of a device against the reference, and print a table for a bug report."""

import argparse

import torch

import accel
from accel._platform.device import Device, describe
from accel._platform.plugins import Plugin, PluginError
from accel.kernels.runtime.failures import root_cause
from accel.op_builder.common.hooks import Check
from accel.op_builder.registry import OP_BUILDERS, find_plugin
from . import flags
from .report import versions_line


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", help="default: all")
    flags.add_device(parser)


def _outcome(check: Check, backend: str, device: torch.device) -> tuple[str, str]:
    """The verdict, with the relative error or the cause of the failure."""
    torch.manual_seed(0)
    try:
        error = float(check.error(backend, device))
    except (Exception, SystemExit) as failure:  # Every kind of failure belongs in the table.
        # Refusing a call is allowed. Accepting it and then failing to build (a __cause__) is not.
        is_refusal = isinstance(failure, accel.BackendError) and failure.__cause__ is None
        return "not run" if is_refusal else "FAILED", root_cause(failure).strip()
    return "ok" if error <= check.tolerance else "FAILED", f"{error:.1e}"


def _table(plugin: Plugin, device: Device, torch_device: torch.device) -> list[str]:
    """Prints one op's table, and returns its verdicts."""
    kind = plugin.load()
    with plugin.blamed("listing its checks"):
        builder = kind(device)
        reasons = {name: "; ".join(why) for name, why in builder.backends().items()}
        rows = [(f"{check.label} | {check.tolerance:.0e}", check) for check in builder.checks()]
    backends = [name for name in reasons if not reasons[name]]
    print(f"\n| {plugin.name}: relative error | limit | {' | '.join(backends)} |")
    print("|---" * (len(backends) + 2) + "|")
    verdicts = []
    for heading, check in rows:
        outcomes = [_outcome(check, backend, torch_device) for backend in backends]
        verdicts += [verdict for verdict, _ in outcomes]
        cells = " | ".join(f"{verdict} {detail}" for verdict, detail in outcomes)
        print(f"| {heading} | {cells} |", flush=True)
    print()
    for name in reasons:
        if reasons[name]:
            print(f"{name} was not run: {reasons[name]}")
    return verdicts


def run(arguments: argparse.Namespace) -> int:
    plugins = [find_plugin(name) for name in arguments.ops] or OP_BUILDERS.plugins
    torch_device = flags.device(arguments)
    device = describe(torch_device)
    name = accel.get_accelerator(torch_device).product_name()
    print(f"{name} ({device.arch})\n{versions_line()}")
    verdicts = []
    for plugin in plugins:
        try:
            verdicts += _table(plugin, device, torch_device)
        except PluginError as error:
            if arguments.ops:
                raise
            print(f"{plugin.name} was not run: {error}")
    print(f"{verdicts.count('ok')} passed, {verdicts.count('FAILED')} failed")
    return int("FAILED" in verdicts)
