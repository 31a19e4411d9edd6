"""Lowers a call to a variant of one FlashAttention kernel and its arguments."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from accel._calls.attention import RANKS, SCORE_TERMS, TENSOR_MASKS, AttentionCall, AttentionSpec
from accel._platform.device import Device
from accel._tuning.config import WHOLE_HEAD, Config
from ..attention import lowering
from ..attention.arguments import (
    DERIVATIVES,
    WHOLE_CALL,
    DerivativeStrides,
    Extras,
    Part,
    row_copies,
)
from ..fallback.dropout import threshold
from ..runtime.kernel import CAN_LEND_SCRATCH, Constant, Kernel, Pointer, Runtime
from ..runtime.layout import element_layout
from ..runtime.operands import (
    Layouts,
    compiler_options,
    for_short_sums,
    has_wide_strides,
    operands_of,
)
from ..runtime.sizes import cdiv
from .arguments import FlashGrid, FlashPointers, FlashVariant
from .backward import flash_backward_kv, flash_backward_q
from .forward import flash_forward
from .jvp import flash_jvp

_FUNCTIONS = flash_forward, flash_jvp, flash_backward_q, flash_backward_kv
_KERNELS = {function.fn.__name__: function for function in _FUNCTIONS}
_HEAD_DERIVATIVES = [name for name in DERIVATIVES if name != "d_bias"]
_UNSTRIDED = FlashPointers._fields[len(DerivativeStrides._fields) :]
_RANKS = RANKS | {"d_bias": RANKS["bias"]}
_ALIGNMENTS = {"out": 16, "row_terms": 8}


def _can_describe(name: str, spec: AttentionSpec, layouts: Layouts, rows: int) -> bool:
    """Whether tensor descriptors can read the loop's tiles: each must be an aligned box."""
    if name == "flash_backward_kv":
        names, is_box = ("q", "d_out"), rows % spec.group == 0
    else:
        names, is_box = ("k", "v"), not spec.page_size
    return is_box and all(layouts[x].alignment == 16 and layouts[x].strides[1] for x in names)


class Flash:
    """The kernel `name` for every call with the layouts and options of `call` and `extras`."""

    def __init__(
        self,
        name: str,
        call: AttentionCall,
        spec: AttentionSpec,
        extras: Extras,
        device: Device,
        config: Config,
        part: Part = WHOLE_CALL,
    ) -> None:
        self._torch_device = call.q.device
        tensors = lowering.inputs_of(call) | {name: extras.get(name) for name in DERIVATIVES}
        given = {x: element_layout(t) for x in _HEAD_DERIVATIVES if (t := tensors[x]) is not None}
        layouts = {**lowering.layouts_of(call, spec), **given}

        rows = max(1, config.block_m // row_copies(spec))
        whole = replace(config, block_k=WHOLE_HEAD)
        tiles = lowering.tiles_of(call, spec, layouts, rows, whole, device)
        shortest = min(lowering.shortest_sum(tiles), tiles.block_m, tiles.v.block)
        self.config = config = for_short_sums(config, shortest)
        is_plain = tiles.k.is_plain and tiles.v.is_plain
        vectors: dict[str, Any] = {
            f"{x}_vector": given[x].vector if x in given else 1 for x in _HEAD_DERIVATIVES
        }
        may_describe = CAN_LEND_SCRATCH and config.has("descriptors") and is_plain
        variant = FlashVariant(
            **vars(tiles) | vectors,
            has_inner=not spec.uses(*TENSOR_MASKS),
            defers_scale=is_plain and spec.scale > 0 and not spec.uses(*SCORE_TERMS),
            interleaves=bool(spec.page_size)
            and is_plain
            and not spec.uses(*TENSOR_MASKS, "dropout_p"),
            descriptors=may_describe and _can_describe(name, spec, layouts, rows),
        )

        if name == "flash_backward_kv":
            is_packed, count = spec.packed_k, cdiv(spec.slots, config.block_n)
        else:
            is_packed, count = spec.packed_q, cdiv(spec.queries * spec.group, rows)
        count += is_packed * (spec.batch + 2)
        self.programs = count * spec.kv_heads * (1 if is_packed else spec.batch)
        if call.q.numel() == 0:
            self.programs = 0

        operands = operands_of(tensors, layouts, _RANKS, has_wide_strides(tensors))
        for field in _UNSTRIDED:
            tensor, alignment = extras.get(field), _ALIGNMENTS.get(field, 0)
            operands.pointers[field] = None if tensor is None else Pointer(tensor.dtype, alignment)
        terms = lowering.terms_of(call, spec, part)
        signature = (
            FlashPointers(**operands.pointers),
            DerivativeStrides(**operands.stride_types),
            lowering.SIZE_TYPES,
            lowering.scalar_types(terms),
            FlashGrid("i32", "i32", "fp32"),
            Constant(variant),
        )
        self.kernel = Kernel(_KERNELS[name], signature, compiler_options(config, device))
        self._scalars = (
            DerivativeStrides(**operands.strides),
            lowering.sizes_of(spec),
            terms,
            FlashGrid(count, threshold(call.dropout_p), 1 / (1 - float(call.dropout_p))),
            variant,
        )

    def bind(self) -> Callable[[AttentionCall, Extras], None]:
        """The function to run on each call. It holds no reference to the caller's tensors."""
        launch = self.kernel.bind(self._torch_device, self.programs, *self._scalars)
        runtime, fields = Runtime(self._torch_device), (*DERIVATIVES, *_UNSTRIDED)

        def run(call: AttentionCall, extras: Extras) -> None:
            launch(runtime.current_stream(), (*call.tensors, *map(extras.get, fields)))

        return runtime.guarded(run)
