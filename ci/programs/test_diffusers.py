"""diffusers' xformers and flash-attn backends, against its own SDPA."""

import copy
import importlib
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

from .support import DEVICE, assert_near, flux, gradient, needs_cuda, plain, served, sharpened

_FLASH_3 = pytest.param("_flash_3", marks=needs_cuda("diffusers registers this op only for CUDA"))


@pytest.mark.parametrize(
    "backend", ["xformers", "flash", "flash_varlen", "_flash_varlen_3", _FLASH_3]
)
def test_flux_in_fp16(backend: str) -> None:
    reference, x, others = flux()
    model = copy.deepcopy(reference).half()
    reference.load_state_dict(model.state_dict())
    others["timestep"] = torch.tensor([0.25, 0.5], device=DEVICE)  # Exact in fp16, times 1000 too.
    halves = {name: value.half() for name, value in others.items()}
    with torch.no_grad():
        with plain():
            expected = reference(x, **others).sample
        with served(3), importlib.import_module("diffusers").attention_backend(backend):
            assert_near(model(x.half(), **halves).sample, expected)


def assert_trains_alike(
    model: Any, switch: Callable[[], object], *arguments: Any, **others: Any
) -> None:
    """`switch` moves the model from SDPA to the backend under test."""

    def step() -> tuple[Tensor, Tensor]:
        out = model(*arguments, **others).sample
        return out, gradient(out.square().sum(), model)

    with plain():
        expected = step()
    switch()
    with served(3):
        found = step()
    for pair in zip(found, expected, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(
    ("backend", "is_masked"),
    [("xformers", False), ("xformers", True), ("flash", False), ("flash_varlen", True)],
)
def test_flux_trains(backend: str, is_masked: bool) -> None:
    model, x, others = flux()
    if is_masked:
        kept = torch.arange(43, device=DEVICE) < torch.tensor([[43], [30]], device=DEVICE)
        others["joint_attention_kwargs"] = {"attention_mask": kept}
    # The context undoes `set_attention_backend`, which also sets the process's default.
    with importlib.import_module("diffusers").attention_backend("native"):
        assert_trains_alike(model, lambda: model.set_attention_backend(backend), x, **others)


_ENABLE = pytest.param("enable", marks=needs_cuda("diffusers' enable_xformers_* refuse a CPU"))


@pytest.mark.parametrize("way", ["processor", _ENABLE])
def test_a_unet_trains_on_xformers(way: str) -> None:
    model = importlib.import_module("diffusers").UNet2DConditionModel(
        block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=24,
        attention_head_dim=2, down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    processors = importlib.import_module("diffusers.models.attention_processor")
    switch = {
        "processor": lambda: model.set_attn_processor(processors.XFormersAttnProcessor()),
        "enable": model.enable_xformers_memory_efficient_attention,
    }[way]
    with DEVICE:
        x, text = torch.randn(2, 4, 8, 8), torch.randn(2, 7, 24)
        kept = torch.arange(7) < torch.tensor([[7], [3]])
    assert_trains_alike(sharpened(model, "to_q"), switch, x, 10, text, encoder_attention_mask=kept)
