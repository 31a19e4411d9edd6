"""Reads torch's autograd, autocast and tracing state, which a raw kernel launch would ignore."""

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
SUBCLASSES = "tensor subclasses, lazy tensors and torch.jit.trace"

F = TypeVar("F", bound=Callable[..., Any])

_CAST = (torch.float16, torch.bfloat16, torch.float32)

# Torch has no public API for these queries. The tests check the names on each supported release.
_functorch = torch._C._functorch
is_any_autocast_enabled = torch._C._is_any_autocast_enabled  # Faster than a per-device query.
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
functorch_active = torch._C._are_functorch_transforms_active
_is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def transforms_active() -> bool:
    return forward_ad._current_level >= 0 or functorch_active()


def has_tangents(tensors: Sequence[torch.Tensor | None]) -> bool:
    return any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def is_watched() -> bool:
    """Whether a tracer or dispatch mode is active. Either sees torch ops, but no raw launch."""
    if torch._C._len_torch_dispatch_stack() > 0:
        return True
    # After a graph break Dynamo compiles this frame, and torch 2.8's fails on a dispatch key.
    return not _is_dynamo_compiling() and _is_key_included(_PRE_DISPATCH)


def is_traced() -> bool:
    """Whether torch's ops are being recorded in a graph."""
    if torch.compiler.is_compiling() or _is_jit_tracing():
        return True
    proxy_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return proxy_mode is not None or _is_key_included(_PRE_DISPATCH)


def _is_jit_tracing() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are not simply what lies at its address."""
    is_stored = torch._C._has_storage(tensor) and not tensor._is_zerotensor()
    return not is_stored or tensor.is_neg() or torch._is_functional_tensor(tensor)


def are_legacy_batched(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether any is batched by autograd's own vmap, as under `is_grads_batched=True`."""
    return any(x is not None and _functorch.is_legacy_batchedtensor(x) for x in tensors)


def are_plain(gradients: Sequence[torch.Tensor | None]) -> bool:
    """Whether `gradients` can go to a raw kernel: nothing batches, traces or differentiates it."""
    is_batched = are_legacy_batched(gradients)
    return not (is_batched or torch.is_grad_enabled() or is_watched() or context_needs(gradients))


def refuse_tangents() -> None:
    """Raises under forward-mode AD, because a custom op would drop the tangents silently."""
    if in_dual_level():
        raise RuntimeError("an exported op of accel has no forward derivative; call it eagerly")


def _is_one_jvp() -> bool:
    if torch.compiler.is_compiling():  # A compiled jvp would give a custom op zero tangents.
        return False
    return _transforms() in ([], [_functorch.TransformType.Jvp])


def _transforms() -> list[Any]:
    return [interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()]


def may_record_as_one(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether a backward pass may reach `tensors`, and an `autograd.Function` may serve it."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or _is_jit_tracing():
        return False
    is_needed = any(x is not None and _requires_grad(x) for x in tensors)
    return is_needed and _functorch.TransformType.Functionalize not in _transforms()


def _requires_grad(tensor: torch.Tensor) -> bool:
    """Whether any level of `torch.func`, or autograd below them all, needs a gradient."""
    inner = _unwrapped(tensor)
    return tensor.requires_grad or (inner is not tensor and _requires_grad(inner))


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Under `torch.func.jvp`, only the tensor inside says whether it requires a gradient."""
    is_wrapped = _functorch.is_functorch_wrapped_tensor(tensor)
    return _functorch.get_unwrapped(tensor) if is_wrapped else tensor


def context_needs(tensors: Sequence[torch.Tensor | None]) -> tuple[str, ...]:
    """The features, such as GRADIENTS, that torch's state demands of a call on `tensors`."""
    given = [t for t in tensors if t is not None]
    needs = [TANGENTS if _is_one_jvp() else TRANSFORMS] if transforms_active() else []
    if TANGENTS in needs:
        given = [_unwrapped(t) for t in given]
    if torch.is_grad_enabled() and any(t.requires_grad for t in given):
        needs.append(GRADIENTS)
    if not torch.compiler.is_compiling() and (
        _is_jit_tracing()
        or any(type(t) not in (torch.Tensor, torch.nn.Parameter) or t.is_neg() for t in given)
        or (TRANSFORMS not in needs and any(map(is_lazy, given)))
    ):
        needs.append(SUBCLASSES)
    return tuple(needs)


def autocast(q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
    """Casts the fp16, bf16 and fp32 tensors among q, k and v, as autocast does for SDPA."""
    if not isinstance(q, torch.Tensor) or q.is_meta or not torch.is_autocast_enabled(q.device.type):
        return q, k, v
    dtype = torch.get_autocast_dtype(q.device.type)
    q, k, v = [x.to(dtype) if getattr(x, "dtype", None) in _CAST else x for x in (q, k, v)]
    return q, k, v


def constant_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing the compiler and Triton."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_while_tracing
def may_recompute_anything() -> bool:
    """Whether the compiler is set to save memory by repeating any op in the backward pass."""
    from torch._functorch import config

    return config.activation_memory_budget < 1 or config.aggressive_recomputation


def register_container(kind: type, assemble: Callable[..., Any], fields: Sequence[str]) -> None:
    """Lets torch load, trace and export `kind`. `assemble(_data, _scales, *fields)` rebuilds it."""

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
