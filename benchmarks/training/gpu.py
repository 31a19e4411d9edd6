"""Packed training, the JVP and a gradient penalty on a GPU: python -m benchmarks.training.gpu."""

import argparse
from dataclasses import replace
from functools import partial

import torch
from torch.nn.attention import SDPBackend

from ..prefill import ERROR_LIMIT, Case, milliseconds, ours, peak_mib, sdpa
from .passes import check, dual, forward, gradients, header, line, penalty


def _label(case: Case) -> str:
    heads = f"{case.heads}/{case.kv_heads}" if case.kv_heads else case.heads
    return f"{case.batch}x{heads}x{case.length}x{case.dim}{'_causal' * case.causal}"


def _packed() -> None:
    header("forward and backward", "cuDNN, dense", "accel, packed", "against cuDNN")
    case = Case(4, 32, 4096, 128, True, kv_heads=8)
    offsets = tuple(range(0, case.batch * case.length + 1, case.length))
    leaves, (upstream, *_) = case.leaves(), case.tensors()
    contenders = {
        "cudnn": sdpa(case, SDPBackend.CUDNN_ATTENTION),
        "accel": ours(replace(case, offsets=offsets), None),
    }
    ms = milliseconds({k: partial(gradients, f, leaves, upstream) for k, f in contenders.items()})
    line(_label(case), *(f"{x:.3f}" for x in ms.values()), f"{ms['cudnn'] / ms['accel']:.2f}x")


def _jvp_row(case: Case) -> None:
    primals, tangents = case.tensors(), case.tensors()
    both = partial(dual, ours(case, None), primals, tangents)
    exact = dual(sdpa(case, SDPBackend.MATH), primals, tangents)
    check("accel", both(), exact, ERROR_LIMIT)
    plain = partial(forward, sdpa(case, SDPBackend.CUDNN_ATTENTION), primals)
    ms = milliseconds({"cudnn": plain, "accel": lambda: both()[:1]})
    line(_label(case), *(f"{x:.3f}" for x in ms.values()), f"{ms['accel'] / ms['cudnn']:.2f}")


def _jvp() -> None:
    header("JVP", "cuDNN, forward only", "accel", "in cuDNN's forward passes")
    for causal in (False, True):
        _jvp_row(Case(2, 16, 4096, 128, causal))


def _penalty_row(case: Case, beside_math: bool) -> None:
    leaves = case.leaves()
    contenders = {"math": sdpa(case, SDPBackend.MATH)} if beside_math else {}
    contenders["accel"] = ours(case, None)
    thunks = {key: partial(penalty, f, leaves) for key, f in contenders.items()}
    ms, inputs = (
        milliseconds(thunks, turns=9 if beside_math else 1),
        sum(x.nbytes for x in leaves) >> 20,
    )
    cells = {key: f"{ms[key]:.1f} ({inputs + peak_mib(thunks[key])} MiB)" for key in thunks}
    ratio = f"{ms['math'] / ms['accel']:.2f}x" if beside_math else ""
    line(_label(case), cells.get("math", ""), cells["accel"], ratio)


def _penalty() -> None:
    header("gradient penalty (peak memory, with the inputs)", "math SDPA", "accel", "against it")
    for causal in (False, True):
        _penalty_row(Case(1, 16, 4096, 64, causal), beside_math=True)
        _penalty_row(Case(1, 16, 16384, 64, causal), beside_math=False)


_TABLES = {"packed": _packed, "jvp": _jvp, "penalty": _penalty}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=list(_TABLES))
    chosen = parser.parse_args().tables
    print(torch.cuda.get_device_name(), "milliseconds")
    for name in chosen:
        _TABLES[name]()


if __name__ == "__main__":
    main()
