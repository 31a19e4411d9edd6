"""A function of one block's tensors, and its derivatives, each of which is such a function too."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from accel._common.torch_state import are_legacy_batched, functorch_active

Tensors = Sequence[Tensor | None]
"""None stands for an input that is not used, or for a result or a derivative that is zero."""
Function = Callable[[Tensors], Tensors]


class Step(abc.ABC):
    @abc.abstractmethod
    def run(self, inputs: Tensors) -> Tensors: ...

    def gradients(self, inputs: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        """One gradient for each input. In grad mode, they can be differentiated in turn."""
        return pull_back(self.run, inputs, cotangents, wanted)[1]

    def tangents(self, inputs: Tensors, tangents: Tensors) -> Tensors:
        """One tangent for each result.

        Forward-mode AD cannot be nested, so this transposes the gradients, which are linear in the
        cotangents.
        """
        zeros = [x if x is None else torch.zeros_like(x) for x in self.run(inputs)]
        moving = present(tangents)
        return pull_back(
            lambda cotangents: self.gradients(inputs, cotangents, moving),
            zeros, tangents, present(zeros),
        )[1]  # fmt: skip


@dataclass(frozen=True)
class TangentStep(Step):
    """Maps `step`'s inputs, followed by their tangents, to the tangents of its results."""

    step: Step

    def run(self, inputs: Tensors) -> Tensors:
        count = len(inputs) // 2
        return self.step.tangents(inputs[:count], inputs[count:])


@dataclass(frozen=True)
class GradientStep(Step):
    """Maps `step`'s inputs x, followed by its results' cotangents w, to the gradients Jᵀw.

    The Hessian H of w · step(x) is symmetric, so both derivatives of Jᵀw need only the product H u.
    That is the gradient of w · J u, which takes one backward pass through `step.tangents`.
    """

    step: Step
    wanted: Sequence[bool]

    def run(self, inputs: Tensors) -> Tensors:
        count = len(self.wanted)
        return self.step.gradients(inputs[:count], inputs[count:], self.wanted)

    def gradients(self, inputs: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        if are_legacy_batched(cotangents):  # Autograd takes such a tensor only as a cotangent.
            return super().gradients(inputs, cotangents, wanted)
        count = len(self.wanted)
        j_u, h_u = self._products(inputs, cotangents, wanted[:count])
        return [*h_u, *j_u]

    def tangents(self, inputs: Tensors, tangents: Tensors) -> Tensors:
        if are_legacy_batched(tangents):
            return super().tangents(inputs, tangents)
        count = len(self.wanted)
        u, d_w = tangents[:count], tangents[count:]
        return added(self._products(inputs, u, self.wanted)[1], self.run([*inputs[:count], *d_w]))

    def _products(
        self, inputs: Tensors, u: Tensors, wanted: Sequence[bool]
    ) -> tuple[Tensors, Tensors]:
        """J u, and the `wanted` parts of H u."""
        x, w = inputs[: len(u)], inputs[len(u) :]
        if not any(present(u)):
            return [None] * len(w), u
        return pull_back(lambda x: self.step.tangents(x, u), x, w, wanted)


def present(tensors: Tensors) -> list[bool]:
    return [x is not None for x in tensors]


def added(first: Tensors, second: Tensors) -> Tensors:
    pairs = zip(first, second, strict=True)
    return [b if a is None else a if b is None else a + b for a, b in pairs]


def pull_back(
    function: Function, inputs: Tensors, cotangents: Tensors, wanted: Sequence[bool]
) -> tuple[Tensors, Tensors]:
    """`function(inputs)`, and the gradients of the `wanted` inputs, for results' `cotangents`."""
    moving = {i: x for i, x in enumerate(inputs) if wanted[i] and x is not None}
    given = {i: w for i, w in enumerate(cotangents) if w is not None}

    def results_of(moved: dict[int, Tensor]) -> dict[int, Tensor]:
        results = function([moved.get(i, x) for i, x in enumerate(inputs)])
        return {i: y for i, y in enumerate(results) if y is not None}

    differentiate = _by_torch_func if functorch_active() else _by_autograd
    results, gradients = differentiate(results_of, moving, given)
    return list(map(results.get, range(len(cotangents)))), [*map(gradients.get, range(len(inputs)))]


_Numbered = dict[int, Tensor]


def _by_autograd(
    function: Callable[[_Numbered], _Numbered], inputs: _Numbered, cotangents: _Numbered
) -> tuple[_Numbered, _Numbered]:
    is_nested = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each input gets its own node, since two may be the same tensor.
        leaves = {
            i: x.view_as(x) if is_nested and x.requires_grad else x.detach().requires_grad_()
            for i, x in inputs.items()
        }
        results = function(leaves)
    used = [i for i in cotangents if i in results and results[i].requires_grad]
    if not (used and leaves):
        return results, {}
    gradients = torch.autograd.grad(
        [results[i] for i in used], list(leaves.values()), [cotangents[i] for i in used],
        create_graph=is_nested, allow_unused=True,
    )  # fmt: skip
    return results, dict(zip(leaves, gradients, strict=True))


def _by_torch_func(
    function: Callable[[_Numbered], _Numbered], inputs: _Numbered, cotangents: _Numbered
) -> tuple[_Numbered, _Numbered]:
    """This costs the host more than autograd does, but works under `vmap`."""
    if not inputs:
        return function(inputs), {}
    results, backward = torch.func.vjp(function, inputs)[:2]
    filled = {i: cotangents.get(i, torch.zeros_like(y)) for i, y in results.items()}
    return results, backward(filled)[0]
