"""Deliberate faults in a launch, each of which a passing case must turn into a failure."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from .launch import Launch

WRONG_RESULT = "wrong result"


class Sabotage(NamedTuple):
    label: str
    apply: Callable[[Launch], Launch]
    symptom: str
    """A regular expression for the failure that it must cause."""


def _edit(pattern: str, replacement: str, count: int = 0) -> Callable[[Launch], Launch]:
    def apply(launch: Launch) -> Launch:
        return replace(launch, assembly=re.sub(pattern, replacement, launch.assembly, count=count))

    return apply


def _shorten_allocations(launch: Launch) -> Launch:
    return replace(launch, allocations={at: data[:-1] for at, data in launch.allocations.items()})


def _halve_lds(launch: Launch) -> Launch:
    return replace(launch, lds_bytes=launch.lds_bytes // 2)


SABOTAGES = [
    # Stale LDS may also give a wave a wild address.
    Sabotage("barriers ignored", _edit(r"s_barrier.*", "s_nop 0"), f"{WRONG_RESULT}|out of bounds"),
    Sabotage(
        "one matrix instruction with its factors swapped",
        _edit(r"(v_(?:mfma|wmma)\w+ \S+) (\S+) (\S+)", r"\1 \3 \2", count=1),
        WRONG_RESULT,
    ),
    Sabotage("no stores", _edit(r"(global|buffer)_store.*", "s_nop 0"), WRONG_RESULT),
    Sabotage("an unknown instruction", _edit("v_exp_f32", "v_sin_f32", 1), "unknown instruction"),
    Sabotage("every tensor one byte short", _shorten_allocations, "global access .* out of bounds"),
    Sabotage("half of the LDS", _halve_lds, "LDS access .* out of bounds"),
]
