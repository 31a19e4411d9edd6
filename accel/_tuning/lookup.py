"""Finds a call's row: in the user's table, then by device, by architecture and by vendor."""

from __future__ import annotations

import functools
import re
import warnings
from dataclasses import replace
from pathlib import Path

from accel import _env
from accel._device import Device
from accel._tuning import table
from accel._tuning.table import Row, Shape

SHIPPED = Path(__file__).parent / "tables"


def file_name(device: Device) -> str:
    """For example, sm90-nvidia-h200.json."""
    return "-".join(re.findall(r"[a-z0-9]+", f"{device.arch} {device.name}".lower())) + ".json"


def user_table(device: Device) -> Path:
    return _env.tuning_dir() / file_name(device)


def tuned_devices(target: Device) -> list[Device]:
    """`target`, and a card of its architecture for each table that has its own rows."""
    paths = [p for d in (SHIPPED, _env.tuning_dir()) for p in d.glob(f"{target.arch}-*.json")]
    names = sorted({path.stem.removeprefix(f"{target.arch}-") for path in paths})
    return [target, *(replace(target, name=name) for name in names)]


def find_row(device: Device, op: str, shape: Shape) -> Row:
    return _find_row(user_table(device), device, op, shape)


def shipped_row(device: Device, op: str, shape: Shape) -> Row:
    return next(row for row in _shipped_rows(device) if row.covers(op, shape))


@functools.cache
def _find_row(path: Path, device: Device, op: str, shape: Shape) -> Row:
    own = next((row for row in _user_rows(path, device.vendor) if row.covers(op, shape)), None)
    return own or shipped_row(device, op, shape)


@functools.cache
def _user_rows(path: Path, vendor: str) -> list[Row]:
    try:
        return table.read(path, vendor, f"user's table {path}")
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, table.TableError) as error:
        warnings.warn(f"Ignoring the tuning table {path}: {error}", stacklevel=1)
        return []


@functools.cache
def _shipped_rows(device: Device) -> list[Row]:
    levels = {
        file_name(device): "device",
        f"{device.arch}.json": "architecture",
        f"{device.vendor}.json": "vendor",
    }
    return [
        row
        for name, level in levels.items()
        if (SHIPPED / name).exists()
        for row in table.read(SHIPPED / name, device.vendor, f"{level} table {name}")
    ]
