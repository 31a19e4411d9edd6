import dataclasses
import faulthandler
import importlib.util
import os

import pytest
import torch

for variable in [name for name in os.environ if name.startswith(("ACCEL_", "DS_"))]:
    del os.environ[variable]
os.environ["ACCEL_TUNING_DIR"] = os.path.join(os.path.dirname(__file__), "no-user-tables")

from accel._platform.device import capabilities, describe  # noqa: E402
from accel.op_builder.attention.dispatch import ATTENTION  # noqa: E402
from accel.op_builder.common import triton_support  # noqa: E402
from accel.op_builder.common.plan_cache import PlanCache  # noqa: E402
from tests.support.harness import BACKENDS, DEVICE, Harness  # noqa: E402

if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_itemcollected(item):
    values = getattr(item, "callspec", None) and item.callspec.params.values()
    if any(isinstance(x, str) and x == "native" for x in values or ()):
        item.add_marker("native")


def pytest_collection_modifyitems(config, items):
    """Tests for hardware that is absent are left out, rather than counted as skipped."""
    gpus = 0 if DEVICE.type == "cpu" else torch.get_device_module(DEVICE.type).device_count()
    runnable = {
        "gpu": gpus > 0,
        "graphs": DEVICE.type == "cuda",
        "hopper": capabilities(describe(DEVICE)).has_wgmma and triton_support.version() >= (3, 6),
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


@pytest.fixture(autouse=True)
def grad_mode_is_kept():
    """A test that left gradients off would fail the tests after it, rather than itself."""
    with torch.enable_grad():
        yield
        assert torch.is_grad_enabled()


@pytest.fixture(params=BACKENDS, scope="session")
def each(request):
    """Each backend in turn."""
    return Harness(request.param)


@pytest.fixture(scope="session")
def triton():
    return Harness("triton")


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """Spares the interpreter two costs that change no result, and are most of its time here.

    It patches the language again for each helper that a kernel calls, where once for each launch
    and Python module is enough. It also tests each integer sum for overflow, and drops the answer.
    """
    if DEVICE.type != "cpu" or not importlib.util.find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}
    builder = interpreter.interpreter_builder
    unchecked = dataclasses.replace(builder.options, sanitize_overflow=False)

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", patch_once)
        patch.setattr(builder, "options", unchecked)
        patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield


@pytest.fixture
def forgetful(monkeypatch):
    """As in a new process: no plans made, and no warnings given."""
    monkeypatch.setattr(ATTENTION, "_plans", PlanCache())
    monkeypatch.setattr("accel.op_builder.attention.backends.flash_run.LAUNCHES", PlanCache())
    monkeypatch.setattr("accel.op_builder.kv_cache.plan.PLANS", PlanCache())
    monkeypatch.setattr("accel.op_builder.scaled_matmul.plan.PLANS", PlanCache())
    monkeypatch.setattr("accel.op_builder.common.errors._warned", set())
    monkeypatch.setattr("accel.op_builder.builder._loaded", {})


@pytest.fixture
def small_hopper_calls(monkeypatch, forgetful, deadline):
    """The Hopper kernels serve calls of any size."""
    monkeypatch.setattr("accel.op_builder.attention.backends.hopper.LEAST_PRODUCTS", 0)


@pytest.fixture
def deadline():
    """Ends the process if a kernel that waits on barriers hangs."""
    faulthandler.dump_traceback_later(300, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()
