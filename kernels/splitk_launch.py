"""Lowers a call to a variant of the split-K kernel and its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from accel._device import Device
from accel._problem import QUANTIZED, RAGGED_FEATURES, TENSOR_COUNT, Problem, Result, Spec
from accel._quantized import parts_of
from accel._tuning.config import MIN_TILE, Config
from accel.kernels import storage, workspace
from accel.kernels.arguments import (
    OPEN_WINDOW,
    Grid,
    Pointers,
    Sizes,
    Strides,
    Terms,
    Variant,
)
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
from accel.kernels.storage import View

_MERGE_FLOATS_PER_WARP = 2048
_LEAST_MERGE_FLOATS = 4096  # Programs of one warp are many, and would need a deep tree.
_RANKS = {"block_table": 2, "bias": 4, "draft_mask": 3, "alibi_slopes": 2}  # The others have 1.


class _Views(NamedTuple):
    q: View
    k: View
    v: View
    k_scales: View | None
    v_scales: View | None


class SplitK:
    """The kernel and grid for every call with the layout and options of `problem`."""

    def __init__(self, problem: Problem, spec: Spec, device: Device, config: Config) -> None:
        views = _views(problem, spec)
        config = _adapted(config, spec, views, device)
        self.config, self._problem, self._spec = config, problem, spec
        self.variant = _variant(problem, spec, views, config, device)
        self.grid = choose_grid(
            spec, problem.num_splits, self.variant.rows, config, device.compute_units
        )
        self._strides = _strides(problem, views)
        self.kernel = _declare(problem, views, self._strides, self.grid, self.variant, config)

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
        scalars = self._strides, _sizes(problem, spec), _terms(problem, spec), self.grid
        launch = self.kernel.bind(device, programs, *scalars, self.variant)
        runtime = Runtime(device)
        new_out = runtime.allocator(spec.out_shape, spec.dtype)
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


def _views(problem: Problem, spec: Spec) -> _Views:
    (k, k_scales, _), (v, v_scales, _) = parts_of(problem.k), parts_of(problem.v)
    return _Views(
        storage.view_elements(problem.q),
        storage.view_cache(k, spec.k_encoding),
        storage.view_cache(v, spec.v_encoding),
        storage.view_scales(k_scales, spec.k_encoding),
        storage.view_scales(v_scales, spec.v_encoding),
    )


def _adapted(config: Config, spec: Spec, views: _Views, device: Device) -> Config:
    """A table's rows are for aligned caches with no bias. Either needs more registers."""
    # Alignment can depend on the batch size, and an invariant call's tiles must not.
    if min(views.k.vector, views.v.vector) == 1 and not spec.uses("batch_invariant"):
        config = replace(config, block_n=max(MIN_TILE, config.block_n // 2))
    if spec.uses("bias", QUANTIZED) and device.vendor == "cuda" and config.num_warps <= 8:
        # Left alone, ptxas may spill a few in order to fit one more program on the unit.
        config = replace(config, options=tuple(({"maxnreg": 255} | dict(config.options)).items()))
    return config


def _variant(
    problem: Problem, spec: Spec, views: _Views, config: Config, device: Device
) -> Variant:
    copies, options = row_copies(spec), dict(config.options)
    rows = min(next_power_of_2(wanted_rows(spec)), max(1, config.block_m // copies))
    v = storage.describe_cache(
        spec.value_dim, spec.v_encoding, views.v, views.v_scales, spec.dtype, device
    )
    is_whole = config.block_k >= spec.head_dim
    # K's tail must be no wider than V, which is then its block.
    can_share = is_whole and views.k == views.v and 2 * v.block >= spec.head_dim
    v_in_k = can_share and storage.starts_with(problem.k, problem.v)
    k = storage.describe_cache(
        spec.head_dim, spec.k_encoding, views.k, views.k_scales, spec.dtype, device
    )
    if v_in_k and v.block < k.block:
        k = replace(k, block=v.block, tail=storage.tail_of(k.dim, v.block, k.planes))

    item_units = cdiv(spec.slots, config.block_n) + 1
    most_units = (spec.batch + 1) * cdiv(spec.queries * spec.group, rows) * item_units
    longest_stride = max(max(t.stride(), default=0) for t in problem.tensors if t is not None)
    merge_floats = max(_MERGE_FLOATS_PER_WARP * config.num_warps, _LEAST_MERGE_FLOATS)
    merge_width = max(1, min(16, merge_floats // (rows * v.block)))
    one_tile = not spec.packed_q and spec.queries * spec.group <= rows
    starts_at_zero = spec.left is None and not spec.uses("kv_starts")
    has_splits = spec.uses("num_splits", "batch_invariant")
    is_aligned = min(views.q.vector, views.k.vector, views.v.vector) > 1
    return Variant(
        group=spec.group,
        k=k,
        v=v,
        v_in_k=v_in_k,
        block_k=0 if is_whole else max(config.block_k, MIN_TILE * k.planes),
        rows=rows,
        copies=copies,
        block_m=max(MIN_TILE, rows * copies),
        block_n=config.block_n,
        page_size=spec.page_size,
        page_run=math.gcd(spec.page_size, config.block_n // 2) if starts_at_zero else 1,
        q_vector=views.q.vector,
        softcap=problem.softcap is not None,
        ragged=spec.uses(*RAGGED_FEATURES),
        one_tile=one_tile,
        wide=max(most_units, longest_stride) >= 1 << 31,
        min_share=1 if has_splits else min_share(config),
        min_split=min_split(spec, config),
        shares_splits=problem.batch_invariant and problem.num_splits is None,
        partial_size=cdiv(rows * (v.block + 2), 32) * 32,
        merge_width=merge_width,
        fan_in=max(4, merge_width),
        overlap_launch=bool(options.get("launch_pdl")),
        prefetch=bool(options.get("prefetch")) and one_tile and is_aligned and not has_splits,
    )


def _strides(problem: Problem, views: _Views) -> Strides:
    others = {
        name: None if tensor is None else storage.axis_strides(tensor, _RANKS.get(name, 1))
        for name, tensor in zip(Problem._fields[3:], problem.tensors[3:TENSOR_COUNT], strict=False)
    }
    viewed = {name: view and view.strides for name, view in views._asdict().items()}
    return Strides(**viewed, **others)


def _declare(
    problem: Problem, views: _Views, strides: Strides, grid: Grid, variant: Variant, config: Config
) -> Kernel:
    step = "i64" if variant.wide else "u32"
    pointers: dict[str, Any] = {}
    steps: dict[str, Any] = {}
    for name, tensor, axes in zip(Strides._fields, problem.tensors, strides, strict=True):
        if view := getattr(views, name, None):
            pointers[name] = Pointer(view.dtype, view.alignment)
            steps[name] = step, step, step, Constant(1) if view.vector > 1 else step
        else:
            pointers[name] = None if tensor is None else Pointer(tensor.dtype)
            steps[name] = axes and (step,) * len(axes)
    signature = (
        Pointers(
            **pointers,
            out=Pointer(problem.q.dtype, 16),
            lse=Pointer(torch.float32) if problem.return_lse else None,
            partials=Pointer(torch.float32, 16),
            arrivals=Pointer(torch.int32),
        ),
        Strides(**steps),
        Sizes._make(["i32"] * len(Sizes._fields)),
        Terms("fp32", "fp32", "i32", "i32", "i32"),
        Grid._make(None if size is None else "i32" for size in grid),
        Constant(variant),
    )
    options = {
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        **dict(config.options),
    }
    options.pop("prefetch", None)  # The kernel's own, not Triton's.
    return Kernel(splitk_attention, signature, tuple(options.items()))


def _sizes(problem: Problem, spec: Spec) -> Sizes:
    bias_shape = (1, 1) if problem.bias is None else (1, 1, *problem.bias.shape)
    return Sizes(
        batch=spec.batch,
        queries=spec.queries,
        slots=spec.slots if spec.max_keys and spec.max_queries else 0,
        pages=problem.k.shape[0] if spec.page_size else 0,
        kv_heads=spec.kv_heads,
        bias_rows=bias_shape[-2],
        bias_columns=bias_shape[-1],
        draft_rows=spec.max_queries,
    )


def _terms(problem: Problem, spec: Spec) -> Terms:
    left, right = (
        OPEN_WINDOW if s is None else min(s, OPEN_WINDOW) for s in (spec.left, spec.right)
    )
    bottom_right = int(problem.align == "bottom_right")
    return Terms(spec.scale, float(problem.softcap or 0), left, right, bottom_right)
