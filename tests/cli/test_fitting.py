"""How an estimate is fitted to the compiler's output, and which spills are allowed."""

from types import SimpleNamespace

import pytest
import torch

from accel._calls.validate import validate
from accel._platform.device import TARGETS
from accel._samples.workload import Workload
from accel._tuning.config import Config
from accel.op_builder.attention.backends import splitk
from accel.op_builder.common.fitting import fitted

pytest.importorskip("triton")

from accel.kernels.runtime.usage import Usage, loop_spills
from ci.compile_kernels import is_kept

H100 = TARGETS["sm90"]


def choose(usages, programs=1, card=H100):
    """Fits kernels with `usages`, and returns the index chosen, its programs and the compiles."""
    configs = [Config(16, 256 >> i, 4, 3, programs) for i in range(len(usages))]
    by_keys, compiled = {x.block_n: usage for x, usage in zip(configs, usages, strict=True)}, set()

    def lower(config):
        compiled.add(config.block_n)
        kernel = SimpleNamespace(
            fits=lambda *_: True, usage=lambda *_: by_keys[config.block_n] or 1 / 0
        )
        return SimpleNamespace(config=config, kernel=kernel)

    config = fitted(lower, configs, card, torch.device("meta")).config
    return list(by_keys).index(config.block_n), config.programs_per_unit, len(compiled)


@pytest.mark.parametrize(
    ("spills", "chosen", "compiles"),
    [([0, 0], 0, 1), ([1, 40, 0, 0], 2, 3), ([90, 30, 50], 1, 3), ([90], 0, 1)],
)
def test_the_first_setting_with_no_spill_in_its_loop_is_taken(spills, chosen, compiles):
    assert choose([Usage(0, 255, 99, n) for n in spills]) == (chosen, 1, compiles)


def test_no_more_programs_are_launched_than_a_compute_unit_holds():
    assert choose([Usage(0, 168)] * 2, programs=4) == (0, 3, 1)
    assert choose([Usage(100 << 10, 64)] * 2, programs=4) == (0, 2, 1)


def test_a_setting_that_would_leave_one_wave_on_each_scheduler_is_passed_over():
    assert choose([Usage(0, 268), Usage(0, 200)], 4, TARGETS["gfx942"]) == (1, 2, 2)


def test_spills_never_change_a_batch_invariant_calls_tiles(monkeypatch):
    monkeypatch.setattr("accel.kernels.runtime.kernel.Kernel.fits", lambda *_: True)
    spilling = iter([Usage(0, 255, 99, 99), Usage()])
    monkeypatch.setattr("accel.kernels.runtime.kernel.Kernel.usage", lambda *_: next(spilling))
    configs, plain = (
        [Config(16, 64, 4, 3, 1), Config(16, 32, 4, 3, 1)],
        Workload((64,)).call("meta"),
    )
    calls = plain._replace(batch_invariant=True), plain
    assert [splitk.fitted(x, validate(x), H100, configs).config for x in calls] == configs


def test_only_the_spills_that_are_named_are_kept():
    assert is_kept("gfx1100: flash_jvp, 8/2 heads of 128, bfloat16")
    assert not is_kept("gfx942: flash_jvp, 8/2 heads of 128, bfloat16")
    assert not is_kept("gfx1100: 32/8 heads of 128, bfloat16")
    in_fp32 = "sm80: 64/8 heads of 128, float32"
    assert [is_kept(in_fp32, triton) for triton in [(3, 6), (3, 9)]] == [False, True]


@pytest.mark.parametrize(
    ("label", "product", "spill"),
    [
        (".L_x_1:", "HMMA.16816.F32", "LDL.LU R2, [R1]"),
        (".L_x_1:", "HGMMA.64x64x16.F32", "STL [R1], R0"),
        (".LBB0_4:", "v_wmma_f32_16x16x16_bf16", "scratch_load_b32 v1 ; 4-byte Folded Reload"),
    ],
)
def test_only_the_spills_among_the_products_count(label, product, spill):
    assert loop_spills("\n".join([spill, label, product, spill, spill, label, spill]), 7) == 2
    assert loop_spills("\n".join([spill, label, "FFMA"]), 7) == 7


def test_a_leaner_setting_that_does_not_compile_loses_nothing():
    assert choose([Usage(0, 255, 9, 9), None]) == (0, 1, 2)
