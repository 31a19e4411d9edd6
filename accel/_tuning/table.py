"""The tuning table's file format: reading it strictly, and writing it atomically."""

from __future__ import annotations

import json
import os
import tempfile
import uuid
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from accel._tuning.config import WHOLE_HEAD, Config

VERSION = 1

Shape = tuple[tuple[str, Any], ...]
"""The class of a call, as pairs of a key of `SHAPES` and one of its values."""

SHAPES: Mapping[str, Mapping[str, Collection[Any]]] = {
    "splitk_attn": {
        "cache": ("4-bit", "8-bit", "16-bit", "32-bit"),
        "head_dim": (64, 128, 256, 512, 576),
        "rows": (16, 32, 64),
        "paged": (False, True),
    },
    **{
        f"flash_{kernel}": {"cache": ("16-bit", "32-bit"), "head_dim": (64, 128, 256)}
        for kernel in ("forward", "backward_q", "backward_kv", "jvp")
    },
    "scaled_matmul": {
        "weights": ("4-bit", "8-bit"),
        "activations": ("16-bit", "scaled"),
        "rows": (16, 32, 64, 128, 256, 512),
    },
}
_SETTINGS: Mapping[str, Collection[Any]] = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": range(1, 10),
    "programs_per_unit": range(1, 33),
}
_OPTIONAL_SETTINGS: Mapping[str, Collection[Any]] = {"block_k": (32, 64, 128, 256, 512)}
_MATMUL_OPTIONS = dict.fromkeys(("dot_scaled", "weights_first", "dequantize"), (False, True))
VENDOR_OPTIONS: Mapping[str, Mapping[str, Collection[Any]]] = {
    "cuda": {
        "launch_pdl": (False, True),
        "prefetch": (False, True),
        "maxnreg": range(32, 256),
        "cudnn": (False, True),
        "descriptors": (False, True),
    },
    "rocm": {"waves_per_eu": range(9), "matrix_instr_nonkdim": (0, 16, 32), "kpack": (1, 2)},
    "xpu": {"grf_mode": ("default", "auto", "small", "large", "128", "256")},
}


class TableError(ValueError):
    """Names the field at fault."""


@dataclass(frozen=True)
class Row:
    op: str
    when: Shape
    config: Config
    measured: tuple[str, str] | None
    """The device and the Triton version, or None if the row is an estimate."""
    source: str = field(default="", compare=False)

    def covers(self, op: str, shape: Shape) -> bool:
        return op == self.op and set(self.when) <= set(shape)

    def __str__(self) -> str:
        when = ", ".join(f"{key}={value}" for key, value in self.when)
        how = (
            "measured on {} with Triton {}".format(*self.measured) if self.measured else "estimated"
        )
        return f"{self.source} [{when}], {how}"


def bucket(op: str, key: str, size: int) -> tuple[str, int]:
    """The entry of a `Shape` that `size` rounds up to. The last also stands for more."""
    choices = list(SHAPES[op][key])
    return key, next((choice for choice in choices if choice >= size), choices[-1])


def read(path: Path, vendor: str, source: str) -> list[Row]:
    """Raises OSError or TableError."""
    try:
        # Given bytes, json detects UTF-16 and byte-order marks.
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except TableError:
        raise
    except (ValueError, RecursionError) as error:
        raise TableError(f"not valid JSON: {error}") from None
    if isinstance(document, dict) and "version" in document:
        _check_value("version", document["version"], (VERSION,))
    _check_object("", document, ("version", "rows"))
    if not isinstance(document["rows"], list):
        raise TableError(f"rows: expected a list, got {json.dumps(document['rows'])}")
    return [_row(f"rows[{i}]", row, vendor, source) for i, row in enumerate(document["rows"])]


def write(path: Path, rows: Collection[Row]) -> None:
    """One row on each line. A reader sees the old file or the new one, and never part of either."""
    lines = ",\n".join("    " + json.dumps(_as_json(row)) for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(f'{{\n  "version": {VERSION},\n  "rows": [\n{lines}\n  ]\n}}\n')
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OSError(f"cannot write {path} ({error.strerror}); set ACCEL_TUNING_DIR") from None


def _as_json(row: Row) -> dict[str, Any]:
    config = asdict(row.config) | {"options": dict(row.config.options)}
    if row.config.block_k == WHOLE_HEAD:
        del config["block_k"]
    entry: dict[str, Any] = {"op": row.op, "when": dict(row.when), "config": config}
    if row.measured is None:
        return entry | {"origin": "estimated"}
    return entry | {"origin": "measured", "device": row.measured[0], "triton": row.measured[1]}


def _row(where: str, entry: Any, vendor: str, source: str) -> Row:
    is_measured = isinstance(entry, dict) and entry.get("origin") != "estimated"
    evidence = ("device", "triton") if is_measured else ()
    if isinstance(entry, dict) and "origin" in entry:
        _check_value(f"{where}.origin", entry["origin"], ("measured", "estimated"))
    _check_object(where, entry, ("op", "when", "config", "origin", *evidence))
    for name in evidence:
        if not isinstance(entry[name], str):
            raise TableError(f"{where}.{name}: expected a string, got {json.dumps(entry[name])}")
    _check_value(f"{where}.op", entry["op"], SHAPES)

    # A row must name its cache or weights, so that it never applies to a format added later.
    classes = SHAPES[entry["op"]]
    when = _choices(f"{where}.when", entry["when"], classes, list(classes)[:1])
    _check_object(f"{where}.config", entry["config"], _SETTINGS, (*_OPTIONAL_SETTINGS, "options"))
    settings = dict(entry["config"])
    options = settings.pop("options", {})
    _choices(f"{where}.config", settings, {**_SETTINGS, **_OPTIONAL_SETTINGS}, _SETTINGS)
    known = {**VENDOR_OPTIONS[vendor], **(_MATMUL_OPTIONS if "weights" in classes else {})}
    config = Config(**settings, options=_choices(f"{where}.config.options", options, known, ()))
    measured = (entry["device"], entry["triton"]) if is_measured else None
    return Row(entry["op"], when, config, measured, source)


def _choices(
    where: str, entry: Any, allowed: Mapping[str, Collection[Any]], required: Collection[str]
) -> Shape:
    _check_object(where, entry, required, allowed)
    for name, value in entry.items():
        _check_value(f"{where}.{name}", value, allowed[name])
    return tuple((name, entry[name]) for name in allowed if name in entry)


def _check_object(
    where: str, entry: Any, required: Collection[str], optional: Collection[str] = ()
) -> None:
    if not isinstance(entry, dict):
        raise TableError(
            f"{where or 'top level'}: expected an object, got {json.dumps(entry)[:40]}"
        )
    prefix, known = f"{where}." if where else "", dict.fromkeys([*required, *optional])
    for name in entry:
        if name not in known:
            raise TableError(f"{prefix}{name}: unknown field; expected {', '.join(known)}")
    for name in required:
        if name not in entry:
            raise TableError(f"{prefix}{name}: missing")


def _check_value(where: str, value: Any, allowed: Collection[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in allowed):
        expected = " or ".join(map(json.dumps, allowed))
        if isinstance(allowed, range):
            expected = f"an integer from {allowed[0]} to {allowed[-1]}"
        raise TableError(f"{where}: expected {expected}, got {json.dumps(value)}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    for name, value in pairs:
        if name in entry:
            raise TableError(f"{name}: given twice in one object")
        entry[name] = value
    return entry
