"""Lowers an attention call to `AttentionCall` in schedule.h."""

import functools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accel._calls.attention import INPUTS, QUANTIZED, RANKS, AttentionCall, AttentionSpec, Result
from accel._quant.cache import data_of
from ..runtime.allocate import allocator
from . import abi
from .library import ATTENTION

Run = Callable[[AttentionCall], Result]

_OPEN = 1 << 41  # A window's side that hides nothing.
OPTION_TENSORS = (
    "kv_lens", "kv_starts", "block_table", "cu_seqlens_q", "cu_seqlens_k", "bias", "draft_mask",
    "alibi_slopes", "sinks",
)  # fmt: skip
_INPUTS = ("q", "k", "v", *OPTION_TENSORS, "k_scales", "v_scales")
_K, _V, _BIAS = map(_INPUTS.index, ("k", "v", "bias"))


class Attention:
    """The kernel for every call with the layouts and options of `call`."""

    def __init__(self, call: AttentionCall, spec: AttentionSpec) -> None:
        self._key_size = data_of(call.k).element_size()
        self._bias_size = 0 if call.bias is None else call.bias.element_size()

        (k, k_scales), (v, v_scales) = abi.cache_fields(call.k), abi.cache_fields(call.v)
        options = [abi.field(getattr(call, name), RANKS.get(name)) for name in OPTION_TENSORS]
        out = abi.contiguous_field(spec.out_dtype, spec.out_shape, 4)
        lse = abi.ABSENT
        if call.return_lse:  # Its heads and queries swap places, to be indexed as the output is.
            kind, outer, head, query, *rest = abi.contiguous_field(torch.float32, spec.lse_shape, 3)
            lse = kind, outer, query, head, *rest
        self._fields = [abi.field(call.q, 4), k, v, *options, k_scales, v_scales, out, lse]

        self._launch, cpu = abi.launcher(ATTENTION, self._fields), call.q.device
        self._new_out, self._new_lse = allocator(cpu, spec.out_shape, spec.out_dtype), None
        if call.return_lse:
            self._new_lse = allocator(cpu, spec.lse_shape, torch.float32)
        places, tensors = map(INPUTS.index, _INPUTS), call.tensors
        self._given = operator.itemgetter(*(i for i in places if tensors[i] is not None))
        self._is_plain = not spec.uses(QUANTIZED)

        self._keys = spec.slots, min(spec.max_keys, spec.slots)
        groups = (1 if x is None else x.groups for x in (spec.k_encoding, spec.v_encoding))
        sides = (_OPEN if side is None else side for side in (spec.left, spec.right))
        self._numbers = abi.pack([], [
            spec.batch, spec.queries, min(spec.max_queries, spec.queries), spec.kv_heads,
            spec.group, spec.head_dim, spec.value_dim, *groups, spec.pages, spec.page_size, *sides,
            call.align == "top_left", min(call.num_splits or 0, _OPEN), bool(call.batch_invariant),
            spec.scale, float(call.softcap or 0),
        ])  # fmt: skip

    def bind(self) -> Run:
        """The function to run on each call. It holds no reference to the caller's tensors."""
        return functools.partial(self._run, abi.pack(self._fields, self._keys) + self._numbers)

    def bind_grown(
        self, keys: int, k: Sequence[int], v: Sequence[int], bias: Sequence[Sequence[int]] | None
    ) -> Run:
        """`bind` for a plain, dense cache of `keys` keys, with the given layouts."""
        fields = self._fields.copy()
        for at, strides in (_K, k), (_V, v):
            fields[at] = (fields[at][0], *[stride * self._key_size for stride in strides], 0)
        if bias is not None:
            fields[_BIAS] = abi.typed_field(fields[_BIAS][0], self._bias_size, bias[0], bias[1], 4)
        return functools.partial(self._run, abi.pack(fields, (keys, keys)) + self._numbers)

    def _run(self, packed: bytes, call: AttentionCall, out: Tensor | None = None) -> Result:
        # With plain caches, the call's own fields are its tensors.
        inputs = self._given(call if self._is_plain else call.tensors)
        out = self._new_out() if out is None else out
        if self._new_lse is None:
            self._launch(packed, (*inputs, out))
            return out, None
        lse = self._new_lse()
        self._launch(packed, (*inputs, out, lse))
        return out, lse
