import os
import tempfile
from pathlib import Path

import pytest

from ci.environment import ROOT
from .engine import HAS_CUDA

_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}  # fmt: skip


def pytest_configure(config: pytest.Config) -> None:
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name, value in _VARIABLES.items():
        patch.setenv(name, value)
    if not HAS_CUDA:
        _install_host_platform(config, patch)


def _install_host_platform(config: pytest.Config, patch: pytest.MonkeyPatch) -> None:
    """Installs the plug-in in a folder that this process and its children search."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    metadata = Path(folder.name, "host_platform-0.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: host-platform\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nhost = ci.vllm.runner_ops:platform\n"
    )
    patch.syspath_prepend(folder.name)
    patch.setenv("PYTHONPATH", os.pathsep.join([folder.name, str(ROOT)]))
