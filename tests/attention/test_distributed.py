import pytest

from tests.support.harness import ROOT, command


@pytest.mark.parametrize("ranks", [2, 4])
def test_processes_over_gloo_give_the_single_process_results(ranks):
    launch = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    env = {"ACCEL_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    worker = ROOT / "tests/support/distributed_worker.py"
    done = command("-m", "torch.distributed.run", *launch, worker, env=env, timeout=300)
    assert done.stdout.count("agrees") == ranks
