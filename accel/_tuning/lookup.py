"""Finds a call's row: in the user's table, then among measured rows, and else from the model."""

import functools
import re
import warnings
from dataclasses import replace
from pathlib import Path

from accel._platform import env
from accel._platform.device import Device
from accel._platform.vendors import find_vendor
from . import model, table
from .kernels import TuningKey, honoured
from .table import Row

SHIPPED = Path(__file__).parent / "tables"


def file_name(device: Device) -> str:
    """The name of a device's own table, such as sm90-nvidia-h200.json."""
    return "-".join(re.findall(r"[a-z0-9]+", f"{device.arch} {device.name}".lower())) + ".json"


def user_table(device: Device) -> Path:
    return env.tuning_dir() / file_name(device)


def tuned_devices(target: Device) -> list[Device]:
    """`target`, plus each card of that architecture that has a shipped or a user's table."""
    paths = [p for d in (SHIPPED, env.tuning_dir()) for p in d.glob(f"{target.arch}-*.json")]
    names = sorted({path.stem.removeprefix(f"{target.arch}-") for path in paths})
    return [target, *(replace(target, name=name) for name in names)]


def find_row(device: Device, op: str, key: TuningKey) -> Row:
    return _find_row(user_table(device), device, op, key)


def shipped_row(device: Device, op: str, key: TuningKey) -> Row:
    measured = next((row for row in _measured_rows(device) if row.covers(op, key)), None)
    return measured or model.estimate(device, op, key)


@functools.cache
def _find_row(path: Path, device: Device, op: str, key: TuningKey) -> Row:
    own = next((row for row in _user_rows(path, device.vendor) if row.covers(op, key)), None)
    return own or shipped_row(device, op, key)


@functools.cache
def _user_rows(path: Path, vendor: str) -> list[Row]:
    try:
        return [_honoured(row, vendor) for row in table.read(path, vendor, f"user's table {path}")]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, table.TableError) as error:
        warnings.warn(f"Ignoring the tuning table {path}: {error}", stacklevel=1)
        return []


def _honoured(row: Row, vendor: str) -> Row:
    """Drops the options that the row's kernel does not honour. Some would cause a data race."""
    kept = honoured(row.op, find_vendor(vendor), row.config.options)
    if dropped := [name for name, value in row.config.options if (name, value) not in kept]:
        warnings.warn(
            f"{row.op} does not take {', '.join(dropped)}; dropped from {row}", stacklevel=1
        )
    return replace(row, config=replace(row.config, options=kept))


@functools.cache
def _measured_rows(device: Device) -> list[Row]:
    """The card's own rows, and then those of the other cards of its architecture."""
    rows = []
    own = SHIPPED / file_name(device)
    for path in sorted(SHIPPED.glob(f"{device.arch}-*.json"), key=lambda x: (x != own, x)):
        whose = "device" if path == own else "sibling's"
        rows += table.read(path, device.vendor, f"{whose} table {path.name}")
    return rows
