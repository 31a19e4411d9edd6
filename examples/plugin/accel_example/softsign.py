"""The op `x / (1 + |x|)`, and its builder."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import accel

TOLERANCES = {torch.float16: 1e-3, torch.float32: 1e-6}


class SoftsignOp:
    def __init__(self, choose_backend: Callable[[str | None], str]) -> None:
        self._choose_backend = choose_backend

    def softsign(self, x: Tensor, *, backend: str | None = None) -> Tensor:
        """Inference only. `x` must be on the device that the op was loaded for."""
        if x.dtype not in TOLERANCES or x.requires_grad:
            raise ValueError("x: expected float16 or float32 that requires no gradient")
        if self._choose_backend(backend) == "reference":
            return x / (1 + x.abs())
        from . import softsign_kernel  # Imported late, so that the op loads without Triton.

        return softsign_kernel.launch(x)


def _compile(dtype: torch.dtype, device: accel.Device) -> Any:
    from . import softsign_kernel

    return softsign_kernel.compile_for(dtype, device)


class SoftsignBuilder(accel.OpBuilder):
    NAME = "softsign"

    def create(self) -> SoftsignOp:
        return SoftsignOp(self.choose_backend)

    def backends(self) -> dict[str, list[str]]:
        return {"triton": self.why_no_triton(), "reference": []}

    def jobs(self) -> list[accel.Job]:
        return [accel.Job(f"softsign, {x}", functools.partial(_compile, x)) for x in TOLERANCES]

    def checks(self) -> list[accel.Check]:
        return [
            accel.Check(str(dtype), tolerance, functools.partial(self._error, dtype))
            for dtype, tolerance in TOLERANCES.items()
        ]

    def _error(self, dtype: torch.dtype, backend: str, device: torch.device) -> float:
        x = torch.randn(3, 500, dtype=dtype)
        expected = torch.nn.functional.softsign(x.double())
        result = self.load().softsign(x.to(device), backend=backend).cpu()
        return float((result - expected).norm() / expected.norm())
