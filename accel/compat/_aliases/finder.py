"""Makes other packages' names importable, and gives those packages distribution metadata.

`accel run` loads this file as each Python process starts, so it imports neither accel nor torch.
"""

import functools
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple


class _Release(NamedTuple):
    distribution: str
    version: str


_FLASH_ATTN_3 = _Release("flash_attn_3", "3.0.0+accel")
_RELEASES = {
    "flash_attn": _Release("flash_attn", "2.8.3+accel"),
    "flash_attn_3": _FLASH_ATTN_3,
    "flash_attn_interface": _FLASH_ATTN_3,
    "xformers": _Release("xformers", "0.0.35+accel"),
}

# Each alias offers the `__all__` of these modules of accel.compat. A later module's names win.
_FMHA = ("xformers", "_aliases.fmha")
_SOURCES: dict[str, tuple[str, ...]] = {
    "flash_attn": ("flash_attn",),
    "flash_attn.bert_padding": ("_aliases.bert_padding",),
    "flash_attn.flash_attn_interface": ("flash_attn", "_aliases.flash_attn_passes"),
    "flash_attn.layers": (),
    "flash_attn.layers.rotary": ("_aliases.rotary",),
    "flash_attn.ops": (),
    "flash_attn.ops.triton": (),
    "flash_attn.ops.triton.rotary": ("_aliases.rotary",),
    "flash_attn_3": (),
    "flash_attn_3.flash_attn_interface": ("_aliases.flash_attn_3",),
    "flash_attn_interface": ("_aliases.flash_attn_3",),
    "xformers": (),
    "xformers.ops": (*_FMHA, "_aliases.xformers_helpers", "_aliases.swiglu"),
    "xformers.ops.fmha": _FMHA,
    "xformers.ops.fmha.attn_bias": ("xformers.attn_bias",),
    "xformers.ops.fmha.common": ("xformers.common",),
    "xformers.ops.fmha.cutlass": ("_aliases.fmha_op",),
    "xformers.ops.fmha.flash": ("_aliases.fmha_op",),
    "xformers.ops.fmha.triton_splitk": ("xformers.triton_splitk",),
    "xformers.ops.swiglu_op": ("_aliases.swiglu",),
}


def add_aliases() -> str | None:
    """Puts the aliases first on the import path. Returns a notice if they hide a real package."""
    if _FINDER in sys.meta_path:
        return None
    if imported := [name for name in _RELEASES if sys.modules.get(name) is not None]:
        raise RuntimeError(
            f"accel cannot stand in for what is already imported: {', '.join(imported)}. Call "
            "accel.compat.install() before that import, or start the program with `accel run`"
        )
    for name in _RELEASES:
        sys.modules.pop(name, None)  # An entry of None would block the import.
    hidden = [name for name in _RELEASES if _is_installed(name)]
    sys.meta_path.insert(0, _FINDER)
    return f"accel is replacing the installed {', '.join(hidden)}" if hidden else None


def _is_installed(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None  # A bare folder of that name has no origin.


class _Finder:
    """The finder and loader of the aliases, in the protocols of `importlib`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _SOURCES:
            # Python discards an AttributeError's message in `from module import name`, but for a
            # package it first tries the name as a submodule, which raises the error below.
            return ModuleSpec(name, self, origin="accel", is_package=True)  # type: ignore[arg-type]
        parent, _, child = name.rpartition(".")
        if parent in _SOURCES and not _is_probe():
            raise ModuleNotFoundError(_lack(sys.modules[parent], child))
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, offered = module.__name__, {}
        sources = [importlib.import_module(f"accel.compat.{x}") for x in _SOURCES[name]]
        for source in sources:
            offered.update({x: getattr(source, x) for x in source.__all__})
        # A front's own submodules give way to their aliases.
        offered = {x: value for x, value in offered.items() if not isinstance(value, ModuleType)}
        vars(module).update(offered, __all__=[*offered, *_children(name)])
        vars(module)["__getattr__"] = functools.partial(_missing_attribute, module, sources)
        if name in _RELEASES:
            vars(module)["__version__"] = _RELEASES[name].version

    def find_distributions(
        self, context: metadata.DistributionFinder.Context | None = None
    ) -> Iterator[metadata.Distribution]:
        context = context or metadata.DistributionFinder.Context()
        if context.path != sys.path:  # An installer is asking what one folder holds.
            return
        wanted = context.name and re.sub(r"[-_.]+", "_", context.name).lower()
        for release in dict.fromkeys(_RELEASES.values()):
            if not wanted or wanted == release.distribution:
                yield _Distribution(release)


class _Distribution(metadata.Distribution):
    def __init__(self, release: _Release) -> None:
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {release.distribution}\n"
            f"Version: {release.version}\nSummary: accel stands in for this package\n",
            "top_level.txt": "\n".join(x for x in _RELEASES if _RELEASES[x] == release),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


def _is_probe() -> bool:
    """Whether the search began in `importlib.util.find_spec`, whose callers expect None."""
    return bool(sys._getframe(3).f_globals.get("__name__") == "importlib.util")


def _children(name: str) -> list[str]:
    return [x.rpartition(".")[2] for x in _SOURCES if x.rpartition(".")[0] == name]


def _missing_attribute(module: ModuleType, sources: Sequence[ModuleType], name: str) -> Any:
    if name in _children(module.__name__):
        return importlib.import_module(f"{module.__name__}.{name}")
    if re.match("_[^_]", name):  # Programs also import a few of the originals' private names.
        for source in sources:
            if hasattr(source, name):
                return getattr(source, name)
    raise AttributeError(_lack(module, name))


def _lack(module: ModuleType, name: str) -> str:
    package = module.__name__.partition(".")[0]
    offered = ", ".join(sorted(vars(module).get("__all__", ())))
    return (
        f"accel stands in for {package} here, and has no {module.__name__}.{name}. "
        f"Its {module.__name__} offers: {offered}"
    )


_FINDER = _Finder()
