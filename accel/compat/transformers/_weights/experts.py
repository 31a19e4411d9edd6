"""A transformers experts module, computed with `accel.grouped_matmul`."""

import copy
from typing import Any

import torch
from torch import Tensor

from accel._api.layers import MXModule
from accel._api.matmul import grouped_matmul

IMPLEMENTATION = "accel"


class MXProjection(MXModule):
    """One projection of every expert, `[E, N, K]`. It takes the place and name of a parameter."""

    def forward(self, x: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
        return grouped_matmul(x, self.weight, offsets, bias)

    def extra_repr(self) -> str:
        return f"shape={list(self.weight.shape)}, format={self.format}"


def projection_names(module: Any) -> tuple[str, ...]:
    """The names of an experts module's two weights, or none for any other module."""
    # `use_experts_implementation` gives these attributes to the modules that call our hook.
    if not (hasattr(module, "has_gate") and hasattr(module, "is_transposed")):
        return ()
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def install(experts: Any, name: str, projection: MXProjection) -> None:
    delattr(experts, name)
    experts.add_module(name, projection.train(experts.training))
    if experts.config._experts_implementation != IMPLEMENTATION:
        # With a config of its own, this module leaves the model's setting to unconverted experts.
        experts.config = copy.deepcopy(experts.config)
        experts.config._experts_implementation = IMPLEMENTATION


def run_experts(module: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Each token's weighted sum of its chosen experts. A choice past the last expert adds 0."""
    up, down = projection_names(module)
    if not isinstance(getattr(module, up), MXProjection):
        raise ValueError(
            f"experts_implementation: {IMPLEMENTATION!r} serves only MXFP experts, which choose it "
            "themselves; use quantize_model or load_mx"
        )
    count = getattr(module, up).scales.shape[0]
    experts, order = top_k_index.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(count, device=experts.device), right=True)

    def project(name: str, x: Tensor) -> Any:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return getattr(module, name)(x, offsets, bias)

    x: Tensor = project(up, hidden[order // top_k_index.shape[-1]])
    x = project(down, module._apply_gate(x) if module.has_gate else module.act_fn(x))
    if getattr(module, "has_post_expert_norm", False):
        x = module._apply_post_expert_norm(x, experts.clamp(max=count - 1))
    # Unsorting and then summing keeps a fixed order, where `index_add` would use atomics.
    x = torch.empty_like(x).index_copy_(0, order, x).unflatten(0, top_k_index.shape)
    return (x * top_k_weights[..., None]).sum(-2).to(hidden.dtype)
