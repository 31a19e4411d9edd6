"""Lowers a call to one derivative kernel, and to the schedule that runs before it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from accel._calls.attention import RANKS, AttentionCall, AttentionSpec
from accel._platform.device import Device
from accel._tuning.config import Config
from ...attention import lowering
from ...attention.arguments import DERIVATIVES, WHOLE_CALL, DerivativeStrides, Extras
from ...runtime.kernel import Constant, Kernel, Pointer, Runtime
from ...runtime.layout import element_layout
from ...runtime.operands import has_wide_strides, operands_of
from .. import schedule
from ..launch import OPTIONS, forward_variant, grid_of, schedule_size
from .backward_kv import hopper_backward_kv
from .backward_q import hopper_backward_q
from .jvp import hopper_jvp
from .parts import RESULTS, DerivativePointers, DerivativeVariant


class Buffers(NamedTuple):
    """How a kernel divides shared memory: the rows of a streamed tile, and each ring's slots."""

    block_n: int
    q_stages: int
    k_stages: int
    stages: int


_FUNCTIONS = {
    "flash_backward_q": hopper_backward_q,
    "flash_backward_kv": hopper_backward_kv,
    "flash_jvp": hopper_jvp,
}
# By the head's padded size. A tile is as long as the consumers' registers allow.
BUFFERS = {
    "flash_backward_q": {64: Buffers(128, 4, 4, 4), 128: Buffers(128, 2, 3, 2)},
    "flash_backward_kv": {64: Buffers(64, 4, 0, 4), 128: Buffers(64, 4, 0, 3)},
    "flash_jvp": {64: Buffers(64, 4, 4, 4), 128: Buffers(64, 2, 2, 3)},
}


class Derivative:
    """The kernel `name` for every call with the layouts and options of `call` and `extras`."""

    def __init__(
        self, name: str, call: AttentionCall, spec: AttentionSpec, extras: Extras, device: Device
    ) -> None:
        given = {x: extras.get(x) for x in DERIVATIVES}
        layouts = {x: element_layout(t) for x, t in given.items() if t is not None}
        layouts |= lowering.layouts_of(call, spec)
        forward = forward_variant(call, spec, layouts, device, WHOLE_CALL)
        function, own = _FUNCTIONS[name], BUFFERS[name][forward.k.block]
        variant = replace(
            DerivativeVariant(**vars(forward)),
            **own._asdict(),
            page_run=math.gcd(spec.page_size, own.block_n),
            out_width=0,
            owns_keys=function is hopper_backward_kv,
        )
        self.config = Config(variant.rows, variant.block_n, 8, variant.stages, 1)

        tensors, terms = lowering.inputs_of(call) | given, lowering.terms_of(call, spec, WHOLE_CALL)
        operands = operands_of(tensors, layouts, RANKS, has_wide_strides(tensors))
        for field in RESULTS:
            tensor = extras.get(field)
            alignment = 16 * (field == "out")
            operands.pointers[field] = None if tensor is None else Pointer(tensor.dtype, alignment)
        self._grid, self._torch_device = grid_of(call, spec, device), call.q.device
        signature = (
            DerivativePointers(**operands.pointers, schedule=Pointer(torch.int32), partials=None),
            DerivativeStrides(**operands.stride_types),
            lowering.SIZE_TYPES,
            lowering.scalar_types(terms),
            lowering.scalar_types(self._grid),
            Constant(variant),
        )
        self.kernel = Kernel(function, signature, OPTIONS)
        self.schedule = Kernel(schedule.hopper_schedule, signature, OPTIONS)
        strides = DerivativeStrides(**operands.strides)
        self._scalars = strides, lowering.sizes_of(spec), terms, self._grid, variant

    def bind(self) -> Callable[[AttentionCall, Extras], None]:
        """The function to run on each call. It holds no reference to the caller's tensors."""
        device, runtime = self._torch_device, Runtime(self._torch_device)
        grids = (self.schedule, 1), (self.kernel, self._grid.programs)
        launches = [kernel.bind(device, programs, *self._scalars) for kernel, programs in grids]
        new_schedule = runtime.allocator((schedule_size(self._grid),), torch.int32)
        fields = *DERIVATIVES, *RESULTS

        def run(call: AttentionCall, extras: Extras) -> None:
            tensors = *call.tensors, *map(extras.get, fields), new_schedule(), None
            stream = runtime.current_stream()
            for launch in launches:
                launch(stream, tensors)

        return runtime.guarded(run)
