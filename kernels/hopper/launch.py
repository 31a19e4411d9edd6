"""Lowers a call to the three Hopper launches: the schedule, the forward pass and the merge."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import triton.language as tl

from accel._calls.attention import RANKS, SCORE_TERMS, AttentionCall, AttentionSpec
from accel._platform.device import Device
from accel._quant.cache import data_of, format_of, normalised
from accel._tuning.config import Config
from ..attention import lowering
from ..attention.arguments import WHOLE_CALL, Extras, Part, Strides
from ..quant.decoders import bytes_to_fp16_ptx
from ..quant.storage import Storage, cache_layout
from ..runtime.kernel import Constant, Kernel, Pointer, Runtime
from ..runtime.operands import Layouts, has_wide_strides, operands_of
from ..runtime.sizes import cdiv, next_power_of_2
from . import schedule
from .arguments import WARPGROUP_ROWS, HopperGrid, HopperPointers, HopperVariant
from .kernel import hopper_forward
from .merge import hopper_merge

OPTIONS = ("num_warps", 4), ("launch_pdl", True)

_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_TILE_BYTES = 224 << 10  # Of shared memory. The rest holds barriers, pieces and scales.
_OUT_COLUMN_BYTES = 2 * 2 * WARPGROUP_ROWS  # Two consumers, and two bytes for each row.
_MOST_STAGES = 4
_MOST_SECTION_HEADS = 8
_MERGE_PROGRAMS_PER_UNIT = 4
_WAVES_WITHOUT_SPLITS = 2


class Hopper:
    """The kernels for every call with the layouts and options of `call` and `extras`."""

    def __init__(
        self,
        call: AttentionCall,
        spec: AttentionSpec,
        extras: Extras,
        device: Device,
        part: Part = WHOLE_CALL,
    ) -> None:
        layouts = dict(lowering.layouts_of(call, spec))
        for name, cache, encoding in ("k", call.k, spec.k_encoding), ("v", call.v, spec.v_encoding):
            layouts[name] = cache_layout(data_of(cache), encoding, in_words=False)
        self._torch_device, self._programs = call.q.device, device.compute_units
        self.variant = variant = forward_variant(call, spec, layouts, device, part)
        self.config = Config(variant.rows, variant.block_n, 8, variant.stages, 1)

        tensors, terms = lowering.inputs_of(call), lowering.terms_of(call, spec, part)
        operands = operands_of(tensors, layouts, RANKS, has_wide_strides(tensors))
        grid = grid_of(call, spec, device)
        self._integers = schedule_size(grid)
        self._floats = 2 * self._programs * variant.rows * variant.partial_size
        self._floats *= _may_split(spec, variant, part, self._programs)

        has_lse = call.return_lse or extras.get("lse") is not None
        pointers = HopperPointers(
            **operands.pointers,
            out=Pointer(spec.out_dtype, 16),
            lse=Pointer(torch.float32) if has_lse else None,
            schedule=Pointer(torch.int32),
            partials=Pointer(torch.float32, 16) if self._floats else None,
        )
        types = lowering.SIZE_TYPES, lowering.scalar_types(terms), lowering.scalar_types(grid)
        signature = pointers, Strides(**operands.stride_types), *types, Constant(variant)
        self.kernel = Kernel(hopper_forward, signature, OPTIONS)
        self.schedule = Kernel(schedule.hopper_schedule, signature, OPTIONS)
        self.merge = Kernel(hopper_merge, signature, OPTIONS) if self._floats else None
        self._scalars = Strides(**operands.strides), lowering.sizes_of(spec), terms, grid, variant

    @property
    def scratch_bytes(self) -> int:
        return 4 * (self._integers + self._floats)

    def bind(self) -> Callable[[AttentionCall, Extras], None]:
        """The function to run on each call. It holds no reference to the caller's tensors."""
        device, runtime = self._torch_device, Runtime(self._torch_device)
        grids = [(self.schedule, 1), (self.kernel, self._programs)]
        grids += [(self.merge, self._programs * _MERGE_PROGRAMS_PER_UNIT)] if self.merge else []
        launches = [kernel.bind(device, programs, *self._scalars) for kernel, programs in grids]
        new_schedule = runtime.allocator((self._integers,), torch.int32)
        new_partials = runtime.allocator((self._floats,), torch.float32) if self.merge else None

        def run(call: AttentionCall, extras: Extras) -> None:
            scratch = new_schedule(), new_partials and new_partials()
            tensors = *call.tensors, extras["out"], extras.get("lse"), *scratch
            stream = runtime.current_stream()
            for launch in launches:
                launch(stream, tensors)

        return runtime.guarded(run)


def grid_of(call: AttentionCall, spec: AttentionSpec, device: Device) -> HopperGrid:
    section = max(n for n in range(1, _MOST_SECTION_HEADS + 1) if spec.kv_heads % n == 0)
    k_outer = 1 if spec.packed_k else len(data_of(call.k))
    return HopperGrid(device.compute_units, spec.batch + 2 * spec.packed_q, section, k_outer)


def schedule_size(grid: HopperGrid) -> int:
    return int(schedule.HEADER + schedule.COLUMNS * grid.sequences)


def _may_split(spec: AttentionSpec, variant: HopperVariant, part: Part, programs: int) -> bool:
    """Whether the tiles of rows may be too few, or too unequal, to keep every program busy."""
    if part.prefix_queries or spec.max_keys > 2 * spec.max_queries or variant.v_in_k:
        return spec.max_keys > 4 * variant.block_n
    tokens = spec.queries * (1 if spec.packed_q else spec.batch)
    tiles = cdiv(tokens * spec.group, variant.rows) * spec.kv_heads
    return tiles < _WAVES_WITHOUT_SPLITS * programs and spec.max_keys > 4 * variant.block_n


def _padded(storage: Storage, has_tail: bool) -> Storage:
    """wgmma and TMA work in strips of 64 elements. A head just over a power of two gets a tail."""
    block = max(64, next_power_of_2(storage.dim))
    if has_tail and 128 < storage.dim <= block // 2 + 64:
        return replace(storage, block=block // 2, tail=64)
    return replace(storage, block=block, tail=0)


def forward_variant(
    call: AttentionCall, spec: AttentionSpec, layouts: Layouts, device: Device, part: Part
) -> HopperVariant:
    tiles = lowering.tiles_of(call, spec, layouts, 1, Config(1, 2, 4, 1, 1), device)
    k, v = _padded(tiles.k, tiles.k.is_plain), _padded(tiles.v, has_tail=False)
    is_latent = v.block > 256
    row_groups, block_n = 1 if is_latent else 2, 128 if max(k.block, v.block) <= 128 else 64

    heads = math.gcd(spec.group, WARPGROUP_ROWS)
    rows_are_boxes = heads in (spec.group, WARPGROUP_ROWS) and not part.prefix_queries

    # Shared memory goes first to Q and two tiles of K and of V, then to results, then to stages.
    q_bytes = 2 * WARPGROUP_ROWS * (k.block + k.tail)
    kv_bytes = 2 * block_n * (k.block + k.tail + (0 if is_latent else v.block))
    spare = _TILE_BYTES - row_groups * q_bytes - 2 * kv_bytes
    code_stages = 0 if k.is_plain else min(2, spare // (kv_bytes // 2))
    spare -= code_stages * kv_bytes // 2
    widths = (64, 128) if rows_are_boxes and spec.out_dtype == spec.dtype else ()
    out_width = max((n for n in widths if n <= min(v.block, spare // _OUT_COLUMN_BYTES)), default=0)
    spare -= out_width * _OUT_COLUMN_BYTES
    # Each slot of Q stays with one consumer, which would otherwise miss a phase of its barrier.
    extra_q = row_groups * (spare >= row_groups * q_bytes)
    spare -= extra_q * q_bytes
    stage_bytes = kv_bytes + 4 * block_n * (k.per_token or v.per_token)
    stages = min(_MOST_STAGES, 2 + spare // stage_bytes)

    k_ptx, v_ptx = (bytes_to_fp16_ptx(format_of(normalised(x))) for x in (call.k, call.v))
    rows = WARPGROUP_ROWS * row_groups
    tiles = replace(
        tiles, k=k, v=v, v_in_k=is_latent, rows=rows, block_m=rows, block_n=block_n,
        page_run=math.gcd(spec.page_size, block_n),
    )  # fmt: skip
    return HopperVariant(
        **vars(tiles),
        dtype=_DTYPES[spec.dtype],
        v_dtype=_DTYPES[spec.dtype] if v.is_plain or v.per_token else tl.float16,
        k_ptx=k_ptx,
        v_ptx=v_ptx,
        row_groups=row_groups,
        rows_are_boxes=rows_are_boxes,
        out_width=out_width,
        q_stages=row_groups + extra_q,
        stages=stages,
        code_stages=code_stages,
        defers_scale=spec.scale > 0 and not spec.uses(*SCORE_TERMS),
        hides_early_keys=spec.left is not None or spec.uses("kv_starts"),
        partial_size=v.block + 8,  # Rows stay aligned to a 32-byte sector.
        merge_rows=8,
        merge_splits=min(8, 1024 // v.block),
    )
