"""Says when the Hopper kernels can serve a pass, and binds them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from accel._calls.attention import QUANTIZED, SCORE_TERMS, AttentionCall, AttentionSpec
from accel._common.torch_state import GRADIENTS, TANGENTS
from accel._platform import env
from accel._platform.device import Device, capabilities
from accel._quant.cache import data_of
from accel._quant.formats import Encoding
from accel.kernels.attention.arguments import DERIVATIVES, Extras, Part
from accel.kernels.quant.decoders import bytes_to_fp16_ptx
from accel.kernels.quant.storage import starts_with
from accel.kernels.runtime.layout import is_aligned_to
from accel.kernels.runtime.sizes import cdiv
from ...common import triton_support
from .base import Stage

NAME = "the Hopper kernel"

_FEATURES = {
    "kv_lens", "kv_starts", "block_table", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q",
    "max_seqlen_k", "scale", "causal", "window", "align", "alibi_slopes", "softcap", "sinks",
    "return_lse", "out_dtype", "prefixes", QUANTIZED, GRADIENTS, TANGENTS,
}  # fmt: skip
_LEAST_PAGE = 8  # The rows over which shared memory's swizzle repeats.
_MOST_HEAD_DIM, _MOST_DERIVATIVE_DIM = 256, 128
_LATENT_DIMS = (576, 512)
LEAST_PRODUCTS = 1 << 26
"""Multiply-adds in Q @ K.T, at most, below which one plain launch is quicker than these three."""
TOO_SMALL = "needs a larger call"


def is_latent(spec: AttentionSpec) -> bool:
    return (spec.head_dim, spec.value_dim) == _LATENT_DIMS


def _is_readable(encoding: Encoding | None) -> bool:
    return encoding is None or not (
        bytes_to_fp16_ptx(encoding.format) is None or encoding.has_shift
    )


def _fits_tma(x: Tensor) -> bool:
    x = torch.func.debug_unwrap(x)  # Under `torch.func.jvp`, only the inner tensor has an address.
    return is_aligned_to(x, 16) and x.shape[-1] * x.element_size() % 16 == 0


def why_not(call: AttentionCall, spec: AttentionSpec, device: Device) -> list[str]:
    if not capabilities(device).has_wgmma or env.interpreting():
        return ["needs a Hopper GPU"]
    q, k, v = (data_of(x) for x in (call.q, call.k, call.v))
    encodings = spec.k_encoding, spec.v_encoding
    shares_v = is_latent(spec) and k.stride() == v.stride() and starts_with(call.k, call.v)
    rows = spec.queries * spec.q_heads * (1 if spec.packed_q else spec.batch)
    needs = {
        "Triton 3.6 or newer": triton_support.version() >= triton_support.OLDEST_FOR_GLUON,
        "227 KB of shared memory": device.shared_memory >= 227 << 10,
        "fp16 or bf16 queries": spec.dtype.itemsize == 2,
        f"head sizes up to {_MOST_HEAD_DIM}, or MLA's plain 576 with V its first 512": (
            max(spec.head_dim, spec.value_dim) <= _MOST_HEAD_DIM
            or (shares_v and not any(encodings))
        ),
        "K and V both plain, or both fp8 or int8 with no shift": (
            all(map(_is_readable, encodings)) and all(encodings) == any(encodings)
        ),
        "bf16 queries if V has per-token scales, as a scaled value may overflow fp16": (
            spec.dtype == torch.bfloat16 or not (spec.v_encoding and spec.v_encoding.per_token)
        ),
        f"pages of a multiple of {_LEAST_PAGE} slots": spec.page_size % _LEAST_PAGE == 0,
        "heads of adjacent elements, aligned to 16 bytes": all(map(_fits_tma, (q, k, v))),
        "under 2^31 rows of queries": (spec.batch + 2) * cdiv(rows, 64) + rows < 1 << 31,
    }
    others = [f"does not support {name}" for name in spec.features if name not in _FEATURES]
    others += [TOO_SMALL] * (
        rows * min(spec.max_keys, spec.slots) * spec.head_dim <= LEAST_PRODUCTS
    )
    return others + _unmet(needs)


def why_not_derivative(
    call: AttentionCall, spec: AttentionSpec, extras: Extras, device: Device
) -> list[str]:
    """`why_not`, for a backward or JVP kernel that takes `extras`."""
    if reasons := why_not(call, spec, device):
        return reasons
    derivatives = [extras[name] for name in DERIVATIVES if name in extras and name != "d_bias"]
    needs = {
        f"Q, K and V of one head size, up to {_MOST_DERIVATIVE_DIM}": (
            spec.head_dim == spec.value_dim <= _MOST_DERIVATIVE_DIM
        ),
        "a positive scale, and no soft cap or ALiBi": spec.scale > 0
        and not spec.uses(*SCORE_TERMS),
        "a derivative of each of Q, K and V, aligned and of Q's dtype": all(
            x is not None and x.dtype == spec.dtype and _fits_tma(x) for x in derivatives
        ),
    }
    return _unmet(needs)


def _unmet(needs: Mapping[str, bool]) -> list[str]:
    return [f"needs {need}" for need, is_met in needs.items() if not is_met]


def outruns_cudnn(call: AttentionCall, spec: AttentionSpec) -> bool:
    """For plain, dense calls, as `benchmarks.dense` finds."""
    is_long = spec.slots * spec.head_dim > 1 << 16
    return is_long and (call.causal or (spec.head_dim > 64 and spec.slots <= 4096))


def notes(reasons: list[str], device: Device) -> list[str]:
    is_worth_saying = reasons and capabilities(device).has_wgmma
    return [f"{NAME} {'; '.join(reasons)}"] if is_worth_saying else []


def stage(
    call: AttentionCall, spec: AttentionSpec, extras: Extras, device: Device, part: Part
) -> Stage:
    with triton_support.building():
        from accel.kernels.hopper.launch import Hopper

        launch = Hopper(call, spec, extras, device, part)
        note = NAME + ", which may split keys" * bool(launch.merge)
        return Stage(launch.bind(), launch.config, None, launch.scratch_bytes, [note])


def derivative_stage(
    name: str, call: AttentionCall, spec: AttentionSpec, extras: Extras, device: Device
) -> Stage:
    with triton_support.building():
        from accel.kernels.hopper.derivatives.launch import Derivative

        launch = Derivative(name, call, spec, extras, device)
        return Stage(launch.bind(), launch.config, None, 0, [NAME])
