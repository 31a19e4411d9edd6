"""Checks the fences around a merge's atomic counter, in a compiled kernel's text.

Every wave's stores must land before the barrier that precedes the atomic. After the atomic, every
wave must drop its stale cache lines before it loads the other programs' results.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple


class Rules(NamedTuple):
    stage: str
    atomic: str
    store: str
    load: str
    release: str
    """What must lie between the last store and the atomic."""
    acquire: str
    """What must lie between the atomic and the next load."""


_AMD = "amdgcn", r"(global|buffer)_atomic_add", r"(global|buffer)_store", r"(global|buffer)_load"
_RULES = {
    # CDNA's waves share one first-level cache, so one wave's invalidation serves them all.
    "gfx9": Rules(*_AMD, r"vmcnt\(0\).*s_barrier", r"buffer_(inv|wbinvl1).*s_barrier"),
    "gfx11": Rules(*_AMD, r"vscnt null, 0x0.*s_barrier", r"gl1_inv.*s_barrier.*gl0_inv"),
    "gfx12": Rules(*_AMD, r"storecnt\w* 0x0.*s_barrier", r"SCOPE_DEV.*s_barrier_wait.*global_inv"),
    "sm": Rules(
        "ptx", r"atom\.\S*acq_rel", r"st\.global", r"ld\.global", *[r"bar(rier)?\.\S*sync"] * 2
    ),
    # Intel's barrier may fence only shared memory, so each thread releases and acquires.
    **dict.fromkeys(
        ("pvc", "bmg", "arc"),
        Rules(
            "llir",
            r"atomicrmw add .* acq_rel",
            r"store .*addrspace\(1\)",
            r"load .*addrspace\(1\)",
            r"i32 0 release.*[bB]arrier",
            r"i32 0 acquire",
        ),
    ),
}


def missing(arch: str, stages: Mapping[str, str]) -> str | None:
    """`stages` is a compiled kernel's `asm`."""
    rules = next(x for prefix, x in _RULES.items() if arch.startswith(prefix))
    text = stages[rules.stage]
    for atomic in re.finditer(rules.atomic, text):
        before = re.split(rules.store, text[: atomic.start()])[-1]
        after = re.split(rules.load, text[atomic.end() :], maxsplit=1)[0]
        if not re.search(rules.release, before, re.DOTALL):
            return "a wave's stores may land after the atomic"
        if not re.search(rules.acquire, after, re.DOTALL):
            return "a wave may load stale data after the atomic"
    return None
