"""Copies of records, for paths on which `dataclasses.replace` and `copy.copy` are too slow."""

from typing import Any, TypeVar

Record = TypeVar("Record")


def changed(record: Record, **fields: Any) -> Record:
    new = object.__new__(type(record))
    vars(new).update(vars(record), **fields)
    return new
