"""Puts accel's routing behind torch's own op, and takes it out again."""

import contextlib
import sys
import threading
from collections.abc import Iterator

import torch
import torch.compiler.config
from torch.backends import mha

from accel._common.torch_state import in_dual_level
from ._routing import DEVICE_TYPES, TRANSFORMS_KEY, route

_CACHE_TAG = "+accel.compat.sdpa"

_lock = threading.Lock()
_holders = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def override() -> Iterator[None]:
    """Makes torch's `scaled_dot_product_attention` accel's, in every thread, until the exit.

    The op itself is replaced, so torch's modules and names that were imported earlier follow.
    Overrides may nest or overlap, and the last one to exit restores torch.
    """
    hold()
    try:
        yield
    finally:
        _release()


def hold() -> None:
    global _holders
    with _lock:
        if not _holders:
            _replace()
        _holders += 1


def _release() -> None:
    global _holders
    with _lock:
        _holders -= 1
        if not _holders:
            _undo.close()


def _replace() -> None:
    library = torch.library.Library("aten", "IMPL")
    _undo.callback(library._destroy)
    devices = [device.upper() for device in DEVICE_TYPES]
    for key in (*devices, *(f"Autograd{device}" for device in devices), TRANSFORMS_KEY):
        library.impl("scaled_dot_product_attention", route, key)

    _undo.callback(_forget_compilers_rules)
    _set(mha, "get_fastpath_enabled", _fastpath_enabled)
    # Without the tag, a process that has no accel could load accel's ops from the compiler's cache.
    _set(torch.compiler.config, "cache_key_tag", torch.compiler.config.cache_key_tag + _CACHE_TAG)


def _set(module: object, name: str, value: object) -> None:
    _undo.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, value)


def _forget_compilers_rules() -> None:
    """Dynamo looks torch's functions up by name once, and may have found ours."""
    if rules := sys.modules.get("torch._dynamo.trace_rules"):
        rules.get_torch_obj_rule_map.cache_clear()


def _fastpath_enabled() -> bool:
    """torch's fused transformer layers bypass the op, and have no forward derivative.

    Turning them off for every call would change what `nn.TransformerEncoder` gives for padding.
    """
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        return mha._is_fastpath_enabled and not in_dual_level()
    return True
