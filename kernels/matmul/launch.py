"""Lowers a block-scaled matmul to a variant of its kernels and their arguments."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from accel._calls.matmul import MatmulCall, MatmulSpec, matmul_tensors
from accel._platform import env
from accel._platform.device import Device
from accel._quant.formats import E8M0, FORMATS, MX_BLOCK, MX_FORMATS, Encoding
from accel._tuning.config import Config
from ..common.sync import fences_of
from ..quant import storage
from ..quant.decoders import scaled_bf16_ptx
from ..runtime import workspace
from ..runtime.kernel import Constant, Kernel, Launch, Pointer, Runtime
from ..runtime.layout import Layout, packed
from ..runtime.operands import compiler_options, for_short_sums
from ..runtime.sizes import cdiv, most_tiles, next_power_of_2
from .grouped import grouped_gradient, grouped_matmul
from .kernel import MatmulPointers, MatmulSizes, MatmulVariant, dequantize_rows, scaled_matmul
from .tiles import Side

_TRITON_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_SIZE_TYPES = MatmulSizes("i32", "i32", "i32", "i32")
_BYTES = Pointer(torch.uint8, 16)
_K_UNIT, _N_UNIT = 512, 16  # Larger divisors of K and N would not improve alignment.
_K_FOR_ALIGNED_SCALES = 4 * MX_BLOCK  # Triton pipelines only loads of four aligned bytes or more.
_FEWEST_STEPS = 4  # K steps per split: enough to fill the pipeline.
_ROWS_AT_ONCE, _COLUMNS_AT_ONCE = 8, 512  # The tile of `dequantize_rows`.


def _side(format: str, dtype: torch.dtype, device: Device, is_raw: bool) -> tuple[Side, Pointer]:
    """How to load one block-scaled operand. `is_raw` leaves it undecoded, for `tl.dot_scaled`."""
    codes = MX_FORMATS[format]
    name = FORMATS[codes].float_name
    if is_raw:
        return Side(FORMATS[codes].per_byte, name), _BYTES
    if dtype == torch.bfloat16 and (ptx := scaled_bf16_ptx(codes, device)):
        return Side(FORMATS[codes].per_byte, name, ptx=ptx), _BYTES
    words = Layout(torch.uint16, (), 8)
    stored = storage.describe_cache(1, Encoding(codes, E8M0), words, None, torch.float32, device)
    # Multiply the codes by `unit`, not the scale, which may already be at fp32's limit.
    decoders = [replace(d, multiplier=d.multiplier * d.unit, unit=1.0) for d in stored.decoders]
    stored = replace(stored, decoders=tuple(decoders))
    return Side(stored.planes, name, stored), Pointer(torch.uint16, 16)


def row_tiles(spec: MatmulSpec, config: Config) -> int:
    """The most tiles that the rows of x can need."""
    # The rows after the last expert's are one more group, and without experts the only one.
    return most_tiles(spec.m, spec.experts + 1, config.block_m)


class Matmul:
    """The kernel and grid for every matmul with this `spec`.

    With `is_gradient`, the kernel maps the gradient of a grouped matmul's result, which the call
    passes as its x, to the gradient of x.
    """

    _COUNTERS_PER_TILE = 1

    def __init__(
        self, spec: MatmulSpec, device: Device, config: Config, is_gradient: bool = False
    ) -> None:
        # A table row may omit `block_k`, and its default is too large here.
        config = replace(config, block_k=min(config.block_k, _K_UNIT))
        config = for_short_sums(config, config.block_n if is_gradient else config.block_k)
        self.config, self._spec = config, spec
        dtype = spec.dtype
        if spec.x_format is not None and env.interpreting():
            dtype = torch.float32  # Triton's interpreter miscomputes bfloat16.
        is_raw = config.has("dot_scaled") and spec.x_format is not None
        w, w_pointer = _side(spec.w_format, dtype, device, is_raw)
        if spec.x_format is None:
            x, x_pointer = Side(1), Pointer(dtype, 16)
        else:
            x, x_pointer = _side(spec.x_format, dtype, device, is_raw)
        self._variant = MatmulVariant(
            x, w, _TRITON_DTYPES[dtype], config.block_m, config.block_n, config.block_k,
            n_unit=math.gcd(spec.n, _N_UNIT),
            k_unit=math.gcd(spec.k, _K_UNIT),
            dot_scaled=is_raw,
            weights_first=config.has("weights_first") and not is_raw,
            scales_ahead=spec.experts > 0 and spec.k % _K_FOR_ALIGNED_SCALES != 0,
            overlap_launch=config.has("launch_pdl"),
            fences=fences_of(device, config.num_warps),
            experts=spec.experts,
            block_e=spec.experts and next_power_of_2(spec.experts),
        )  # fmt: skip
        pointers = MatmulPointers(
            x=x_pointer,
            x_scales=None if spec.x_format is None else _BYTES,
            w=w_pointer,
            w_scales=_BYTES,
            bias=None if spec.bias_dtype is None else Pointer(spec.bias_dtype),
            offsets=None if spec.offsets_dtype is None else Pointer(spec.offsets_dtype),
            out=Pointer(spec.out_dtype, 16),
            partials=Pointer(torch.float32, 16),
            arrivals=Pointer(torch.int32),
        )
        signature = pointers, _SIZE_TYPES, Constant(self._variant)
        options = compiler_options(config, device, awaits_grid=self._variant.overlap_launch)
        m_tiles = row_tiles(spec, config)
        if is_gradient:
            function, width = grouped_gradient, spec.k
            self._tiles, self.splits = m_tiles * cdiv(width, config.block_k), 1
        else:
            function, width = grouped_matmul if spec.experts else scaled_matmul, spec.n
            self._tiles = m_tiles * cdiv(width, config.block_n)
            wanted = device.compute_units * config.programs_per_unit // max(self._tiles, 1)
            self.splits = max(1, min(wanted, cdiv(spec.k, config.block_k) // _FEWEST_STEPS))
        self.kernel, self._out_shape = Kernel(function, signature, options), (*spec.rows, width)

    def _launch(self, device: torch.device, sizes: MatmulSizes) -> Launch:
        return self.kernel.bind(device, self._tiles * self.splits, sizes, self._variant)

    def bind(self, device: torch.device) -> Callable[[MatmulCall], Tensor]:
        """The function to run on each call. It holds no reference to the caller's tensors."""
        spec, runtime = self._spec, Runtime(device)
        launch = self._launch(device, MatmulSizes(spec.m, spec.n, spec.k, self.splits))
        new_out = runtime.allocator(self._out_shape, spec.out_dtype)
        split_tiles = self._tiles * (self.splits > 1)
        floats = split_tiles * self.splits * self._variant.block_m * self._variant.block_n
        counters = split_tiles * self._COUNTERS_PER_TILE

        def run(call: MatmulCall) -> Tensor:
            tensors = [t if t is None else packed(t) for t in matmul_tensors(call)]
            out, stream = new_out(), runtime.current_stream()
            scratch = workspace.find(device, stream, runtime.is_capturing(), floats, counters)
            launch(stream, (*tensors, out, scratch.partials, scratch.arrivals))
            return out

        return runtime.guarded(run)


class Dequantize:
    """The kernel that dequantises rows of `k` elements."""

    def __init__(self, format: str, k: int, dtype: torch.dtype, device: Device) -> None:
        self._k, self._dtype = k, dtype
        w, w_pointer = _side(format, dtype, device, is_raw=False)
        tile = 1, _ROWS_AT_ONCE, _COLUMNS_AT_ONCE
        self._variant = MatmulVariant(w, w, None, *tile, n_unit=1, k_unit=math.gcd(k, _K_UNIT))
        out = Pointer(dtype, 16)
        pointers = MatmulPointers(None, None, w_pointer, _BYTES, None, None, out, None, None)
        signature = pointers, _SIZE_TYPES, Constant(self._variant)
        self.kernel = Kernel(dequantize_rows, signature, (("num_warps", 4), ("num_stages", 1)))

    def bind(self, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
        """A function from rows of codes and of scales to their dequantised values."""
        runtime, k, dtype = Runtime(device), self._k, self._dtype
        self.kernel.bind(device, 1)  # Load the binary now. Each call rebinds for its own rows.

        def run(data: Tensor, scales: Tensor) -> Tensor:
            data, scales, rows = packed(data), packed(scales), len(data)
            programs = cdiv(rows, _ROWS_AT_ONCE) * cdiv(k, _COLUMNS_AT_ONCE)
            launch = self.kernel.bind(device, programs, MatmulSizes(0, rows, k, 1), self._variant)
            out = data.new_empty((rows, k), dtype=dtype)
            tensors = None, None, data, scales, None, None, out, None, None
            launch(runtime.current_stream(), tensors)
            return out

        return runtime.guarded(run)
