"""Lowers a matmul to a variant of the Hopper kernel and its arguments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from accel._calls.matmul import MatmulSpec
from accel._common.records import changed
from accel._platform.device import Device
from accel._quant.formats import FORMATS, MX_FORMATS
from accel._tuning.config import Config
from ...common.gluon import swizzled
from ...matmul.kernel import MatmulPointers, MatmulSizes
from ...matmul.launch import Matmul
from ...runtime.kernel import Constant, Kernel, Launch
from .kernel import PRODUCER_REGISTERS, hopper_matmul
from .work import CODES_PER_WORD, CONSUMER_ROWS, HopperMatmulVariant

_WARPS = 8  # Two consumers, each a warp group.
_TILES = (64, 256), (128, 128), (128, 256)  # As (block_n, block_k).
_UNIT_REGISTERS = 512  # What the threads at one place in all of an SM's warp groups share.
_MOST_ROWS_FOR_TWO = 64  # Up to this many rows, an SM's registers hold two programs.
_ELEMENTS = {torch.bfloat16: (gl.bfloat16, "bf16"), torch.uint32: (gl.uint32, "u32")}


def can_serve(spec: MatmulSpec, config: Config) -> bool:
    codes = FORMATS[MX_FORMATS[spec.w_format]].float_name
    has_operands = (codes, spec.x_format, spec.dtype) == ("e2m1", None, torch.bfloat16)
    has_tiles = (config.block_n, config.block_k) in _TILES
    # The ring needs two slots, as a consumer starts on the next before it frees its own.
    has_shape = config.num_warps == _WARPS and config.block_m <= 256 and config.num_stages > 1
    is_capped, is_empty = "maxnreg" in dict(config.options), 0 in (spec.m, spec.n, spec.k)
    return has_operands and has_tiles and has_shape and not (is_capped or is_empty)


def _slot_bytes(config: Config) -> int:
    """x in bf16, the codes, and a word for each scale."""
    return config.block_k * (2 * config.block_m + config.block_n // 2 + config.block_n // 8)


def _descriptor(shape: Sequence[int], box: list[int], dtype: torch.dtype) -> tuple[Any, str]:
    """A TMA descriptor that lacks only its base, and its type in a kernel's signature."""
    element, name = _ELEMENTS[dtype]
    base = torch.empty(shape, dtype=dtype, device="meta")
    layout = swizzled(box[-1], element, len(box))
    return TensorDescriptor.from_tensor(base, box, layout), f"tensordesc<{name}{box},{layout!r}>"


class HopperMatmul(Matmul):
    """`Matmul` for a call and a setting that `can_serve` accepts."""

    _COUNTERS_PER_TILE = 2  # Each consumer merges its own half.

    def __init__(self, spec: MatmulSpec, device: Device, config: Config) -> None:
        super().__init__(spec, device, config)
        has_room = 2 * config.num_stages * _slot_bytes(config) <= device.shared_memory
        programs = 2 if has_room and config.block_m <= _MOST_ROWS_FOR_TWO else 1
        mean = _UNIT_REGISTERS // (3 * programs) // 8 * 8
        self._variant = HopperMatmulVariant(
            **vars(replace(self._variant, stages=config.num_stages)),
            shares_rows=config.block_n == CONSUMER_ROWS.value,
            registers=(3 * mean - PRODUCER_REGISTERS.value) // 2 // 8 * 8,
        )
        m, n, k, per_word = config.block_m, config.block_n, config.block_k, CODES_PER_WORD.value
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
