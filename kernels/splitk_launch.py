"""Lowers a call to a variant of the split-K kernel and its arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from accel._device import Device
from accel._problem import QUANTIZED, RAGGED_FEATURES, TENSOR_COUNT, Problem, Result, Spec
from accel._tuning.config import MIN_TILE, Config
from accel.kernels import lowering, workspace
from accel.kernels.arguments import Grid, Pointers, Strides, Variant
from accel.kernels.launch import Constant, Kernel, Pointer, Runtime
from accel.kernels.splitk import splitk_attention
from accel.kernels.splitk_grid import (
    cdiv,
    choose_grid,
    min_share,
    min_split,
    next_power_of_2,
    row_copies,
    wanted_rows,
)

_MERGE_FLOATS_PER_WARP = 2048
_LEAST_MERGE_FLOATS = 4096  # Programs of one warp are many, and would need a deep tree.


class SplitK:
    """The kernel and grid for every call with the layout and options of `problem`."""

    def __init__(self, problem: Problem, spec: Spec, device: Device, config: Config) -> None:
        views = lowering.views_of(problem, spec)
        config = _adapted(config, spec, views, device)
        self.config, self._problem, self._spec = config, problem, spec
        self.variant = _variant(problem, spec, views, config, device)
        self.grid = choose_grid(
            spec, problem.num_splits, self.variant.rows, config, device.compute_units
        )
        operands = lowering.operands_of(lowering.inputs_of(problem), views, self.variant.wide)
        self._strides = Strides(**operands.strides)
        pointers = Pointers(
            **operands.pointers,
            out=Pointer(spec.out_dtype, 16),
            lse=Pointer(torch.float32) if problem.return_lse else None,
            partials=Pointer(torch.float32, 16),
            arrivals=Pointer(torch.int32),
        )
        signature = (
            pointers,
            Strides(**operands.stride_types),
            lowering.SIZE_TYPES,
            lowering.TERM_TYPES,
            Grid._make(None if size is None else "i32" for size in self.grid),
            Constant(self.variant),
        )
        self.kernel = Kernel(splitk_attention, signature, lowering.compiler_options(config))

    @property
    def scratch_floats(self) -> int:
        spec, (lanes, splits) = self._spec, self.grid
        sharers = spec.batch * splits if self.variant.shares_splits else lanes
        may_share = lanes > 1 and splits != 1
        return 2 * sharers * spec.kv_heads * self.variant.partial_size * may_share

    def bind(self) -> Callable[[Problem], Result]:
        """The call path. It keeps no reference to any of the caller's tensors."""
        problem, spec, floats = self._problem, self._spec, self.scratch_floats
        device, return_lse = problem.q.device, problem.return_lse
        programs = self.grid.lanes * spec.kv_heads if problem.q.numel() else 0
        counters = floats // self.variant.partial_size
        scalars = self._strides, lowering.sizes_of(problem, spec), lowering.terms_of(problem, spec)
        launch = self.kernel.bind(device, programs, *scalars, self.grid, self.variant)
        runtime = Runtime(device)
        new_out = runtime.allocator(spec.out_shape, spec.out_dtype)
        new_lse = runtime.allocator(spec.lse_shape, torch.float32)
        is_plain = not spec.uses(QUANTIZED)

        def run(problem: Problem) -> Result:
            out, lse = new_out(), new_lse() if return_lse else None
            stream = runtime.current_stream()
            if runtime.is_capturing():
                scratch = workspace.for_capture(device, floats, counters)
            else:
                scratch = workspace.for_stream(device, stream, floats, counters)
            inputs = (*problem[:TENSOR_COUNT], None, None) if is_plain else problem.tensors
            launch(stream, (*inputs, out, lse, scratch.partials, scratch.arrivals))
            return out, lse

        return runtime.guarded(run)


def _adapted(config: Config, spec: Spec, views: dict[str, Any], device: Device) -> Config:
    """A table's rows are for aligned caches with no bias. Either needs more registers."""
    # Alignment can depend on the batch size, and an invariant call's tiles must not.
    if min(views["k"].vector, views["v"].vector) == 1 and not spec.uses("batch_invariant"):
        config = replace(config, block_n=max(MIN_TILE, config.block_n // 2))
    if spec.uses("bias", QUANTIZED) and device.vendor == "cuda" and config.num_warps <= 8:
        # Left alone, ptxas may spill a few in order to fit one more program on the unit.
        config = replace(config, options=tuple(({"maxnreg": 255} | dict(config.options)).items()))
    return config


def _variant(
    problem: Problem, spec: Spec, views: dict[str, Any], config: Config, device: Device
) -> Variant:
    rows = min(next_power_of_2(wanted_rows(spec)), max(1, config.block_m // row_copies(spec)))
    tiles = lowering.tiles_of(problem, spec, views, rows, config, device)
    item_units, options = cdiv(spec.slots, config.block_n) + 1, dict(config.options)
    most_units = (spec.batch + 1) * cdiv(spec.queries * spec.group, rows) * item_units
    merge_floats = max(_MERGE_FLOATS_PER_WARP * config.num_warps, _LEAST_MERGE_FLOATS)
    merge_width = max(1, min(16, merge_floats // (rows * tiles.v.block)))
    one_tile = not spec.packed_q and spec.queries * spec.group <= rows
    has_splits = spec.uses("num_splits", "batch_invariant")
    is_aligned = all(views[name].vector > 1 for name in "qkv")
    return Variant(
        **vars(lowering.sharing_v(tiles, problem, views)),
        ragged=spec.uses(*RAGGED_FEATURES),
        one_tile=one_tile,
        wide=most_units >= 1 << 31 or lowering.has_wide_strides(lowering.inputs_of(problem)),
        min_share=1 if has_splits else min_share(config),
        min_split=min_split(spec, config),
        shares_splits=problem.batch_invariant and problem.num_splits is None,
        partial_size=cdiv(rows * (tiles.v.block + 2), 32) * 32,
        merge_width=merge_width,
        fan_in=max(4, merge_width),
        overlap_launch=bool(options.get("launch_pdl")),
        prefetch=bool(options.get("prefetch")) and one_tile and is_aligned and not has_splits,
    )
