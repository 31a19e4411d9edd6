import importlib.util

import pytest

from tests.support.harness import ROOT, command


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_zero_trains_with_our_builder_as_torch_does_with_sdpa():
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"]
    env = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    worker = ROOT / "tests/support/deepspeed_worker.py"
    done = command("-m", "torch.distributed.run", *launch, worker, 1, 2, 3, env=env, timeout=300)
    assert done.stdout.count("agrees") == 3
