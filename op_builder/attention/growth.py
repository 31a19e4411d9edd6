"""Recognises a call that differs from an earlier one only in the length of a dense cache.

A cache that is concatenated at each step has a new shape and new strides every time, and planning
afresh costs as much as twenty calls. This code runs once per step, with cold CPU caches, so it
works on plain integers and makes few function calls.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..common.plan_cache import Adapt, Layouts, layouts_of
from .backends.base import Plan


def adapter(
    plan: Plan, tensors: Sequence[Tensor], options: Mapping[str, Any], key_axis: int
) -> Adapt[Plan] | None:
    """`tensors` are q, k, v, then the options'. `key_axis` is 1 or 2, and heads take the other."""
    grow = plan._grow
    if grow is None:
        return None
    first, head_axis = layouts_of(tensors), 3 - key_axis
    names = ["q", "k", "v", *(name for name, x in options.items() if isinstance(x, Tensor))]
    bias = names.index("bias") if "bias" in names else None
    axes = {1: key_axis, 2: key_axis}
    if bias is not None and first[bias][0][-1:] == (first[1][0][key_axis],):
        axes[bias] = len(first[bias][0]) - 1
    growing = [(at, first[at][0][:axis], first[at][0][axis + 1 :]) for at, axis in axes.items()]
    fixed = [at for at in range(len(first)) if at not in axes]

    def adapt(later: Layouts) -> Plan | None:
        keys = later[1][0][key_axis] if len(later[1][0]) == 4 else None
        if type(keys) is not int:  # torch.jit.trace makes sizes tensors, and can run no kernel.
            return None
        for at in fixed:
            if later[at] != first[at]:
                return None
        for at, before, after in growing:
            if later[at][0] != (*before, keys, *after) or later[at][2] != first[at][2]:
                return None
        k, v = later[1][1], later[2][1]
        k, v = (k[0], k[key_axis], k[head_axis], k[3]), (v[0], v[key_axis], v[head_axis], v[3])
        return grow(plan, keys, k, v, None if bias is None else later[bias][:2])

    return adapt
