"""What the programs share. Their packages are imported by name, as only this lane has them."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor

import accel
from accel.op_builder.attention.dispatch import ATTENTION

DEVICE = torch.device(accel.get_accelerator().device())


def needs_cuda(reason: str) -> pytest.MarkDecorator:
    return pytest.mark.skipif(DEVICE.type != "cuda", reason=reason)


@contextlib.contextmanager
def served(at_least: int) -> Iterator[None]:
    """Fails unless accel gets that many calls, as a package may quietly use its own attention."""
    with mock.patch.object(ATTENTION, "plan", wraps=ATTENTION.plan) as plan:
        yield
    assert plan.call_count >= at_least


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """Leaves SDPA to torch's math kernel, and fails if accel gets any call."""
    refusal = AssertionError("the reference ran on accel")
    math = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math, mock.patch.object(ATTENTION, "plan", side_effect=refusal):
        yield


def assert_near(found: Tensor, expected: Tensor) -> None:
    """Within a few layers' rounding of the largest expected value."""
    share = {torch.float32: 1e-4, torch.float16: 1e-2}[found.dtype]
    atol = share * float(expected.detach().abs().max())
    torch.testing.assert_close(found.float(), expected.float(), atol=atol, rtol=0)


def gradient(loss: Tensor, model: torch.nn.Module) -> Tensor:
    """Every parameter's gradient, end to end."""
    each = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([x.flatten() for x in each])


def sharpened(model: Any, *names: str) -> Any:
    """Scales up the named weights. Initial scores are so flat that a wrong mask would pass."""
    chosen = [x for name, x in model.named_parameters() if any(each in name for each in names)]
    assert chosen
    for weight in chosen:
        weight.detach().mul_(3)
    return model.to(DEVICE).eval()


def flux() -> tuple[Any, Tensor, dict[str, Any]]:
    """A model with three attention layers, its first argument, and its others."""
    model = importlib.import_module("diffusers").FluxTransformer2DModel(
        in_channels=8, num_layers=1, num_single_layers=2, attention_head_dim=32,
        num_attention_heads=2, joint_attention_dim=24, pooled_projection_dim=16,
        axes_dims_rope=(8, 12, 12),
    )  # fmt: skip
    with DEVICE:
        x, others = torch.randn(2, 36, 8), {
            "encoder_hidden_states": torch.randn(2, 7, 24),
            "pooled_projections": torch.randn(2, 16), "timestep": torch.tensor([0.2, 0.7]),
            "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(6.0), torch.arange(6.0)),
            "txt_ids": torch.zeros(7, 3),
        }  # fmt: skip
    return sharpened(model, "norm_q", "to_v"), x, others


def dit() -> tuple[Any, Tensor, dict[str, Any]]:
    """As `flux`. This model calls torch's SDPA itself, without diffusers' backends."""
    model = importlib.import_module("diffusers").DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=32, num_layers=3, sample_size=12
    )
    with DEVICE:
        x = torch.randn(2, 4, 12, 12)
        others = {"timestep": torch.tensor([20, 700]), "class_labels": torch.tensor([3, 5])}
    return sharpened(model, "to_q", "to_v"), x, others
