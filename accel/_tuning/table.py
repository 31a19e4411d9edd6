"""The tuning table's file format: reading it strictly, and writing it atomically."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TextIO

from accel._platform.vendors import find_vendor
from .config import WHOLE_HEAD, Config
from .kernels import TUNED_KERNELS, TuningKey, format_key, known_options

VERSION = 1

_SETTINGS: Mapping[str, Collection[Any]] = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": range(1, 10),
    "programs_per_unit": range(1, 33),
}
_OPTIONAL_SETTINGS: Mapping[str, Collection[Any]] = {"block_k": (32, 64, 128, 256, 512)}


class TableError(ValueError):
    """An invalid table. The message names the field at fault."""


@dataclass(frozen=True)
class Row:
    op: str
    key: TuningKey
    config: Config
    measured: tuple[str, str] | None
    """The device and the Triton version, or None if the row is an estimate."""
    source: str = field(default="", compare=False)
    leaner: tuple[Config, ...] = field(default=(), compare=False, repr=False)
    """For the model's row, the settings to try in turn if `config` spills registers."""

    @property
    def configs(self) -> tuple[Config, ...]:
        return self.config, *self.leaner

    def covers(self, op: str, call_key: TuningKey) -> bool:
        return op == self.op and set(self.key) <= set(call_key)

    def __str__(self) -> str:
        how = "estimated"
        if self.measured:
            how = "measured on {} with Triton {}".format(*self.measured)
        return f"{self.source} [{format_key(self.key)}], {how}"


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
    update(path, lambda: rows)


def update(path: Path, new_rows: Callable[[], Collection[Row]]) -> None:
    """Writes one row per line, atomically: a reader sees the whole old file or the whole new.

    No other process writes between the call of `new_rows`, which may read the table, and the end.
    """
    path = path.resolve()  # A link stays a link.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with _locked(draft) as file:
        try:
            lines = ",\n".join("    " + json.dumps(_as_json(row)) for row in new_rows())
            file.truncate(0)  # A writer that was killed may have left its draft.
            file.write(f'{{\n  "version": {VERSION},\n  "rows": [\n{lines}\n  ]\n}}\n')
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            draft.unlink()
            raise
        draft.replace(path)


@contextlib.contextmanager
def _locked(draft: Path) -> Iterator[TextIO]:
    """The draft is its own lock, so no lock file is left behind."""
    import fcntl  # Windows lacks it, and only reads tables.

    while True:
        with draft.open("a", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # The previous holder renames the file that this process was waiting for.
            if _is_at(file, draft):
                yield file
                return


def _is_at(file: TextIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def check_writable(path: Path) -> None:
    folder = path.resolve().parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot write {path} ({error.strerror}); set ACCEL_TUNING_DIR") from None


def _as_json(row: Row) -> dict[str, Any]:
    config = asdict(row.config) | {"options": dict(row.config.options)}
    if row.config.block_k == WHOLE_HEAD:
        del config["block_k"]
    entry: dict[str, Any] = {"op": row.op, "when": dict(row.key), "config": config}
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
    _check_value(f"{where}.op", entry["op"], TUNED_KERNELS)

    # A row must name its cache or weights, so that it never applies to a format added later.
    fields = TUNED_KERNELS[entry["op"]].fields
    key = _choices(f"{where}.when", entry["when"], fields, list(fields)[:1])
    _check_object(f"{where}.config", entry["config"], _SETTINGS, (*_OPTIONAL_SETTINGS, "options"))
    settings = dict(entry["config"])
    options = settings.pop("options", {})
    _choices(f"{where}.config", settings, {**_SETTINGS, **_OPTIONAL_SETTINGS}, _SETTINGS)
    known = known_options(entry["op"], find_vendor(vendor))
    config = Config(**settings, options=_choices(f"{where}.config.options", options, known, ()))
    measured = (entry["device"], entry["triton"]) if is_measured else None
    return Row(entry["op"], key, config, measured, source)


def _choices(
    where: str, entry: Any, allowed: Mapping[str, Collection[Any]], required: Collection[str]
) -> TuningKey:
    _check_object(where, entry, required, allowed)
    for name, value in entry.items():
        _check_value(f"{where}.{name}", value, allowed[name])
    return tuple((name, entry[name]) for name in allowed if name in entry)


def _check_object(
    where: str, entry: Any, required: Collection[str], optional: Collection[str] = ()
) -> None:
    if not isinstance(entry, dict):
        shown = json.dumps(entry)[:40]
        raise TableError(f"{where or 'top level'}: expected an object, got {shown}")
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
