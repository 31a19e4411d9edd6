"""A MeanFlow step through stock diffusers models under `override()`, against math SDPA."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

from accel.compat.sdpa import override
from .support import assert_near, dit, flux, gradient, plain, served


@pytest.mark.parametrize("build", [flux, dit])
def test_a_jvp_and_then_a_backward_pass(build: Callable[[], tuple[Any, Tensor, Any]]) -> None:
    model, x, others = build()
    velocity = torch.randn_like(x)

    def step() -> tuple[Tensor, ...]:
        out, d_out = torch.func.jvp(lambda x: model(x, **others).sample, (x,), (velocity,))[:2]
        return out, d_out, gradient((out - d_out.detach()).square().sum(), model)

    with pytest.raises(NotImplementedError, match="forward AD"):
        step()
    with plain():
        expected = step()
    with override(), served(3):
        found = step()
    for pair in zip(found, expected, strict=True):
        assert_near(*pair)
