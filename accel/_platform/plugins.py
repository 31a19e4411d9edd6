"""Finds plug-in classes through entry points, and isolates their failures."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

OWN_DISTRIBUTION = "accel-hal"


class PluginError(ValueError):
    """A plug-in that was asked for does not work."""

    def __init__(self, plugin: Plugin, fault: str) -> None:
        super().__init__(f"plug-in {plugin.name!r} of {plugin.distribution} is broken: {fault}")
        self.plugin, self.fault = plugin, fault

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args  # A Plugin means nothing in another process.


@dataclass(eq=False)
class Plugin:
    group: EntryPoints
    name: str
    target: str
    """The class's path, such as "package.module:Class"."""
    distribution: str
    fault: str | None = None
    """Why the plug-in is unusable in this process, once a fault has been found."""
    _loaded: Any = None

    @property
    def class_name(self) -> str:
        return re.split(r"[:.]", self.target)[-1]

    @property
    def is_built_in(self) -> bool:
        return self.distribution == OWN_DISTRIBUTION

    def load(self) -> Any:
        """The plug-in's class, which is imported on first use."""
        if self.fault is not None:
            raise PluginError(self, self.fault)
        if self._loaded is None:
            try:
                with self.blamed(f"importing {self.target}"):
                    found = pkgutil.resolve_name(self.target)
                with self.blamed(f"checking {self.target}"):
                    self.group.check(self.name, found)
            except PluginError as error:
                # A module that calls accel during its own import may still define the class later.
                self.fault = None if self._is_being_imported() else error.fault
                raise
            self._loaded = found
        return self._loaded

    def _is_being_imported(self) -> bool:
        spec = getattr(sys.modules.get(self.target.partition(":")[0]), "__spec__", None)
        return getattr(spec, "_initializing", False)

    @contextlib.contextmanager
    def blamed(self, action: str) -> Iterator[None]:
        """Turns whatever another package's code raises, even SystemExit, into a PluginError."""
        try:
            yield
        except (KeyboardInterrupt, PluginError):
            raise
        except BaseException as error:
            if self.is_built_in:
                raise
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise PluginError(self, f"{action} raised {cause}") from error


class EntryPoints:
    """One entry-point group. Metadata is read, and plug-ins imported, only on demand."""

    def __init__(
        self,
        name: str,
        check: Callable[[str, Any], None],
        built_in: Mapping[str, str],
        reserved: Collection[str] = (),
        has_class_names: bool = False,
    ) -> None:
        """`check` takes an entry point's name and object, and raises if they are invalid."""
        self.name, self.check, self._reserved = name, check, reserved
        self._has_class_names = has_class_names  # Whether class names are look-up keys too.
        self.built_in = [Plugin(self, *entry, OWN_DISTRIBUTION) for entry in built_in.items()]

    @functools.cached_property
    def plugins(self) -> list[Plugin]:
        """Built-in plug-ins, then the rest by distribution. In a name clash, the first wins."""
        plugins = self.built_in + sorted(self._installed(), key=lambda x: (x.distribution, x.name))
        owners = dict.fromkeys(self._reserved, OWN_DISTRIBUTION)
        for plugin in plugins:
            names = (plugin.name, plugin.class_name) if self._has_class_names else (plugin.name,)
            if taken := next((name for name in names if name in owners), None):
                plugin.fault = f"the name {taken!r} belongs to {owners[taken]}"
            elif plugin.fault is None:
                owners |= dict.fromkeys(names, plugin.distribution)
        return plugins

    def _installed(self) -> Iterator[Plugin]:
        # accel's own metadata may be absent or stale, so `built_in` replaces it.
        seen = {OWN_DISTRIBUTION}
        for distribution in importlib.metadata.distributions():
            try:
                if f"[{self.name}]" not in (distribution.read_text("entry_points.txt") or ""):
                    continue
                owner = re.sub(r"[-_.]+", "-", distribution.metadata["Name"]).lower()
            except (OSError, ValueError, TypeError, KeyError):
                continue  # A partial install, whose metadata names no package.
            if owner in seen:  # A second copy of the package, later on sys.path.
                continue
            seen.add(owner)
            try:
                entries = distribution.entry_points.select(group=self.name)
            except (ValueError, TypeError) as error:
                yield Plugin(self, owner, "", owner, f"its entry points cannot be read: {error}")
            else:
                yield from (Plugin(self, entry.name, entry.value, owner) for entry in entries)


def check_subclass(found: object, base_name: str) -> None:
    """The base class is given by name, because this layer must not import higher ones."""
    base = pkgutil.resolve_name(f"accel:{base_name}")
    if not (isinstance(found, type) and issubclass(found, base)):
        raise TypeError(f"expected a subclass of accel.{base_name}, got {found!r}")
