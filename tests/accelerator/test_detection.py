"""Detection for each vendor, with torch reporting the properties in devices.json."""

import json
from types import SimpleNamespace

import pytest
import torch

import accel
from accel._platform import device as _device
from accel._platform.detect import detect
from accel._tuning.lookup import find_row
from tests.support.harness import ROOT, python

CARDS = json.loads((ROOT / "tests/support/devices.json").read_text())
SHAPE = (("cache", "16-bit"), ("head_dim", 128), ("rows", 16), ("paged", False))


@pytest.fixture
def install(monkeypatch):
    def install(*cards):
        for module in (torch.cuda, torch.xpu):
            monkeypatch.setattr(module, "device_count", lambda: 0)
        monkeypatch.setattr(torch.version, "hip", None)
        for card in cards:
            module = torch.xpu if card["backend"] == "xpu" else torch.cuda
            properties = SimpleNamespace(**card["properties"])
            monkeypatch.setattr(module, "device_count", lambda: 2)
            monkeypatch.setattr(module, "current_device", lambda: 0)
            monkeypatch.setattr(module, "get_device_properties", lambda _, p=properties: p)
            if card["backend"] == "hip":
                monkeypatch.setattr(torch.version, "hip", "6.4")

    monkeypatch.setattr(_device, "_describe_gpu", _device._describe_gpu.__wrapped__)
    return install


def first(backend):
    return next(card for card in CARDS if card["backend"] == backend)


@pytest.mark.parametrize("card", CARDS, ids=[card["properties"]["name"] for card in CARDS])
def test_each_card(install, card):
    install(card)
    accelerator = accel.get_accelerator()
    name, communication, visibility = {
        "cuda": ("cuda", "nccl", "CUDA_VISIBLE_DEVICES"),
        "hip": ("rocm", "nccl", "HIP_VISIBLE_DEVICES"),
        "xpu": ("xpu", "xccl", "ZE_AFFINITY_MASK"),
    }[card["backend"]]
    assert accelerator.name == name
    assert accelerator.communication_backend_name() == communication
    assert accelerator.visible_devices_envs() == [visibility]
    assert accelerator.is_triton_supported() == card["triton"]
    assert accelerator.create_op_builder("SplitKAttentionBuilder").is_compatible()

    facts = _device.describe(accelerator.device())
    assert {key: getattr(facts, key) for key in card["expected"]} == card["expected"]
    row = find_row(facts, "splitk_attn", SHAPE)
    assert row.source.startswith(card["table"])
    assert (row.measured is not None) == (card["table"] in ("device", "sibling"))
    assert row.config.has("launch_pdl") == (facts.capability >= (9, 0))
    assert row.config.has("prefetch") == (name == "cuda")


def test_an_xpus_default_stream_is_its_current_one(install, monkeypatch):
    install(first("xpu"))
    monkeypatch.setattr(torch.xpu, "current_stream", lambda _: "the current stream")
    assert accel.get_accelerator().default_stream() == "the current stream"


def test_cuda_comes_before_xpu_and_either_can_be_named(install, monkeypatch):
    install(first("xpu"), first("cuda"))
    assert accel.get_accelerator().name == "cuda"
    assert accel.get_accelerator(1).device() == torch.device("cuda", 1)
    assert accel.get_accelerator("xpu:1").device_name() == "xpu:1"
    assert accel.get_accelerator(torch.device("cpu")).name == "cpu"
    monkeypatch.setenv("DS_ACCELERATOR", "xpu")
    assert detect() == ("xpu", "chosen by DS_ACCELERATOR")
    monkeypatch.setenv("ACCEL_ACCELERATOR", "CPU")
    assert detect() == ("cpu", "chosen by ACCEL_ACCELERATOR")
    assert accel.SplitKAttentionBuilder().device.vendor == "cpu"


def test_rocm_answers_to_torchs_and_deepspeeds_name_for_it(install, monkeypatch):
    install(first("hip"))
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")
    assert {accel.get_accelerator(x).name for x in (None, "cuda", "cuda:1", "rocm")} == {"rocm"}


@pytest.mark.parametrize(
    ("value", "message"),
    [("gpu", "expected one of cuda, rocm, xpu, cpu, got 'gpu'"), ("rocm", "sees no such device")],
)
def test_a_bad_override_raises(install, monkeypatch, value, message):
    install(first("cuda"))
    monkeypatch.setenv("ACCEL_ACCELERATOR", value)
    with pytest.raises(ValueError, match=f"ACCEL_ACCELERATOR: .*{message}"):
        accel.get_accelerator()


@pytest.mark.parametrize("device", ["cuda:2", "xpu", "tpu", "meta", -1, 1.5])
def test_a_bad_device_raises(install, device):
    install(first("cuda"))
    with pytest.raises((ValueError, TypeError), match="device: "):
        accel.get_accelerator(device)


@pytest.mark.parametrize("backend", ["hip", "xpu"])
def test_listing_dtypes_does_not_start_a_runtime_that_always_has_bf16(
    install, monkeypatch, backend
):
    install(first(backend))
    monkeypatch.setattr(_device, "_describe_gpu", lambda *_: pytest.fail("probed the card"))
    assert torch.bfloat16 in accel.get_accelerator().supported_dtypes()


def test_finding_no_gpu_is_not_remembered(install):
    install()
    assert accel.get_accelerator().name == "cpu"
    install(first("cuda"))
    assert accel.get_accelerator().name == "cuda"


@pytest.mark.parametrize("visible", ["", "-1", "GPU-00000000-0000-0000-0000-000000000000"])
def test_importing_starts_nothing_and_writes_nothing(tmp_path, visible):
    hidden = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), visible)
    python(
        """
        import sys, threading, torch
        before = set(sys.modules)
        import accel
        assert accel.get_accelerator().name in ("cpu", "xpu")
        heavy = {"triton", "intel_extension_for_pytorch", "cpuinfo", "psutil", "torch._dynamo"}
        assert not heavy & (set(sys.modules) - before)
        assert not torch.cuda.is_initialized() and threading.active_count() == 1
        """,
        env={"HOME": tmp_path, "TMPDIR": tmp_path, **hidden},
        cwd=tmp_path,
    )
    assert not [path for path in tmp_path.rglob("*") if ".nv" not in path.parts]
