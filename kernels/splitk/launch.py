"""Lowers a call to a variant of the split-K kernel and its arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accel._calls.attention import (
    QUANTIZED,
    RAGGED_FEATURES,
    RANKS,
    TENSOR_COUNT,
    AttentionCall,
    AttentionSpec,
    Result,
)
from accel._common.records import changed
from accel._platform.device import Device, capabilities
from accel._tuning.config import MIN_TILE, Config
from ..attention import lowering
from ..attention.arguments import WHOLE_CALL, Extras, Part, Sizes, Strides, Tiles, row_copies
from ..common.sync import fences_of
from ..runtime import workspace
from ..runtime.kernel import TRITON_VERSION, Constant, Kernel, Pointer, Runtime
from ..runtime.layout import broadcast_strides, in_vectors
from ..runtime.operands import (
    Layouts,
    compiler_options,
    for_short_sums,
    has_wide_strides,
    operands_of,
)
from ..runtime.sizes import MAX_LENGTH, cdiv, next_power_of_2
from .arguments import SplitKPointers, SplitKVariant
from .grid import (
    NARROW_ROWS,
    can_be_narrow,
    choose_grid,
    min_share,
    min_split,
    paired_stages,
    wanted_rows,
)
from .kernel import splitk_attention

_NO_SCALES = None, None
_MERGE_FLOATS_PER_WARP = 2048

Run = Callable[[AttentionCall], Result]
_Ints = tuple[int, ...]


class SplitK:
    """The kernel and grid for every call with the layout and options of `call`."""

    def __init__(
        self,
        call: AttentionCall,
        spec: AttentionSpec,
        device: Device,
        config: Config,
        part: Part = WHOLE_CALL,
    ) -> None:
        layouts = lowering.layouts_of(call, spec)
        config = _adapted(config, spec, layouts, device)
        self.spec, self._torch_device = spec, call.q.device
        self._units, self._terms = device.compute_units, lowering.terms_of(call, spec, part)
        self._sizes, self._num_splits = lowering.sizes_of(spec), call.num_splits
        self.variant = _variant(call, spec, layouts, config, device, part)
        self.config = config = for_short_sums(config, lowering.shortest_sum(self.variant))
        self.grid = choose_grid(spec, call.num_splits, self.variant.rows, config, self._units)
        operands = operands_of(lowering.inputs_of(call), layouts, RANKS, self.variant.wide)
        self._strides = Strides(**operands.strides)
        pointers = SplitKPointers(
            **operands.pointers,
            out=Pointer(spec.out_dtype, 16),
            lse=Pointer(torch.float32) if call.return_lse else None,
            prefix_out=Pointer(torch.float32, 16) if part.suffix_queries else None,
            prefix_lse=Pointer(torch.float32) if part.suffix_queries else None,
            partials=Pointer(torch.float32, 16),
            arrivals=Pointer(torch.int32),
        )
        signature = (
            pointers,
            Strides(**operands.stride_types),
            lowering.SIZE_TYPES,
            lowering.scalar_types(self._terms),
            lowering.scalar_types(self.grid),
            Constant(self.variant),
        )
        options = compiler_options(config, device, awaits_grid=self.variant.overlap_launch)
        self.kernel = Kernel(splitk_attention, signature, options)
        is_aligned = min(layouts["k"].vector, layouts["v"].vector) > 1
        is_usual = self.variant.one_tile and not (self.variant.wide or self.variant.v_in_k)
        is_dense = not spec.uses(QUANTIZED, "block_table", "cu_seqlens_k")
        self.can_grow = is_aligned and is_usual and is_dense

    @property
    def scratch_floats(self) -> int:
        spec, (workers, splits, _) = self.spec, self.grid
        sharers = spec.batch * splits if self.variant.shares_splits else workers
        may_share = workers > 1 and splits != 1
        return 2 * sharers * spec.kv_heads * self.variant.partial_size * may_share

    def bind(self) -> Run:
        """The function to run on each call. It holds no reference to the caller's tensors."""
        return functools.partial(self._call_path(), self._scalars(self._strides, self._sizes))

    def bind_part(self) -> Callable[[AttentionCall, Extras], None]:
        """`bind` for one of several launches, which writes into the results that it is given."""
        device, floats = self._torch_device, self.scratch_floats
        scalars, runtime = self._scalars(self._strides, self._sizes), Runtime(device)
        launch = self.kernel.bind(device, self._programs, *scalars)
        counters, names = (
            floats // self.variant.partial_size,
            ("out", "lse", "prefix_out", "prefix_lse"),
        )

        def run(call: AttentionCall, extras: Extras) -> None:
            stream = runtime.current_stream()
            scratch = workspace.find(device, stream, runtime.is_capturing(), floats, counters)
            results = map(extras.get, names)
            launch(stream, (*call.tensors, *results, scratch.partials, scratch.arrivals))

        return runtime.guarded(run)

    @property
    def _programs(self) -> int:
        return self.grid.workers * self.spec.kv_heads if math.prod(self.spec.out_shape) else 0

    def with_key_tiles(self, key_tiles: int) -> SplitK:
        """The same kernel, with the grid for `key_tiles` tiles of keys. Requires `can_grow`."""
        keys = key_tiles * self.config.block_n
        spec = changed(self.spec, slots=keys, max_keys=keys)
        grid = choose_grid(spec, self._num_splits, self.variant.rows, self.config, self._units)
        return changed(self, spec=spec, grid=grid)

    def binder(self) -> Callable[..., Run | None]:
        """Makes a `bind` for any cache on this grid, which gives None if unaligned or too large."""
        run, vector = self._call_path(), 16 // self.spec.dtype.itemsize
        most_keys = MAX_LENGTH // (self.spec.batch + 2)

        def bind(keys: int, k: _Ints, v: _Ints, bias: tuple[_Ints, _Ints] | None) -> Run | None:
            k_steps, v_steps = in_vectors(k, vector), in_vectors(v, vector)
            bias_steps = bias and broadcast_strides(*bias, 4)
            is_wide = not 0 < keys < most_keys or (bias_steps and max(bias_steps) >= 1 << 31)
            if k_steps is None or v_steps is None or is_wide:
                return None
            strides = self._strides._replace(k=k_steps, v=v_steps, bias=bias_steps)
            sizes = self._sizes._replace(slots=keys, max_keys=keys)
            return functools.partial(run, self._scalars(strides, sizes))

        return bind

    def _scalars(self, strides: Strides, sizes: Sizes) -> tuple[Any, ...]:
        """The kernel's arguments after its pointers, as plain tuples."""
        return tuple(strides), tuple(sizes), tuple(self._terms), tuple(self.grid), self.variant

    def _call_path(self) -> Callable[..., Result]:
        spec, device, floats = self.spec, self._torch_device, self.scratch_floats
        counters, return_lse = floats // self.variant.partial_size, spec.uses("return_lse")
        launch, runtime = self.kernel.bind(device, self._programs), Runtime(device)
        new_out = runtime.allocator(spec.out_shape, spec.out_dtype)
        new_lse = runtime.allocator(spec.lse_shape, torch.float32)
        is_plain = not spec.uses(QUANTIZED)

        def run(scalars: tuple[Any, ...], call: AttentionCall, out: Tensor | None = None) -> Result:
            out, lse = new_out() if out is None else out, new_lse() if return_lse else None
            stream = runtime.current_stream()
            scratch = workspace.find(device, stream, runtime.is_capturing(), floats, counters)
            # Adding tuples takes less host time than unpacking them into one.
            inputs = call[:TENSOR_COUNT] + _NO_SCALES if is_plain else call.tensors
            written = out, lse, None, None, scratch.partials, scratch.arrivals
            launch(stream, inputs + written, *scalars)
            return out, lse

        return runtime.guarded(run)


def _adapted(config: Config, spec: AttentionSpec, layouts: Layouts, device: Device) -> Config:
    """Tuned configs assume an aligned cache and no bias. Other calls need more registers."""
    # Alignment can depend on the batch size, and a batch-invariant call's tiles must not.
    if min(layouts["k"].vector, layouts["v"].vector) == 1 and not spec.uses("batch_invariant"):
        config = replace(config, block_n=max(MIN_TILE, config.block_n // 2))
    if spec.uses("bias", QUANTIZED) and capabilities(device).has_ptx and config.num_warps <= 8:
        # Without maxnreg, ptxas may spill a few registers to fit one more program on an SM.
        config = replace(config, options=tuple(({"maxnreg": 255} | dict(config.options)).items()))
    return config


def _narrowed(tiles: Tiles, spec: AttentionSpec, config: Config, device: Device) -> Tiles:
    fits = tiles.rows * tiles.copies <= NARROW_ROWS and not tiles.v_in_k
    is_offered = capabilities(device).has_narrow_mma and TRITON_VERSION >= (3, 6)
    if fits and is_offered and can_be_narrow(spec):
        return replace(tiles, block_m=NARROW_ROWS, transposed=True)
    return tiles


def _variant(
    call: AttentionCall,
    spec: AttentionSpec,
    layouts: Layouts,
    config: Config,
    device: Device,
    part: Part,
) -> SplitKVariant:
    rows = min(next_power_of_2(wanted_rows(spec, part)), max(1, config.block_m // row_copies(spec)))
    tiles = lowering.tiles_of(call, spec, layouts, rows, config, device)
    item_units = cdiv(spec.slots, config.block_n) + 1
    queries = spec.batch * part.prefix_queries if part.prefix_queries else spec.queries
    most_units = (spec.batch + 2) * cdiv(queries * spec.group, rows) * item_units
    # One-warp programs are numerous, so narrow merges would deepen the tree. Few rows leave room.
    merge_floats = _MERGE_FLOATS_PER_WARP * max(config.num_warps, 2 if rows < MIN_TILE else 1)
    merge_width = max(1, min(16, merge_floats // (rows * tiles.v.block)))
    one_tile = not (spec.packed_q or part.prefix_queries) and queries * spec.group <= rows
    has_splits = spec.uses("num_splits", "batch_invariant")
    is_aligned = all(layouts[name].vector > 1 for name in "qkv")
    return SplitKVariant(
        **vars(_narrowed(lowering.sharing_v(tiles, call, layouts), spec, config, device)),
        ragged=spec.uses(*RAGGED_FEATURES) or part != WHOLE_CALL,
        one_tile=one_tile,
        wide=most_units >= 1 << 31 or has_wide_strides(lowering.inputs_of(call)),
        min_share=1 if has_splits else min_share(config),
        min_split=min_split(spec, config),
        shares_splits=call.batch_invariant and call.num_splits is None,
        paired_stages=0 if has_splits else paired_stages(spec, config),
        partial_size=cdiv(rows * (tiles.v.block + 2), 32) * 32,
        merge_width=merge_width,
        fan_in=max(4, merge_width),
        overlap_launch=config.has("launch_pdl"),
        prefetch=config.has("prefetch") and one_tile and is_aligned and not has_splits,
        fences=fences_of(device, config.num_warps),
    )
