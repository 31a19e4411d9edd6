"""What the kernels need from each vendor's compiler, checked with no GPU."""

from dataclasses import replace

import pytest

from accel._platform.device import TARGETS
from accel._platform.vendors import GPU_VENDORS
from accel._tuning.lookup import shipped_row
from ci import fences
from tests.support.harness import command

GOOD = {
    "gfx942": "global_store vmcnt(0) s_barrier global_atomic_add buffer_inv s_barrier global_load",
    "gfx1100": "global_store vscnt null, 0x0 s_barrier global_atomic_add gl1_inv s_barrier gl0_inv",
    "sm80": "st.global bar.sync atom.global.acq_rel bar.sync ld.global",
    "bmg": "i32 0 release barrier atomicrmw add i32 1 acq_rel\ni32 0 acquire",
}


@pytest.mark.parametrize(
    ("arch", "fence"),
    [
        ("gfx942", "vmcnt(0)"),
        ("gfx1100", "gl0_inv"),
        ("sm80", "bar.sync"),
        ("bmg", "release"),
        ("bmg", "acquire"),
    ],
)
def test_a_missing_fence_is_noticed(arch, fence):
    def missing(text):
        return fences.missing(arch, dict.fromkeys(("amdgcn", "ptx", "llir"), text))

    assert missing(GOOD[arch]) is None
    assert missing(GOOD[arch].replace(fence, "", 1))


def test_the_fp32_jvp_does_not_abort_the_compiler():
    only = ["--only", "flash_jvp.* 128, float32"]
    done = command("-m", "ci.compile_kernels", "sm86", *only, env={"TRITON_INTERPRET": None})
    assert done.stdout.endswith("1 passed, 0 failed\n")


@pytest.mark.parametrize(("triton", "spelt"), [((3, 5), "large"), ((3, 6), "256")])
def test_a_rows_grf_mode_suits_any_triton(triton, spelt):
    values = [GPU_VENDORS["xpu"].spelt_for(triton, x) for x in ("large", "256", "auto")]
    assert values == [spelt, spelt, "auto"]


@pytest.mark.parametrize("card", ["NVIDIA H200", "NVIDIA GH200 480GB", ""])
def test_a_card_takes_its_architectures_measured_rows_before_an_estimate(card):
    key = ("cache", "4-bit"), ("head_dim", 256), ("rows", 16), ("paged", False)
    row = shipped_row(replace(TARGETS["sm90"], name=card), "splitk_attn", key)
    assert "H100" in row.measured[0]
