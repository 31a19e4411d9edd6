"""The places in a model where a weight can be block-scaled, and the modules that replace them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from accel._api.layers import MXLinear, MXModule
from . import experts
from .experts import MXProjection


class Site(NamedTuple):
    """An unquantised linear layer, or one projection of an experts module."""

    parent: Any
    attribute: str

    @property
    def is_projection(self) -> bool:
        return self.attribute in experts.projection_names(self.parent)

    @property
    def parameter(self) -> Tensor:
        held = getattr(self.parent, self.attribute)
        parameter: Tensor = held if self.is_projection else held.weight
        return parameter

    @property
    def weight(self) -> Tensor:
        """The parameter as `[N, K]`, or as `[E, N, K]`."""
        is_conv = isinstance(getattr(self.parent, self.attribute), Conv1D)
        is_transposed = self.parent.is_transposed if self.is_projection else is_conv
        return self.parameter.mT if is_transposed else self.parameter

    def replace(self, format: str) -> MXModule:
        """Puts a module here whose codes are on the meta device, for the caller to fill."""
        shape, dtype = self.weight.shape, self.parameter.dtype
        if self.is_projection:
            projection = MXProjection(shape, format, "meta", dtype)
            experts.install(self.parent, self.attribute, projection)
            return projection
        old = getattr(self.parent, self.attribute)
        linear = MXLinear(shape[1], shape[0], False, "meta", dtype, format=format)
        linear.bias = old.bias
        setattr(self.parent, self.attribute, linear.train(old.training))
        return linear


def find_sites(model: nn.Module) -> Iterator[tuple[str, Site]]:
    """Each site, with the name that its `MXModule` would have."""
    for path, parent in model.named_modules():
        names = [x for x in experts.projection_names(parent) if x in parent._parameters]
        names += [name for name, child in parent.named_children() if _is_unquantized_linear(child)]
        for name in names:
            yield f"{path}.{name}".removeprefix("."), Site(parent, name)


def converted(model: nn.Module) -> dict[str, MXModule]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, MXModule)}


def _is_unquantized_linear(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, Conv1D)) and not isinstance(module, MXLinear)
