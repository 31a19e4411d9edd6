"""Check every backend of a device against the reference, and print a table for a bug report."""

from __future__ import annotations

import argparse

import torch

import accel
from accel._cli import flags
from accel._cli.report import versions_line
from accel._device import describe
from accel.kernels.failures import root_cause
from accel.op_builder.builder import Check
from accel.op_builder.registry import BUILDERS


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_device(parser)


def _outcome(check: Check, backend: str, device: torch.device) -> tuple[str, str]:
    """A verdict, and the error or the cause."""
    torch.manual_seed(0)
    try:
        error = check.error(backend, device)
    except Exception as failure:  # Whatever it is, it belongs in the table.
        # A backend may refuse a call. It may not take one on and then fail to build it.
        is_refusal = isinstance(failure, accel.BackendError) and failure.__cause__ is None
        return "not run" if is_refusal else "FAILED", root_cause(failure).strip()
    return "ok" if error <= check.tolerance else "FAILED", f"{error:.1e}"


def run(arguments: argparse.Namespace) -> int:
    device = flags.device(arguments)
    accelerator = accel.get_accelerator(device)
    print(f"{accelerator.product_name()} ({describe(device).arch})\n{versions_line()}")
    verdicts = []
    for kind in BUILDERS:
        builder = accelerator.create_op_builder(kind.NAME)
        reasons = builder.backends()
        backends = [name for name in reasons if not reasons[name]]
        print(f"\n| {kind.NAME}: relative error | limit | {' | '.join(backends)} |")
        print("|---" * (len(backends) + 2) + "|")
        for check in builder.checks():
            outcomes = [_outcome(check, backend, device) for backend in backends]
            verdicts += [verdict for verdict, _ in outcomes]
            cells = " | ".join(f"{verdict} {detail}" for verdict, detail in outcomes)
            print(f"| {check.label} | {check.tolerance:.0e} | {cells} |", flush=True)
        print()
        for name in reasons:
            if reasons[name]:
                print(f"{name} was not run: {'; '.join(reasons[name])}")
    print(f"{verdicts.count('ok')} passed, {verdicts.count('FAILED')} failed")
    return int("FAILED" in verdicts)
