import sys

import pytest

from accel.compat._aliases import finder


def alias_names():
    return [name for name in sys.modules if name.partition(".")[0] in finder._RELEASES]


@pytest.fixture
def unimported(monkeypatch):
    """As in a process that has imported neither the aliases nor the real packages."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    real = {name: sys.modules.pop(name) for name in alias_names()}
    yield
    for name in alias_names():
        del sys.modules[name]
    sys.modules.update(real)


@pytest.fixture
def aliases(unimported):
    finder.add_aliases()
