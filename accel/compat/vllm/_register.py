"""Adds the backend and its cache dtypes to a vLLM whose interface they were written for."""

import functools
import importlib
from typing import Any

import torch

from ._rows import OWN_ROWS

NAME = "ACCEL"
_RELEASE = "0.35"  # vLLM's backend interface changes in most minor releases.
_REGISTRY = "vllm.v1.attention.backends.registry"


@functools.cache
def register() -> None:
    """Makes `--attention-backend ACCEL` available. With no vLLM installed, it does nothing."""
    try:
        registry = importlib.import_module(_REGISTRY)
    except ModuleNotFoundError:
        return
    version = importlib.import_module("vllm").__version__
    if not version.startswith(f"{_RELEASE}."):
        _refuse_when_chosen(registry, version)
        return
    registry.register_backend(NAME, f"{__package__}._backend.AccelBackend")
    # A spawned worker unpickles its configuration before vLLM loads any plug-in there.
    registry.AttentionBackendEnum[NAME].__reduce_ex__ = lambda _: (_registered_backend, ())
    for rows in OWN_ROWS:
        _register_cache_dtype(rows.format.name, rows.format.dtype)


def _registered_backend() -> Any:
    register()
    return importlib.import_module(_REGISTRY).AttentionBackendEnum[NAME]


def _register_cache_dtype(cache_dtype: str, storage: torch.dtype) -> None:
    from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
    from vllm.v1.kv_cache_interface import KVQuantMode

    class Handler:
        name = cache_dtype

        def torch_dtype(self) -> torch.dtype:
            return storage

        def quant_mode(self) -> Any:
            return KVQuantMode.CUSTOM

    if not is_known_kv_cache_dtype(cache_dtype):  # Another plug-in's meaning of the name stands.
        register_kv_cache_dtype(cache_dtype)(Handler)


def _refuse_when_chosen(registry: Any, version: str) -> None:
    """Older releases cannot register a name, so the error comes from looking the name up."""
    metaclass: Any = type(getattr(registry, "AttentionBackendEnum", None))
    if metaclass.__module__ != registry.__name__:  # Patching Python's would change every enum.
        return
    look_up = metaclass.__getitem__

    def look_up_or_refuse(backends: Any, name: str) -> Any:
        if name == NAME:
            raise ValueError(f"the {NAME} backend needs vLLM {_RELEASE}, but this is {version}")
        return look_up(backends, name)

    metaclass.__getitem__ = look_up_or_refuse
