"""Lowers a call to a variant of the split-K kernel and its arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accel._device import Device
from accel._problem import RAGGED_FEATURES, TENSOR_COUNT, Problem, Result, Spec
from accel._tuning.config import MIN_TILE, Config
from accel.kernels import workspace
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
from accel.kernels.splitk_grid import cdiv, choose_grid, min_share, next_power_of_2, wanted_rows

_MERGE_FLOATS_PER_WARP = 2048


class SplitK:
    """The kernel and grid for every call with the layout and options of `problem`."""

    def __init__(self, problem: Problem, spec: Spec, device: Device, config: Config) -> None:
        config = _adapted(config, problem, device)
        self.config, self._problem, self._spec = config, problem, spec
        self.variant = _variant(problem, spec, config)
        self.grid = choose_grid(
            spec, problem.num_splits, self.variant.rows, config, device.compute_units
        )
        self._strides = _strides(problem, self.variant)
        self.kernel = _declare(problem, self._strides, self.variant, config)

    @property
    def scratch_floats(self) -> int:
        may_share = self.grid.lanes > 1 and self.grid.splits != 1
        return 2 * self.grid.lanes * self._spec.kv_heads * self.variant.partial_size * may_share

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

        def run(problem: Problem) -> Result:
            out, lse = new_out(), new_lse() if return_lse else None
            stream = runtime.current_stream()
            if runtime.is_capturing():
                scratch = workspace.for_capture(device, floats, counters)
            else:
                scratch = workspace.for_stream(device, stream, floats, counters)
            launch(stream, (*problem[:TENSOR_COUNT], out, lse, scratch.partials, scratch.arrivals))
            return out, lse

        return runtime.guarded(run)


def _adapted(config: Config, problem: Problem, device: Device) -> Config:
    """A table's rows are for aligned caches with no bias. Either needs more registers."""
    if min(_vector(problem.k), _vector(problem.v)) == 1:
        config = replace(config, block_n=max(MIN_TILE, config.block_n // 2))
    if problem.bias is not None and device.vendor == "cuda" and config.num_warps <= 8:
        # Left alone, ptxas may spill a few in order to fit one more program on the unit.
        config = replace(config, options=tuple(({"maxnreg": 255} | dict(config.options)).items()))
    return config


def _variant(problem: Problem, spec: Spec, config: Config) -> Variant:
    rows = min(next_power_of_2(wanted_rows(spec)), config.block_m)
    block_d = max(MIN_TILE, next_power_of_2(spec.head_dim))
    block_dv = max(MIN_TILE, next_power_of_2(spec.value_dim))
    item_units = cdiv(spec.slots, config.block_n) + 1
    most_units = (spec.batch + 1) * cdiv(spec.queries * spec.group, rows) * item_units
    longest_stride = max(max(t.stride(), default=0) for t in problem.tensors if t is not None)
    merge_width = max(1, min(16, _MERGE_FLOATS_PER_WARP * config.num_warps // (rows * block_dv)))
    one_tile = not spec.packed_q and spec.queries * spec.group <= rows
    vectors, options = [_vector(t) for t in (problem.q, problem.k, problem.v)], dict(config.options)
    can_prefetch = one_tile and min(vectors) > 1 and problem.num_splits is None
    return Variant(
        group=spec.group,
        head_dim=spec.head_dim,
        value_dim=spec.value_dim,
        block_d=block_d,
        block_dv=block_dv,
        block_k=min(block_d, config.block_k),
        rows=rows,
        block_m=max(MIN_TILE, rows),
        block_n=config.block_n,
        page_size=spec.page_size,
        q_vector=vectors[0],
        k_vector=vectors[1],
        v_vector=vectors[2],
        softcap=problem.softcap is not None,
        ragged=spec.uses(*RAGGED_FEATURES),
        one_tile=one_tile,
        wide=max(most_units, longest_stride) >= 1 << 31,
        min_share=1 if problem.num_splits else min_share(config),
        partial_size=cdiv(rows * (block_dv + 2), 32) * 32,
        merge_width=merge_width,
        fan_in=max(4, merge_width),
        overlap_launch=bool(options.get("launch_pdl")),
        prefetch=bool(options.get("prefetch")) and can_prefetch,
    )


def _declare(problem: Problem, strides: Strides, variant: Variant, config: Config) -> Kernel:
    dtype, step = problem.q.dtype, "i64" if variant.wide else "u32"
    vectors = (variant.q_vector, variant.k_vector, variant.v_vector)
    pointers = [
        *(Pointer(dtype, aligned=vector > 1) for vector in vectors),
        *(None if t is None else Pointer(t.dtype) for t in problem.tensors[3:]),
        Pointer(dtype, aligned=True),
        Pointer(torch.float32) if problem.return_lse else None,
        Pointer(torch.float32, aligned=True),
        Pointer(torch.int32),
    ]
    stride_types = [
        *((step, step, step, Constant(1) if vector > 1 else step) for vector in vectors),
        *(axes and (step,) * len(axes) for axes in strides[3:]),
    ]
    signature = (
        Pointers._make(pointers),
        Strides._make(stride_types),
        Sizes._make(["i32"] * len(Sizes._fields)),
        Terms("fp32", "fp32", "i32", "i32", "i32"),
        Grid("i32", "i32" if problem.num_splits else None),
        Constant(variant),
    )
    options = {
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        **dict(config.options),
    }
    options.pop("prefetch", None)  # The kernel's own, not Triton's.
    return Kernel(splitk_attention, signature, tuple(options.items()))


def _axis_strides(tensor: Tensor, rank: int) -> tuple[int, ...]:
    """The strides as if broadcast to `rank` axes."""
    strides = [0 if n == 1 else s for n, s in zip(tensor.shape, tensor.stride(), strict=True)]
    return (0,) * (rank - tensor.dim()) + tuple(strides)


def _vector(tensor: Tensor) -> int:
    vector = 16 // tensor.element_size()
    *outer, inner = _axis_strides(tensor, 4)
    is_aligned = tensor.data_ptr() % 16 == 0 and all(stride % vector == 0 for stride in outer)
    return vector if is_aligned and inner == 1 else 1


def _strides(problem: Problem, variant: Variant) -> Strides:
    def in_vectors(tensor: Tensor, vector: int) -> tuple[int, ...]:
        *outer, inner = _axis_strides(tensor, 4)
        return (*(stride // vector for stride in outer), inner)

    def of(tensor: Tensor | None, rank: int) -> Any:
        return None if tensor is None else _axis_strides(tensor, rank)

    return Strides(
        q=in_vectors(problem.q, variant.q_vector),
        k=in_vectors(problem.k, variant.k_vector),
        v=in_vectors(problem.v, variant.v_vector),
        kv_lens=of(problem.kv_lens, 1),
        kv_starts=of(problem.kv_starts, 1),
        block_table=of(problem.block_table, 2),
        cu_seqlens_q=of(problem.cu_seqlens_q, 1),
        cu_seqlens_k=of(problem.cu_seqlens_k, 1),
        bias=of(problem.bias, 4),
        alibi_slopes=of(problem.alibi_slopes, 2),
        sinks=of(problem.sinks, 1),
    )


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
    )


def _terms(problem: Problem, spec: Spec) -> Terms:
    left, right = (
        OPEN_WINDOW if s is None else min(s, OPEN_WINDOW) for s in (spec.left, spec.right)
    )
    bottom_right = int(problem.align == "bottom_right")
    return Terms(spec.scale, float(problem.softcap or 0), int(left), int(right), bottom_right)
