"""Finds the fastest setting that is also right, for one class of block-scaled product."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch

import accel
from accel._cli.search import Race
from accel._device import Device
from accel._product import Product, ProductSpec, as_product
from accel._timing import copies_for_cold_cache, device_microseconds
from accel._tuning.config import Config
from accel.op_builder import matmul_routes
from accel.op_builder.splitk_checks import TOLERANCE, relative_error

_LAST_CLASS, _ITS_ROWS = 512, 2048  # It also stands for more.


def _product(spec: ProductSpec, x: torch.Tensor) -> Product:
    w = accel.quantize_mx(x.new_empty(spec.n, spec.k).normal_(), spec.w_format)
    return as_product(x if spec.x_format is None else accel.quantize_mx(x, spec.x_format), w)


class MatmulSearch(Race):
    def __init__(self, spec: ProductSpec, facts: Device, device: torch.device) -> None:
        super().__init__(facts, device)
        self._spec = replace(spec, rows=(_ITS_ROWS,)) if spec.m == _LAST_CLASS else spec
        x = torch.randn(self._spec.m, spec.k, dtype=spec.dtype, device=device)
        first = _product(spec, x)
        others = range(1, copies_for_cold_cache(first.w.nbytes))
        self._calls = [first, *(_product(spec, x) for _ in others)]
        exact = first._replace(out_dtype=torch.float32, backend="reference")
        self._expected = matmul_routes.find_route(exact).forward(exact)

    def launches(self, compiled: Config) -> list[Config]:
        may_split = self._spec.m <= 128 and not dict(compiled.options).get("dequantize")
        counts = (1, 2, 3, 4, 6, 8) if may_split else (1,)
        return [replace(compiled, programs_per_unit=n) for n in counts]

    def microseconds(self, config: Config, repeats: int) -> float | None:
        launch = matmul_routes.fitted(self._spec, self._facts, config, self._device)
        if launch.config != config or launch.kernel.spills(self._device):
            return None
        run = matmul_routes.kernel_route(self._spec, self._facts, config, self._device).forward
        if not relative_error(run(self._calls[0]), self._expected) <= TOLERANCE[self._spec.dtype]:
            self.wrong.append(config)
            return None
        calls = [functools.partial(run, call) for call in self._calls]
        return device_microseconds(calls, self._device, repeats)
