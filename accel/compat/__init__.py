"""Fronts: other libraries' interfaces, implemented with accel's public functions."""

import functools
import warnings

from . import sdpa
from ._aliases.finder import add_aliases
from .sdpa._override import hold

__all__ = ["install", "sdpa"]

_hold_for_good = functools.cache(hold)


def install() -> None:
    """From now on `flash_attn` and `xformers` import as accel's fronts, and torch's SDPA is ours.

    Warns if a real package is hidden. Raises RuntimeError, and changes nothing, if one has already
    been imported. A second call does nothing.
    """
    notice = add_aliases()
    _hold_for_good()
    if notice:
        warnings.warn(notice, stacklevel=2)
