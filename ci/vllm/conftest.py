import os
import tempfile
from pathlib import Path

import pytest

from ci.environment import ROOT

_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}  # fmt: skip


def pytest_configure(config: pytest.Config) -> None:
    """Installs the platform plug-in, in a folder that this process and its children search."""
    folder, patch = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)
    metadata = Path(folder.name, "host_platform-0.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: host-platform\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nhost = ci.vllm.runner_ops:platform\n"
    )
    patch.syspath_prepend(folder.name)
    patch.setenv("PYTHONPATH", os.pathsep.join([folder.name, str(ROOT)]))
    for name, value in _VARIABLES.items():
        patch.setenv(name, value)
