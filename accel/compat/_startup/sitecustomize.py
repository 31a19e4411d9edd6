"""Installs accel's fronts in each Python process that `accel run` starts, children included.

`accel run` puts this folder on PYTHONPATH, and Python then imports this file as it starts. Nothing
here imports torch: a program may first set variables that torch reads, or may never need torch.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_FOLDER = Path(__file__).resolve().parent
_ANNOUNCED = "_ACCEL_RUN_ANNOUNCED"  # Children inherit the variable, and so stay quiet.


class _InstallAfterTorch:
    """Calls `install` once torch is imported, or once accel is if accel imported torch."""

    def __init__(self) -> None:
        self.is_searching = self.is_importing = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in ("torch", "accel") or self.is_searching or self.is_importing:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            self.is_importing = True
            try:
                execute(module)
            finally:
                self.is_importing = False
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                importlib.import_module("accel.compat").install()

        vars(spec.loader)["exec_module"] = execute_and_install
        return spec


def _load(spec: ModuleSpec | None) -> ModuleType:
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _has_this_accel() -> bool:
    """False in a child that uses another environment's Python, which is then left alone."""
    spec = importlib.util.find_spec("accel")
    return bool(spec and spec.origin and Path(spec.origin).resolve().parent == _FOLDER.parents[1])


def _start() -> None:
    if _has_this_accel():
        # Importing the finder by name would import accel, and so torch.
        name, file = "accel.compat._aliases.finder", _FOLDER.parent / "_aliases" / "finder.py"
        notice = _load(importlib.util.spec_from_file_location(name, file)).add_aliases()
        sys.meta_path.insert(0, _InstallAfterTorch())
        if notice and _ANNOUNCED not in os.environ:
            os.environ[_ANNOUNCED] = "1"
            print(notice, file=sys.stderr)

    # This file hides any sitecustomize that the environment has, so that one is run here.
    folders = [Path(x).resolve() for x in sys.path]
    later = [str(x) for x in folders[folders.index(_FOLDER) :] if x != _FOLDER]
    if hidden := PathFinder.find_spec("sitecustomize", later):
        _load(hidden)


if __name__ == "sitecustomize":
    _start()
