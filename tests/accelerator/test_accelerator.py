"""The accelerator's methods and its builders, on the CPU and on any GPU at hand."""

from pathlib import Path

import pytest
import torch

import accel
from accel._platform.device import TARGETS
from accel.op_builder.common.hooks import Job
from accel.op_builder.registry import BUILT_IN, find_builder
from tests.support import oracle
from tests.support.harness import DEVICE, assert_matches, ints, qkv


@pytest.fixture(params=sorted({"cpu", DEVICE.type}))
def accelerator(request):
    return accel.get_accelerator(request.param)


def test_devices(accelerator):
    assert accelerator is accel.get_accelerator(accelerator.device())
    assert accelerator.is_available()
    accelerator.set_device(accelerator.current_device())
    assert accelerator.current_device() < accelerator.device_count()
    assert accelerator.on_accelerator(torch.empty(1, device=accelerator.current_device_name()))
    assert not accelerator.on_accelerator(torch.empty(1, device="meta"))
    assert accelerator.product_name()
    assert torch.bfloat16 in accelerator.supported_dtypes()
    assert torch.distributed.is_backend_available(accelerator.communication_backend_name())


def test_streams_and_events(accelerator):
    side, outer = accelerator.Stream(), accelerator.current_stream()
    start, end = (accelerator.Event(enable_timing=True) for _ in range(2))
    side.wait_stream(outer)
    with accelerator.stream(side):
        assert accelerator.current_stream() == side
        start.record()
        torch.ones(1 << 20, device=accelerator.device()).sum()
        end.record()
    outer.wait_event(side.record_event())
    accelerator.synchronize()
    assert accelerator.current_stream() == outer != side
    assert end.query()
    assert start.elapsed_time(end) > 0


def test_random_numbers(accelerator):
    accelerator.manual_seed(7)
    state = accelerator.get_rng_state()
    first = torch.rand(4, device=accelerator.device())
    accelerator.set_rng_state(state)
    assert torch.equal(torch.rand(4, device=accelerator.device()), first)
    accelerator.manual_seed_all(8)
    assert accelerator.initial_seed() == 8


def test_memory(accelerator):
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    block = torch.ones(64 << 20, device=accelerator.device())
    assert accelerator.memory_reserved() >= accelerator.memory_allocated() - (1 << 20)
    assert accelerator.memory_allocated() > before + block.nbytes // 2
    del block
    accelerator.empty_cache()
    assert accelerator.max_memory_allocated() > accelerator.memory_allocated() + (128 << 20)
    assert 0 < accelerator.available_memory() < accelerator.total_memory()


@pytest.mark.graphs
def test_graphs():
    accelerator, x = accel.get_accelerator(), torch.zeros(1, device=DEVICE)
    graph = accelerator.create_graph()
    with accelerator.capture_to_graph(graph):
        x += 1
    for _ in range(3):
        accelerator.replay_graph(graph)
    assert x.item() == 3


def test_a_cpu_refuses_graphs_rather_than_replaying_nothing():
    with pytest.raises(NotImplementedError, match="no graphs for cpu"):
        accel.get_accelerator("cpu").create_graph()


def test_the_main_job(accelerator, capsys):
    builder = accelerator.create_op_builder("SplitKAttentionBuilder")
    assert (
        type(builder) is accelerator.get_op_builder("splitk_attn") is accel.SplitKAttentionBuilder
    )
    assert (builder.NAME, builder.BUILD_VAR) == ("splitk_attn", "ACCEL_BUILD_SPLITK_ATTN")
    assert builder.absolute_name() == "accel.op_builder.splitk_attn"
    sources = [Path(x) for x in builder.sources()]
    assert {x.suffix for x in sources} == {".py", ".cpp", ".h"}
    assert all("@triton.jit" in x.read_text() for x in sources if x.suffix == ".py")
    assert builder.is_compatible(verbose=True)
    op = builder.load(verbose=True)
    assert "sdpa, reference" in capsys.readouterr().out
    assert op is accelerator.create_op_builder("splitk_attn").load()

    tensors, options = qkv(), {"kv_lens": ints([7, 40]), "block_table": ints([[1], [0]])}
    assert_matches(op.attention(*tensors, **options), oracle.attention(*tensors, **options)[0])


def test_an_unknown_builder_lists_the_known_ones(accelerator):
    with pytest.raises(ValueError, match=r"SplitKAttentionBuilder \(splitk_attn\), .* got 'Adam'"):
        accelerator.create_op_builder("Adam")


def test_a_builder_refuses_a_torch_device():
    with pytest.raises(TypeError, match=r"device: expected an accel\.Device"):
        accel.FlashAttentionBuilder("cpu")


@pytest.mark.parametrize(
    ("variables", "is_ahead"),
    [
        ({}, False),
        ({"ACCEL_BUILD_OPS": "1"}, True),
        ({"DS_BUILD_OPS": "ON"}, True),
        ({"ACCEL_BUILD_SPLITK_ATTN": "true", "ACCEL_BUILD_OPS": "0"}, True),
        ({"ACCEL_BUILD_SPLITK_ATTN": "0", "ACCEL_BUILD_OPS": "1"}, False),
        ({"ACCEL_BUILD_OPS": "no", "DS_BUILD_OPS": "1"}, False),
        ({"ACCEL_BUILD_OPS": "", "DS_BUILD_OPS": "1"}, True),
    ],
)
def test_build_flags_make_load_compile(monkeypatch, forgetful, variables, is_ahead):
    compiled, builder = [], accel.SplitKAttentionBuilder(TARGETS["sm90"])
    monkeypatch.setattr(builder, "jobs", lambda: [Job("one", compiled.append)])
    monkeypatch.setattr("accel.op_builder.common.triton_support.cannot_compile", lambda _: [])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert builder.load() is builder.load()
    assert compiled == [TARGETS["sm90"]] * is_ahead


def test_a_misspelt_build_flag_raises(monkeypatch, forgetful):
    monkeypatch.setenv("ACCEL_BUILD_OPS", "2")
    with pytest.raises(ValueError, match="ACCEL_BUILD_OPS: expected one of 1, true, on, yes, 0"):
        accel.SplitKAttentionBuilder().load()


@pytest.mark.parametrize("name", BUILT_IN)
def test_sources_hold_every_function_that_a_builder_compiles(name, monkeypatch):
    from accel.kernels.runtime.kernel import Kernel

    pending, files, builder = [], {}, find_builder(name)(TARGETS["sm90"])
    # Under Triton's interpreter, no job would choose a Gluon kernel.
    monkeypatch.setattr("accel._platform.env.interpreting", lambda: False)
    monkeypatch.setattr(Kernel, "fits", lambda *_: True)
    monkeypatch.setattr(Kernel, "binary", lambda kernel, *_: pending.append(kernel.function))
    for job in builder.jobs():
        job.compile(builder.device)
    while pending:
        function = pending.pop().fn
        if function not in files and function.__module__.startswith("accel."):
            files[function] = str(Path(function.__code__.co_filename).resolve())
            called = map(function.__globals__.get, function.__code__.co_names)
            pending += [x for x in called if hasattr(x, "arg_names")]
    assert len(set(files.values())) > 3
    assert set(files.values()) <= set(builder.sources())
