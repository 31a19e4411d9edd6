import os

import pytest
import torch

for variable in [name for name in os.environ if name.startswith(("ACCEL_", "DS_"))]:
    del os.environ[variable]
os.environ["ACCEL_TUNING_DIR"] = os.path.join(os.path.dirname(__file__), "no-user-tables")

from tests.harness import BACKENDS, DEVICE, Harness  # noqa: E402

if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    """Tests for hardware that is absent are left out, rather than counted as skipped."""
    gpus = 0 if DEVICE.type == "cpu" else torch.get_device_module(DEVICE.type).device_count()
    runnable = {
        "gpu": gpus > 0,
        "graphs": DEVICE.type == "cuda",
        "two_gpus": gpus > 1,
        "cpu_only": gpus == 0,
        "ipex": "ipex" in BACKENDS,
    }
    absent = [i for i in items if not all(runnable.get(m.name, True) for m in i.iter_markers())]
    config.hook.pytest_deselected(items=absent)
    items[:] = [item for item in items if item not in absent]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS, scope="session")
def each(request):
    """Each backend in turn."""
    return Harness(request.param)


@pytest.fixture(scope="session")
def triton():
    return Harness("triton")
