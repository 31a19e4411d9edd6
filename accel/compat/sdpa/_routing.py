"""Decides who serves a call: accel where it does better, and otherwise torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

from accel._common import torch_state
from accel._common.torch_state import GRADIENTS, SUBCLASSES, TANGENTS, TRANSFORMS
from accel._platform import env
from accel._platform.device import describe
from accel._platform.vendors import GPU_TYPES
from accel.op_builder.attention.backends.flash_run import MAX_HEAD_DIM
from accel.op_builder.common.choice import unavailable
from accel.op_builder.common.errors import announce_fallback
from ._lowering import Call, attend, axes_of, is_well_typed

ATEN_SDPA = torch.ops.aten.scaled_dot_product_attention.default
DEVICE_TYPES = ("cpu", *GPU_TYPES)
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"
"""The dispatch key above torch.func's transforms. Below them, an autograd.Function cannot run."""

# The body of torch's op, which runs without calling an override of the op again.
_TORCH_BODY: Callable[..., Tensor] = functools.partial(
    ATEN_SDPA._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd
)

# Under these sizes, accel's host time outweighs what its kernels save.
_FEWEST_DECODE_KEYS = 512
_FEWEST_FP32_DECODE_PRODUCTS = 1 << 20
_FEWEST_UNFUSED_SCORES = 512 * 512

_MATH, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value
_NO_TANGENTS = "gives tangents only for one eager jvp, on plain tensors that its kernels take"


def route(q: Tensor, k: Tensor, v: Tensor, *others: Any, **keywords: Any) -> Tensor:
    """A kernel for torch's schema. The tensors are fake while `torch.compile` traces."""
    if _is_ordinary(q, k, v, others, keywords):
        return _TORCH_BODY(q, k, v, *others, **keywords)
    call, device = Call(q, k, v, *others, **keywords), q.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return _route(call)
    q, k, v = torch_state.autocast(q, k, v)
    mask = torch_state.autocast(call.mask, None, None)[0]
    with torch.autocast(device, enabled=False):
        return _route(call._replace(q=q, k=k, v=v, mask=mask))


def _is_ordinary(q: Tensor, k: Tensor, v: Tensor, others: Any, keywords: Any) -> bool:
    """A short cut for eager prompts that torch keeps, where `_route`'s host time would show."""
    if type(q) is not Tensor or q.is_nested or k.is_nested or env.dispatch_settings()[0]:
        return False
    if torch_state.transforms_active() or torch_state.is_any_autocast_enabled():
        return False
    q_shape, k_shape = q.shape, k.shape
    if len(q_shape) < 2 or len(k_shape) < 2 or q_shape[-2] <= 1:
        return False
    if q_shape[-2] * k_shape[-2] < _FEWEST_UNFUSED_SCORES:
        return True
    can_ask = not v.is_nested and q.device.type in DEVICE_TYPES
    return can_ask and _torch_kernel(q, k, v, *others, **keywords) != _MATH


def _route(call: Call) -> Tensor:
    # A program that has turned flash attention off, as `sdpa_kernel(MATH)` does, is obeyed.
    if not torch.backends.cuda.flash_sdp_enabled() or call.q.device.type not in DEVICE_TYPES:
        return _through_torch(call)
    if any(x.is_nested or x.ndim < 2 for x in call[:3]):
        return _through_torch(call)

    is_traced = type(call.q) in (FakeTensor, FunctionalTensor)
    has_tangents = _has_tangents(call, is_traced)
    gains = not has_tangents and _gains_compiled(call) if is_traced else _gains(call)
    if gains and (axes := axes_of(call)):
        out = attend(call, axes, is_traced)
        return out if is_traced or _has_tokens_outermost(call) else out.contiguous()
    return _through_math(call) if has_tangents and is_well_typed(call) else _through_torch(call)


def _has_tangents(call: Call, is_traced: bool) -> bool:
    """A compiled graph enters forward-mode AD without setting the level that Python keeps."""
    transforms = [x.key() for x in _functorch.get_interpreter_stack() or ()]
    if torch_state.in_dual_level() or _functorch.TransformType.Jvp in transforms:
        return True
    tensors = call.tensors if is_traced and _is_compiling() else ()
    return any(forward_ad.unpack_dual(x, level=0).tangent is not None for x in tensors)


def _is_compiling() -> bool:
    """Unlike `torch.compiler.is_compiling`, this holds in every stage of compilation."""
    return torch._guards.CompileContext.try_get() is not None


def _gains(call: Call) -> bool:
    """Whether accel serves an eager call better than torch does."""
    is_requested = env.backend() is not None
    if not (is_requested or torch_state.in_dual_level() or _is_decode(call) or _is_large(call)):
        return False
    needs = torch_state.context_needs(call.tensors)
    if SUBCLASSES in needs or TRANSFORMS in needs:
        return False
    if is_requested:
        return True
    if TANGENTS in needs:
        return call.q.is_cpu or _has_kernel(call)
    # Training stays with torch, and only torch can draw its own dropout masks.
    return GRADIENTS not in needs and not call.dropout_p and _has_kernel(call)


def _gains_compiled(call: Call) -> bool:
    """Only a decode step is taken, and never into an exported graph, which must stay portable."""
    return (
        _is_compiling()
        and not torch.compiler.is_exporting()
        and not torch_state.transforms_active()
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors))
        and not call.dropout_p
        and _is_decode(call)
        and _has_kernel(call)
    )


def _is_decode(call: Call) -> bool:
    """One query and many keys. With fp32 and no shared heads, torch's kernels are as quick."""
    q, k = call.q, call.k
    queries, keys = q.shape[-2], k.shape[-2]
    if not isinstance(queries, int) or queries != 1 or call.is_causal:
        return False
    if q.element_size() > 2:
        is_grouped = min(q.ndim, k.ndim) > 2 and q.shape[-3] > k.shape[-3]
        if not (is_grouped and _reaches(q.numel() * keys, _FEWEST_FP32_DECODE_PRODUCTS)):
            return False
    return _reaches(keys, _FEWEST_DECODE_KEYS)


def _reaches(size: int | torch.SymInt, least: int) -> bool:
    """A symbolic size passes, as comparing it would make the compiler specialise on it."""
    return not isinstance(size, int) or size >= least


def _is_large(call: Call) -> bool:
    """Whether torch would hold a large matrix of scores in memory."""
    is_large = call.q.shape[-2] * call.k.shape[-2] >= _FEWEST_UNFUSED_SCORES
    return is_large and not torch_state.transforms_active() and _choice(call) == _MATH


def _has_kernel(call: Call) -> bool:
    q = call.q
    fits = q.dtype != torch.float64 and max(q.shape[-1], call.v.shape[-1]) <= MAX_HEAD_DIM
    return fits and _has_kernels(q.device)


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    return not unavailable("native" if device.type == "cpu" else "triton", describe(device))


def _has_tokens_outermost(call: Call) -> bool:
    """Whether torch's result would have tokens before heads in memory. Programs `view` it."""
    if call.q.shape[-2] == 1 or (choice := _choice(call)) == _MATH:
        return False
    return choice == _EFFICIENT or call.q.stride(-2) > call.q.stride(-3)


def _choice(call: Call) -> int:
    return _torch_kernel(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)


def _torch_kernel(q: Tensor, k: Tensor, v: Tensor, *others: Any, **keywords: Any) -> int:
    """The `SDPBackend` that torch would run, as an int, which is quicker to compare."""
    is_4d = q.ndim == k.ndim == v.ndim == 4
    return torch._fused_sdp_choice(q, k, v, *others, **keywords) if is_4d else _MATH


def _through_torch(call: Call) -> Tensor:
    """As `_TORCH_BODY`, but a tracer may have put its own body in that one's place."""
    out: Tensor = ATEN_SDPA.decompose(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)
    return out


def _through_math(call: Call) -> Tensor:
    """Of torch's kernels, only this one has a forward derivative. It takes an additive mask."""
    announce_fallback(describe(call.q.device), "math SDPA", [_NO_TANGENTS])
    mask = call.mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, call.q.new_zeros(()), -torch.inf)
    return torch._scaled_dot_product_attention_math(
        call.q, call.k, call.v, mask, call.dropout_p, call.is_causal,
        scale=call.scale, enable_gqa=call.enable_gqa,
    )[0]  # fmt: skip
