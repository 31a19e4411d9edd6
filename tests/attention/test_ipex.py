import pytest
import torch

import accel
from accel._samples.workload import Workload
from tests.support import oracle
from tests.support.harness import DEVICE, assert_matches, python

MATCHING = ".".join(torch.__version__.split(".")[:2]) + ".0"
SURVIVES = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import torch, accel
    print(accel.get_accelerator().name)
    for keys in (20, 30):  # Too many queries for the native backend.
        x = torch.ones(1, keys, 1, 8)
        assert torch.equal(accel.attention(x, x, x), x)
    print(accel.explain(x, x, x))
"""


@pytest.mark.parametrize(
    ("version", "body", "reason", "warnings"),
    [
        ("2.1.0", "import os; os._exit(9)", "IPEX 2.1.0 does not match torch", 0),
        (MATCHING + "+xpu", "import os; os._exit(9)", "was not built for the cpu", 0),
        (MATCHING, "raise SystemExit(127)", "fails with status 127", 1),
        (MATCHING, "raise OSError('libmkl.so is missing')", "OSError: libmkl.so is missing", 1),
        (MATCHING, "import os; os.abort()", "fails with status -6", 1),
    ],
)
def test_a_mismatched_or_broken_ipex_is_survived(tmp_path, version, body, reason, warnings):
    name = "intel_extension_for_pytorch"
    (tmp_path / f"{name}.py").write_text(body)
    (tmp_path / f"{name}-{version}.dist-info").mkdir()
    (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(
        f"Name: {name}\nVersion: {version}"
    )
    done = python(SURVIVES, tmp_path, cwd=tmp_path)
    assert done.stdout.split()[:3] == [accel.get_accelerator().name, "backend:", "sdpa"]
    assert reason in done.stdout
    assert done.stderr.count("FallbackWarning: ") == warnings


@pytest.mark.ipex
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("lens", "page_size", "op"),
    [
        ((5000, 77), 16, "single_query_cached_kv_attention"),
        ((2049,), 128, "single_query_cached_kv_attention"),
        ((5000, 77), 48, "flash_attention"),
        ((5000, 0), 16, "flash_attention"),
        ((50, 77), 16, "flash_attention"),
    ],
)
def test_real_ipex_reads_pages_in_place_where_that_is_right_and_faster(lens, page_size, op):
    call = Workload(lens, 6, 2, 72, torch.float32, page_size=page_size).call(DEVICE)
    options = call.options | {"scale": 0.3, "causal": True}
    with torch.profiler.profile() as profile:
        out = accel.attention(*call[:3], backend="ipex", **options)
    assert f"torch_ipex::{op}" in {event.name for event in profile.events()}
    assert_matches(out, oracle.attention(*call[:3], **options)[0])
