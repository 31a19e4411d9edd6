"""Checks of single arguments. Every error names the argument at fault."""

import numbers
from collections.abc import Collection, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)


class Shaped(Protocol):
    @property
    def shape(self) -> torch.Size: ...


def check_tensor(name: str, value: object, dtypes: Collection[torch.dtype], like: Any) -> Tensor:
    """`value` must be a plain tensor of one of `dtypes`, on the device of `like`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name}: expected a strided tensor, got a sparse or nested one")
    if value.dtype not in dtypes:
        expected = " or ".join([str(dtype) for dtype in dtypes])
        raise TypeError(f"{name}: expected dtype {expected}, got {value.dtype}")
    if value.device != like.device:
        raise ValueError(f"{name}: expected device {like.device}, got {value.device}")
    return value


def check_shape(name: str, tensor: Shaped, *axes: tuple[str, int | None]) -> None:
    """Each of `axes` is (label, size). A size of None matches any size."""
    if len(tensor.shape) != len(axes) or any(
        size is not None and size != actual
        for (_, size), actual in zip(axes, tensor.shape, strict=True)
    ):
        expected = ", ".join(label if size is None else f"{label}={size}" for label, size in axes)
        raise ValueError(f"{name}: expected shape [{expected}], got {list(tensor.shape)}")


def check_writable(name: str, tensor: Tensor) -> None:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(size > 1 and stride == 0 for size, stride in pairs):
        raise ValueError(f"{name}: expected memory for every element, got an expanded view")


def check_count(name: str, value: Any, least: int) -> Any:
    """Checks an integer >= `least`. A NumPy integer can overflow, so it is returned as an int."""
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name}: expected an int, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name}: expected at least {least}, got {value}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}: expected True or False, got {value!r}")


def check_out_dtype(value: object) -> None:
    if value is not None and value not in FLOATS:
        raise TypeError(f"out_dtype: expected one of {FLOATS} or None, got {value!r}")


def check_saved_version(name: str, found: object, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"{name}: expected saved version {expected}, got {found}; a newer accel may read it"
        )


def one_of(choices: Iterable[object]) -> str:
    """Joins choices for a message, as in "1, 2 or 4"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
