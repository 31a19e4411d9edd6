"""Quantises a model's weights in place."""

import collections
import fnmatch
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from accel._api.matmul import quantize_mx
from accel._common.checks import FLOATS, check_tensor
from accel._quant.formats import MX_BLOCK
from accel._quant.mx import block_bytes
from .._register import register
from .experts import projection_names
from .sites import Site, find_sites

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(model: Model, format: str = "mxfp4", *, skip: Sequence[str] = ()) -> Model:
    """Converts `model`'s linear layers and experts to "mxfp4" or "mxfp8" in place, and returns it.

    Heads, routers, tied weights and subclasses of `nn.Linear` are left as they are.

    Args:
        skip: more modules to leave, each with all that it holds. A pattern such as "self_attn" or
            "layers.*.mlp" is matched against whole parts of a module's dotted name.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    if isinstance(skip, str):
        raise TypeError(f"skip: expected a list of patterns, such as [{skip!r}], got a str")
    block_bytes(format)
    register()
    for site in _choose(model, list(skip)):
        weight = quantize_mx(site.weight, format)
        module = site.replace(format)
        module.blocks, module.scales = weight.blocks, weight.scales
    return model


def _choose(model: nn.Module, skip: list[str]) -> list[Site]:
    """The sites to convert. Every error is raised here, before the model changes."""
    sites = dict(find_sites(model))
    names = [*sites, *dict(model.named_modules())]
    for pattern in skip:
        if not any(_matches(name, pattern) for name in names):
            raise ValueError(f"skip: expected patterns that match a module, got {pattern!r}")
    skip = [*skip, *(getattr(model, "_keep_in_fp32_modules", None) or ())]
    skip += getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    kept = _heads_and_tied(model)
    wanted = {
        name: site
        for name, site in sites.items()
        if (site.is_projection or _is_plain_linear(site))
        and id(site.parameter) not in kept
        and not any(_matches(name, pattern) for pattern in skip)
    }

    def owner(name: str) -> str:  # An experts module is converted whole, or not at all.
        return name.rpartition(".")[0] if sites[name].is_projection else name

    odd = {owner(name) for name, site in wanted.items() if site.weight.shape[-1] % MX_BLOCK}
    left = odd | {owner(name) for name in sites if name not in wanted}
    chosen = {name: site for name, site in wanted.items() if owner(name) not in left}
    for name, site in chosen.items():
        if check_tensor(name, site.parameter, FLOATS, site.parameter).is_meta:
            raise ValueError(f"{name}: expected weights in memory, got offloaded or meta ones")
    if odd:
        warnings.warn(
            f"{len(odd)} modules, such as {min(odd)}, stay unquantised, as their inputs' width is "
            f"not a multiple of {MX_BLOCK}",
            stacklevel=3,
        )
    return list(chosen.values())


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _is_plain_linear(site: Site) -> bool:
    """A subclass may compute something else, and a linear layer beside experts is their router."""
    is_router = any(projection_names(sibling) for sibling in site.parent.children())
    return type(getattr(site.parent, site.attribute)) in (nn.Linear, Conv1D) and not is_router


def _heads_and_tied(model: Any) -> set[int]:
    """The ids of the parameters that are shared, or that lie outside a model's body."""
    uses = collections.Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    kept = {key for key, count in uses.items() if count > 1}
    if isinstance(model, PreTrainedModel):
        kept |= uses.keys() - map(id, model.base_model.parameters())
        if (head := model.get_output_embeddings()) is not None:
            kept.update(map(id, head.parameters()))
    return kept
