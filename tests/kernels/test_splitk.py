"""The grid, the kernel variants and the sharing of work."""

from dataclasses import replace

import pytest
import torch

import accel
from accel._calls.validate import validate
from accel._platform.device import TARGETS, capabilities, describe
from accel._samples.workload import Workload
from accel._tuning.config import Config
from accel.op_builder.attention.backends.splitk import fitted
from accel.op_builder.common import triton_support
from tests.support import oracle
from tests.support.harness import DEVICE, assert_matches, ints, python, qkv

H100 = TARGETS["sm90"]
CONFIG = Config(16, 64, 4, 3, 1)
DEEP = replace(CONFIG, num_stages=4)


def lowered(workload, config=CONFIG, **options):
    from accel.kernels.splitk.launch import SplitK

    call = workload.call("meta")._replace(**options)
    return SplitK(call, validate(call), H100, config)


@pytest.mark.parametrize("config", [CONFIG, DEEP])
@pytest.mark.parametrize("page_size", [0, 16])
def test_lengths_and_batch_sizes_share_one_kernel(page_size, config):
    lengths = [1, 2, 15, 16, 17, 64, 255, 256, 1000, 2048, 100_000]
    workloads = [Workload((n,) * b, page_size=page_size) for n in lengths for b in (1, 2, 16, 33)]
    assert len({lowered(workload, config).kernel for workload in workloads}) == 1


def test_scratch_does_not_grow_with_capacity_or_batch():
    sizes = {
        lowered(Workload((n,) * b)).scratch_floats for n in (1 << 13, 1 << 20) for b in (1, 512)
    }
    assert len(sizes) == 1
    assert 0 < 4 * sizes.pop() < 1 << 20


@pytest.mark.parametrize(
    ("batch", "keys", "workers"),
    [
        (1, 64, 1),
        (1, 8192, 16),
        (3, 1024, 15),
        (9, 1024, 9),
        (9, 6000, 16),
        (64, 4096, 16),
        (256, 256, 32),
    ],
)
def test_the_rule_for_workers(batch, keys, workers):
    assert lowered(Workload((keys,) * batch)).grid.workers == workers


@pytest.mark.parametrize(
    ("batch", "keys", "is_paired"), [(33, 1024, True), (32, 1024, False), (33, 1025, False)]
)
def test_only_many_short_sequences_pair_programs(batch, keys, is_paired):
    assert lowered(Workload((keys,) * batch)).grid.is_paired == is_paired


@pytest.mark.parametrize(
    ("config", "page_size", "stages"),
    [(DEEP, 0, 3), (DEEP, 16, 0), (CONFIG, 0, 0), (replace(DEEP, programs_per_unit=2), 0, 0)],
)
def test_paired_programs_shorten_only_a_deep_dense_pipeline(config, page_size, stages):
    assert lowered(Workload((64,), page_size=page_size), config).variant.paired_stages == stages


@pytest.mark.parametrize("options", [{"num_splits": 2}, {"batch_invariant": True}])
def test_fixed_splits_compile_one_pipeline(options):
    assert lowered(Workload((64,)), DEEP, **options).variant.paired_stages == 0


@pytest.mark.parametrize("cache", [None, "int8"])
@pytest.mark.parametrize("lens", [(300, 0, 64, 65, 1, 129, 200), (700, 90)])
def test_both_pipelines_of_one_kernel_are_right(lens, cache):
    call = Workload(lens, 4, 2, 64, torch.float16, cache=cache).call(DEVICE)
    card = replace(triton_support.scheduled_as(describe(DEVICE)), compute_units=4)
    launch = fitted(call, validate(call), card, [replace(DEEP, block_n=32)])
    assert launch.variant.paired_stages == 3
    assert launch.grid.is_paired == (len(lens) > 2)
    assert_matches(launch.bind()(call)[0], oracle.attention(*call[:3], **call.options)[0])


def test_a_window_is_split_by_its_own_size():
    assert lowered(Workload((100_000,)), window=(127, 0)).grid.workers == 2


def test_forced_splits():
    assert lowered(Workload((4096,) * 3), num_splits=5).grid == (15, 5, False)
    assert lowered(Workload((4096,) * 3), num_splits=1).scratch_floats == 0


def test_64_bit_units_and_strides(triton, monkeypatch):
    from accel.kernels.splitk import launch as splitk_launch

    assert lowered(Workload((1 << 22,) * 2)).variant.wide
    choose = splitk_launch._variant
    monkeypatch.setattr(splitk_launch, "_variant", lambda *x: replace(choose(*x), wide=True))
    tensors, lens = qkv(batch=3, queries=20, keys=300), ints([300, 0, 41])
    assert_matches(
        triton.unchecked(*tensors, kv_lens=lens), oracle.attention(*tensors, kv_lens=lens)[0]
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("lens", "window"), [([2000] + [20] * 7, None), ([2000] * 3, None), ([2000, 1500], (300, 0))]
)
def test_programs_get_equal_shares_and_skip_what_they_cannot_see(triton, monkeypatch, lens, window):
    from triton.runtime.interpreter import InterpreterBuilder

    dots, dot = {}, InterpreterBuilder.create_dot

    def counted(builder, *args):
        dots[builder.grid_idx] = dots.get(builder.grid_idx, 0) + 1
        return dot(builder, *args)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", counted)
    tensors = qkv(len(lens), keys=2000, heads=1, kv_heads=1, dim=128, dtype=torch.float16)
    options = {"kv_lens": ints(lens), "window": window}
    triton.check(*tensors, **options)

    tile = accel.explain(*tensors, **options, backend="triton").tiles.block_n
    tiles = sum(-(-min(n, window[0] + 1 if window else n) // tile) for n in lens)
    assert sum(dots.values()) == 2 * tiles
    assert len(dots) == 4  # The interpreter stands for a card with four compute units.
    assert max(dots.values()) / 2 <= (tiles + len(lens)) / len(dots) + 1


@pytest.mark.parametrize("limit", [101376, 65536])
def test_tiles_shrink_to_fit_the_card(limit):
    python(
        """
        import sys
        from dataclasses import replace
        from accel._platform.device import TARGETS
        from accel._tuning.config import Config
        from accel._calls.validate import validate
        from accel._samples.workload import Workload
        from accel.op_builder.attention.backends.splitk import fitted

        card = replace(TARGETS["sm86"], shared_memory=int(sys.argv[1]))
        call, config = Workload((64,), head_dim=256).call("meta"), Config(16, 64, 4, 3, 1)
        launch = fitted(call, validate(call), card, [config])
        assert launch.config != config
        assert launch.kernel.binary(card, call.q.device).metadata.shared <= card.shared_memory
        """,
        limit,
        env={"TRITON_INTERPRET": None},
    )


@pytest.mark.gpu
def test_a_shrunken_tile_is_right():
    call = Workload((999, 5), head_dim=256).call(DEVICE)
    launch = fitted(call, validate(call), replace(describe(DEVICE), shared_memory=65536), [CONFIG])
    assert launch.config != CONFIG
    assert_matches(launch.bind()(call)[0], oracle.attention(*call[:3], **call.options)[0])


def test_when_no_tile_fits_the_backend_says_so(monkeypatch):
    monkeypatch.setattr("accel.kernels.runtime.kernel.Kernel.fits", lambda *_: False)
    call = Workload((64,)).call("meta")
    with pytest.raises(accel.BackendError, match="no tile fits in 232448 bytes"):
        fitted(call, validate(call), H100, [CONFIG])


def test_our_launch_passes_what_tritons_own_does():
    """The call path skips `binary[grid]`, so this holds it to each release's calling convention."""
    python(
        """
        import torch
        from accel._platform.device import TARGETS
        from accel.kernels.attention import merge
        from accel.kernels.runtime import kernel as launch

        kernel, calls = merge.declare(torch.float16, torch.float32, 64), []
        binary = kernel.binary(TARGETS["sm80"], torch.device("meta"))
        binary.module, binary.function = "loaded", 123
        # Triton 3.4 has `run` as a plain attribute.
        vars(binary).update(dict.fromkeys(("run", "_run"), lambda *args: calls.append(args)))
        launch._load = lambda *_: binary
        tensors = [torch.empty(1)] * 4
        kernel.bind(torch.device("cpu"), 7, 1, 2)(99, tensors)
        binary[7, 1, 1]((tensors[0].data_ptr(),) * 4, 1, 2, stream=99)
        ours, theirs = (call[:6] + call[9:] for call in calls)  # Between are the profiler's hooks.
        assert ours == theirs, calls
        """,
        env={"TRITON_INTERPRET": None},
    )


@pytest.mark.parametrize(
    ("dim", "cache"), [(128, None), (72, None), (160, "int4_g2"), (96, "mxfp4"), (72, "fp8")]
)
def test_heads_multiplied_in_pieces(dim, cache):
    """With the portable decoders, which NVIDIA's cards otherwise never run."""
    workload = Workload((99, 5), 4, 2, dim, torch.float16, page_size=16, cache=cache)
    call, card = workload.call(DEVICE), replace(TARGETS["gfx1100"], compute_units=4)
    launch = fitted(call, validate(call), card, [Config(16, 32, 4, 1, 1, block_k=64)])
    assert launch.variant.block_k == 64
    assert_matches(launch.bind()(call)[0], oracle.attention(*call[:3], **call.options)[0])


@pytest.mark.parametrize("cache", ["int4", "int4_g2", "int8", "fp8_static", "fp8_e5m2", "mxfp4"])
@pytest.mark.parametrize("page_size", [0, 16])
def test_narrow_tiles(cache, page_size):
    from accel.kernels.runtime.kernel import TRITON_VERSION

    workload = Workload((199, 5), 6, 2, 64, torch.float16, page_size=page_size, cache=cache)
    call = workload.call(DEVICE)
    card = triton_support.scheduled_as(describe(DEVICE))
    launch = fitted(call, validate(call), card, [Config(16, 32, 1, 3, 2)])
    is_offered = capabilities(card).has_narrow_mma and TRITON_VERSION >= (3, 6)
    assert launch.variant.block_m == (8 if is_offered else 16)
    assert_matches(launch.bind()(call)[0], oracle.attention(*call[:3], **call.options)[0])


def test_a_batch_invariant_call_never_takes_narrow_tiles():
    assert not lowered(Workload((99,), cache="int4"), batch_invariant=True).variant.transposed


@pytest.mark.parametrize(
    ("dim", "cache", "is_kept"), [(128, "int4", True), (64, "int4", False), (32, "int8", False)]
)
def test_kpack_never_reaches_a_dot_product_that_is_too_short_for_it(dim, cache, is_kept):
    from accel.kernels.splitk.launch import SplitK

    call = Workload((99,), head_dim=dim, cache=cache).call("meta")
    config = replace(CONFIG, options=(("kpack", 2),))
    launch = SplitK(call, validate(call), TARGETS["gfx942"], config)
    assert (("kpack", 2) in launch.kernel.options) == is_kept == (launch.config == config)
