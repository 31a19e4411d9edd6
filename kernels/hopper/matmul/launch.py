"""Lowers a matmul to a variant of the Hopper kernel and its arguments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from accel._calls.matmul import MatmulSpec
from accel._common.records import changed
from accel._platform.device import Device, capabilities
from accel._tuning.config import Config
from accel._tuning.model import wgmma_stages
from ...common.gluon import swizzled
from ...matmul.kernel import MatmulPointers, MatmulSizes
from ...matmul.launch import Matmul, row_tiles
from ...runtime.kernel import Constant, Kernel, Launch
from ...runtime.sizes import cdiv
from .kernel import PRODUCER_REGISTERS, hopper_matmul
from .work import CODES_PER_WORD, CONSUMER_ROWS, HopperMatmulVariant

_WARPS = 8  # Two consumers, each a warp group.
_TILES = (64, 256), (128, 128), (128, 256)  # As (block_n, block_k).
_UNIT_REGISTERS = 512  # What the threads at one place in all of an SM's warp groups share.
_MOST_ROWS_FOR_NARROW = 64  # Halving `block_n` doubles the reads of x, so x must be small.
_FP32_RESULT_BYTES = 28 << 10  # The extra shared memory in which to transpose an fp32 result.
_ELEMENTS = {torch.bfloat16: (gl.bfloat16, "bf16"), torch.uint32: (gl.uint32, "u32")}


def _descriptor(shape: Sequence[int], box: list[int], dtype: torch.dtype) -> tuple[Any, str]:
    """A TMA descriptor that lacks only its base, and its type in a kernel's signature."""
    element, name = _ELEMENTS[dtype]
    base = torch.empty(shape, dtype=dtype, device="meta")
    layout = swizzled(box[-1], element, len(box))
    return TensorDescriptor.from_tensor(base, box, layout), f"tensordesc<{name}{box},{layout!r}>"


def _narrowed(spec: MatmulSpec, device: Device, config: Config) -> Config:
    """Halves `block_n` if half the SMs would be idle. That costs less than splitting K."""
    tiles = row_tiles(spec, config) * cdiv(spec.n, config.block_n)
    is_idle = 2 * tiles <= device.compute_units and config.block_m <= _MOST_ROWS_FOR_NARROW
    return replace(config, block_n=64) if is_idle and (64, config.block_k) in _TILES else config


class HopperMatmul(Matmul):
    """`Matmul` for MXFP4 by bf16, with a setting that `can_serve` accepts."""

    _COUNTERS_PER_TILE = 2  # Each consumer merges its own half.

    @staticmethod
    def can_serve(device: Device, config: Config) -> bool:
        has_tiles = (config.block_n, config.block_k) in _TILES and config.block_m <= 256
        has_warps = config.num_warps == _WARPS and "maxnreg" not in dict(config.options)
        # The ring needs two slots, as a consumer starts on the next before it frees its own.
        has_ring = 2 <= config.num_stages <= wgmma_stages(device, config, programs=1)
        return capabilities(device).has_wgmma and has_tiles and has_warps and has_ring

    def __init__(self, spec: MatmulSpec, device: Device, config: Config) -> None:
        tiles = _narrowed(spec, device, config)
        # K is split only until each SM has one program, as further splits cost more than they gain.
        super().__init__(spec, device, replace(tiles, programs_per_unit=1))
        self.config = config
        if spec.out_dtype == torch.float32:
            device = replace(device, shared_memory=device.shared_memory - _FP32_RESULT_BYTES)
        stages = max(2, min(config.num_stages, wgmma_stages(device, tiles, programs=1)))
        has_room = stages <= wgmma_stages(device, tiles, programs=2)
        programs = min(config.programs_per_unit, 2 if has_room else 1)
        mean = _UNIT_REGISTERS // (3 * programs) // 8 * 8
        self._variant = HopperMatmulVariant(
            **vars(self._variant),
            stages=stages,
            shares_rows=tiles.block_n == CONSUMER_ROWS.value,
            registers=(3 * mean - PRODUCER_REGISTERS.value) // 2 // 8 * 8,
        )
        m, n, k, per_word = tiles.block_m, tiles.block_n, tiles.block_k, CODES_PER_WORD.value
        words = max(spec.experts, 1), spec.n, spec.k // per_word
        self._x, x_type = _descriptor((spec.m, spec.k), [m, k], spec.dtype)
        self._w, w_type = _descriptor(words, [1, n, k // per_word], torch.uint32)
        signature = *self.kernel.signature[:2], "i32", Constant(self._variant), x_type, w_type
        options = dict(self.kernel.options) | {"num_warps": _WARPS // 2, "maxnreg": mean}
        self.kernel = Kernel(hopper_matmul, signature, tuple(options.items()))
        self._resident = device.compute_units * config.programs_per_unit

    def _launch(self, device: torch.device, sizes: MatmulSizes) -> Launch:
        total, x, w = self._tiles * self.splits, self._x, self._w
        run = self.kernel.bind(device, min(total, self._resident), sizes, total, self._variant)

        def launch(stream: int, tensors: Sequence[Any]) -> None:
            given = MatmulPointers._make(tensors)
            run(stream, tensors, changed(x, base=given.x), changed(w, base=given.w))

        return launch
