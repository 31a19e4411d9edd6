"""Training through the fall-backs under `torch.compile`, as custom ops that run the eager code.

A traced fall-back would have to take all the queries in one block, and mask unused slots.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accel._calls.attention import INPUTS, AttentionCall, Result, with_qkv
from accel._calls.schema import SCHEMA, flatten, unflatten
from accel._calls.validate import validate
from accel._common.records import changed
from accel._common.torch_state import GRADIENTS, refuse_tangents
from accel.kernels.fallback.attention import as_blockwise
from accel.kernels.fallback.blockwise import Blockwise
from accel.kernels.fallback.dropout import new_seed
from accel.kernels.fallback.steps import Tensors
from accel.kernels.fallback.tiles import knows_lengths
from . import second_order
from .sdpa import REFERENCE, SDPA


def attend(call: AttentionCall, backend: str) -> Result:
    if call.block_table is not None:  # A later step may write the pool before the backward pass.
        call = with_qkv(call, call.q, call.k.clone(), call.v.clone())
    out, lse = _forward(backend, new_seed(call), *flatten(call))
    return out, lse if call.return_lse else None


def _in_blocks(backend: str, seed: Tensor | None, flat: Sequence[Any]) -> tuple[Blockwise, Tensors]:
    """The function, and its inputs. An op's body cannot tell that gradients are needed."""
    tensors = [x if x is None else x.detach() for x in flat[: len(INPUTS)]]
    call = unflatten([*tensors, *flat[len(INPUTS) :]])
    spec, on_cpu = validate(call), call.q.is_cpu
    spec = changed(spec, features=(*spec.features, GRADIENTS))
    step = (SDPA if backend == "sdpa" else REFERENCE).step(spec, on_cpu)
    return as_blockwise(call, spec, step, on_host=knows_lengths(spec, on_cpu)), (*tensors, seed)


def _or_empty(tensors: Tensors, like: Tensor) -> list[Tensor]:
    return [like.new_empty(0) if x is None else x for x in tensors]


@torch.library.custom_op(
    "accel::blocks_forward",
    mutates_args=(),
    schema=f"(str name, Tensor? seed, {SCHEMA}) -> (Tensor, Tensor)",
)
def _forward(name: str, seed: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
    refuse_tangents()
    function, inputs = _in_blocks(name, seed, flat)
    return tuple(_or_empty(function.run(inputs), flat[0]))


@_forward.register_fake
def _forward_shapes(name: str, seed: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
    totals, q = _in_blocks(name, seed, flat)[0].totals, flat[0]
    return tuple(_or_empty([x and q.new_empty(x.shape, dtype=x.dtype) for x in totals], q))


@torch.library.custom_op(
    "accel::blocks_backward",
    mutates_args=(),
    schema="(Tensor? d_out, Tensor? d_lse, bool[] wanted, str name, Tensor? seed, "
    f"{SCHEMA}) -> Tensor[]",
)
def _backward(*arguments: Any) -> list[Tensor]:
    d_out, d_lse, wanted, name, seed, *flat = arguments
    # Leaving inference mode also turns autograd back on inside a custom op.
    with torch.inference_mode(False), torch.no_grad():
        function, inputs = _in_blocks(name, seed, flat)
        found = function.gradient(inputs, [*wanted, False]).run((*inputs, d_out, d_lse))
    return [x for x in found if x is not None]


@_backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    _d_out, _d_lse, wanted, _name, _seed, *flat = arguments
    return [x.new_empty(x.shape) for x, is_wanted in zip(flat, wanted, strict=False) if is_wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.name, seed, *flat = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(seed, *flat[: len(INPUTS)])
    ctx.options = flat[len(INPUTS) :]


def _gradients(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    seed, *tensors = ctx.saved_tensors
    flat, wanted = (*tensors, *ctx.options), list(ctx.needs_input_grad[2 : 2 + len(INPUTS)])
    call = unflatten(flat)
    cotangents = cotangents[0], cotangents[1] if call.return_lse else None
    with torch.no_grad():
        values = iter(_backward(*cotangents, wanted, ctx.name, seed, *flat))
    found: Tensors = [next(values) if is_wanted else None for is_wanted in wanted]
    if second_order.is_possible():
        found = second_order.gradients(call, seed, cotangents, found)
    return None, None, *found, *[None] * len(ctx.options)


_forward.register_autograd(_gradients, setup_context=_save)
