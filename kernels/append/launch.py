"""Lowers an append to a variant of its kernel and its arguments."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from accel._calls.append import AppendCall, append_tensors, batch_of, capacity_of, mark_written
from accel._quant.cache import Cache, encoding_of, parts_of
from accel._quant.formats import FORMATS, PER_HEAD, Encoding
from ..quant import storage
from ..runtime.kernel import Constant, Kernel, Runtime
from ..runtime.layout import element_layout
from ..runtime.operands import Layouts, operands_of
from ..runtime.sizes import cdiv, next_power_of_2
from .kernel import AppendPointers, AppendSizes, Encoder, append_tokens

_TILE_ELEMENTS = 1024
_RANKS = dict.fromkeys(("block_table", "positions", "rotary_cos", "rotary_sin"), 2)


class AppendLaunch:
    """The kernel for every append with the layout and options of `call`."""

    def __init__(self, call: AppendCall) -> None:
        self._call = call
        layouts = _layouts(call)
        tensors = dict(zip(AppendPointers._fields, (*append_tensors(call), None), strict=True))
        pointers, strides, _ = operands_of(tensors, layouts, _RANKS, wide=True)
        self._strides, self._encoders = AppendPointers(**strides), _encoders(call, layouts)
        signature = (
            AppendPointers(**pointers),
            AppendPointers._make(axes and ("i64",) * len(axes) for axes in self._strides),
            AppendSizes._make(["i32"] * len(AppendSizes._fields)),
            *map(Constant, self._encoders),
            "i32",
        )
        # Fused multiply-adds would round differently from torch.
        options = ("num_warps", 4), ("num_stages", 1), ("enable_fp_fusion", False)
        self.kernel = Kernel(append_tokens, signature, options)

    def bind(self) -> Callable[[AppendCall], Tensor | None]:
        """The function to run on each call. It holds no reference to the caller's tensors."""
        call, size, rows = self._call, _sizes(self._call), self._encoders[0].rows
        programs = sum(cdiv(size.tokens * n, rows) for n in (size.kv_heads, size.q_heads))
        launch = self.kernel.bind(call.k.device, programs, self._strides, size, *self._encoders)
        runtime = Runtime(call.k.device)
        new_q = None if call.q is None else runtime.allocator(call.q.shape, call.q.dtype)

        def run(call: AppendCall) -> Tensor | None:
            tensors, rotated = append_tensors(call), None if new_q is None else new_q()
            launch(runtime.current_stream(), (*tensors, rotated), call.start)
            mark_written(tensors)
            return rotated

        return runtime.guarded(run)


def _layouts(call: AppendCall) -> Layouts:
    layouts = {}
    for name, new, cache in (("k", call.k, call.k_cache), ("v", call.v, call.v_cache)):
        if new is not None and cache is not None:
            (data, scales, _), encoding = parts_of(cache), encoding_of(cache)
            layouts[name] = element_layout(new)
            layouts[f"{name}_cache"] = storage.cache_layout(data, encoding, in_words=False)
            if scales is not None and encoding is not None:
                layouts[f"{name}_scales"] = storage.scale_layout(scales, encoding, in_words=False)
    if call.q is not None:
        layouts["q"] = element_layout(call.q)
        layouts["rotated_q"] = element_layout(call.q.new_empty(call.q.shape, device="meta"))
    return layouts


def _encoders(call: AppendCall, layouts: Layouts) -> tuple[Encoder, Encoder, Encoder]:
    """The encoders of K, V and Q. An absent V or Q gets K's as a placeholder."""
    widest = max(call.k.shape[-1], 0 if call.v is None else call.v.shape[-1])
    rows = max(1, _TILE_ELEMENTS // next_power_of_2(widest))
    pairs = 0 if call.rotary_cos is None else call.rotary_cos.shape[1]

    def encoder(source: str, target: str, cache: Cache, pairs: int) -> Encoder:
        encoding, read, written = encoding_of(cache), layouts[source], layouts[target]
        groups = 1 if encoding is None else encoding.groups
        size = cache.shape[-1] // groups
        plain = Encoder(
            rows, groups, next_power_of_2(groups), size, next_power_of_2(size), read.vector,
            written.vector, pairs, call.rotary_interleaved,
        )  # fmt: skip
        return plain if encoding is None else _quantising(plain, encoding)

    k = encoder("k", "k_cache", call.k_cache, pairs)
    v = k if call.v_cache is None else encoder("v", "v_cache", call.v_cache, 0)
    return k, v, k if call.q is None else encoder("q", "rotated_q", call.q, pairs)


def _quantising(plain: Encoder, encoding: Encoding) -> Encoder:
    format = FORMATS[encoding.format]
    return replace(
        plain,
        bits=format.bits,
        mantissa=format.mantissa,
        bias=format.bias,
        nan=format.nan_code,
        least=format.least,
        largest=format.largest,
        top_exponent=format.top_exponent,
        scales=encoding.scales,
        per_head=encoding.scales == PER_HEAD,
        per_token=encoding.per_token,
        has_shift=encoding.has_shift,
        largest_input=encoding.largest_input,
        least_scale=encoding.least_scale,
    )


def _sizes(call: AppendCall) -> AppendSizes:
    return AppendSizes(
        batch=batch_of(call),
        tokens=call.k.shape[:-2].numel(),
        kv_heads=call.k.shape[-2],
        q_heads=0 if call.q is None else call.q.shape[-2],
        capacity=capacity_of(call),
        pages=call.k_cache.shape[0],
        page_size=max(call.k_cache.shape[1], 1),
        positions=1 if call.rotary_cos is None else len(call.rotary_cos),
    )
