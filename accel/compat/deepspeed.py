"""An accelerator for `deepspeed.accelerator.set_accelerator` that also has accel's op builders."""

import functools
from typing import Any

import deepspeed.accelerator

from accel._platform.plugins import PluginError
from accel.op_builder.builder import OpBuilder
from accel.op_builder.registry import find_builder

__all__ = ["get_accelerator"]


def get_accelerator() -> Any:
    """A copy of DeepSpeed's current accelerator that looks up accel's op builders first."""
    own = deepspeed.accelerator.get_accelerator()
    if isinstance(own, _WithBuilders):
        return own
    kind: type = type(own)
    extended: Any = object.__new__(_extended(kind))
    vars(extended).update(vars(own))
    return extended


class _WithBuilders:
    def __reduce__(self) -> tuple[Any, ...]:
        return get_accelerator, ()  # Pickle cannot name a class that is made at run time.

    def get_op_builder(self, class_name: str) -> Any:
        return _ours(class_name) or super().get_op_builder(class_name)  # type: ignore[misc]

    def create_op_builder(self, class_name: str = "", *, op_name: str = "") -> Any:
        if bool(class_name) == bool(op_name):  # DeepSpeed's accelerators differ on the keyword.
            raise TypeError("class_name, op_name: expected a builder's name in one of the two")
        name = class_name or op_name
        builder = _ours(name)
        return builder() if builder else super().create_op_builder(name)  # type: ignore[misc]


@functools.cache
def _extended(kind: type) -> type:
    """Subclasses `kind`, since DeepSpeed calls methods that only some of its accelerators have."""
    return type(kind.__name__, (_WithBuilders, kind), {})


def _ours(name: str) -> type[OpBuilder] | None:
    try:
        return find_builder(name)
    except PluginError:
        raise
    except ValueError:
        return None
