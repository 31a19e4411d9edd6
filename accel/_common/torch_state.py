"""What a call needs beyond its options, which a kernel on raw memory would silently drop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

GRADIENTS = "gradients"
SLOPE_GRADIENTS = "gradients of alibi_slopes"
TANGENTS = "forward-mode AD"
TERM_TANGENTS = "tangents of bias, alibi_slopes or sinks"
TRANSFORMS = "torch.func transforms other than one eager jvp"
SUBCLASSES = "tensor subclasses, lazy negation and torch.jit.trace"

F = TypeVar("F", bound=Callable[..., Any])

_CAST = (torch.float16, torch.bfloat16, torch.float32)

# Torch has no public way to ask what follows. The tests hold these names to each supported release.
_functorch = torch._C._functorch
is_any_autocast_enabled = torch._C._is_any_autocast_enabled  # Quicker than asking for a device.


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def transforms_active() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def has_tangents(tensors: Sequence[torch.Tensor | None]) -> bool:
    return any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def is_watched() -> bool:
    """Whether a tracer or a dispatch mode is looking, which sees only ops and not launches."""
    return torch._C._len_torch_dispatch_stack() > 0


def are_plain(gradients: Sequence[torch.Tensor | None]) -> bool:
    """Whether a backward pass may hand these to a kernel, and nothing will differentiate that."""
    is_batched = any(x is not None and _functorch.is_legacy_batchedtensor(x) for x in gradients)
    return not (is_batched or torch.is_grad_enabled() or is_watched() or context_needs(gradients))


def refuse_tangents() -> None:
    """For a custom op, which would drop them."""
    if in_dual_level():
        raise RuntimeError("an exported op of accel has no forward derivative; call it eagerly")


def _is_one_jvp() -> bool:
    if torch.compiler.is_compiling():  # It would differentiate a custom op's forward, to zero.
        return False
    stack = [interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()]
    return stack in ([], [_functorch.TransformType.Jvp])


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Under `torch.func.jvp`, only the tensor inside says whether it requires a gradient."""
    is_wrapped = _functorch.is_functorch_wrapped_tensor(tensor)
    return _functorch.get_unwrapped(tensor) if is_wrapped else tensor


def context_needs(tensors: Sequence[torch.Tensor | None]) -> tuple[str, ...]:
    given = [t for t in tensors if t is not None]
    needs = [TANGENTS if _is_one_jvp() else TRANSFORMS] if transforms_active() else []
    if TANGENTS in needs:
        given = [_unwrapped(t) for t in given]
    if torch.is_grad_enabled() and any(t.requires_grad for t in given):
        needs.append(GRADIENTS)
    if not torch.compiler.is_compiling() and (
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or any(type(t) not in (torch.Tensor, torch.nn.Parameter) or t.is_neg() for t in given)
    ):
        needs.append(SUBCLASSES)
    return tuple(needs)


def autocast(q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
    """Casts the plain floats among them as autocast does SDPA's."""
    if not isinstance(q, torch.Tensor) or q.is_meta or not torch.is_autocast_enabled(q.device.type):
        return q, k, v
    dtype = torch.get_autocast_dtype(q.device.type)
    q, k, v = [x.to(dtype) if getattr(x, "dtype", None) in _CAST else x for x in (q, k, v)]
    return q, k, v


def constant_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import the compiler, and so Triton."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def register_container(kind: type, assemble: Callable[..., Any], fields: Sequence[str]) -> None:
    """Lets torch load, trace and export a class that is `assemble(_data, _scales, *fields)`."""

    def flatten(x: Any) -> Any:
        leaves = [x._data] if x._scales is None else [x._data, x._scales]
        return leaves, [getattr(x, name) for name in fields]

    def with_keys(x: Any) -> Any:
        (leaves, context), keys = flatten(x), map(_pytree.GetAttrKey, ("_data", "_scales"))
        return list(zip(keys, leaves, strict=False)), context

    torch.serialization.add_safe_globals([kind])
    _pytree.register_pytree_node(
        kind, flatten, lambda leaves, context: assemble(*[*leaves, None][:2], *context),
        serialized_type_name=f"accel.{kind.__name__}", flatten_with_keys_fn=with_keys,
    )  # fmt: skip
