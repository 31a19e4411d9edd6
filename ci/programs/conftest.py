from importlib.machinery import PathFinder

import pytest
import torch


def pytest_configure() -> None:
    real = [
        x for x in ("flash_attn", "flash_attn_interface", "xformers") if PathFinder.find_spec(x)
    ]
    if real:
        raise pytest.UsageError(f"these tests need an environment without {', '.join(real)}")


@pytest.fixture(autouse=True)
def seed() -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # Convolutions would be coarser than the tolerance.
