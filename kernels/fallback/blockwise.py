"""A function that is a sum of small pieces, and its derivatives of every order.

A derivative of such a sum is the sum of the pieces' derivatives. So autograd saves only the inputs,
and each pass recomputes one piece at a time: its time follows the work, and its memory is that of
the inputs and one piece.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel._common.torch_state import are_legacy_batched, is_traced
from .regions import Region
from .steps import GradientStep, Step, TangentStep, Tensors


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Piece(NamedTuple):
    """`step` takes a region of each input, and its results are added to a region of each total."""

    step: Step
    reads: Sequence[Region | None]
    writes: Sequence[Region | None]


class Total(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    overlaps: bool = False
    """Whether several pieces may add to one element, so that the sum needs 32 bits or more."""


def sum_pieces(pieces: Iterable[Piece], inputs: Tensors, totals: Sequence[Total | None]) -> Tensors:
    """The first input must be a tensor, and gives the device."""
    like = inputs[0]
    assert like is not None
    # `torch.func.linearize` folds a graph's constants, and would miss a write to one.
    in_place = not is_traced()
    sums: list[Tensor | None] = [None] * len(totals)

    def add(piece: Piece) -> None:  # Returning frees a piece's results before the next one runs.
        pairs = zip(inputs, piece.reads, strict=True)
        parts = piece.step.run([None if x is None or at is None else at.read(x) for x, at in pairs])
        for i, (part, region, total) in enumerate(zip(parts, piece.writes, totals, strict=True)):
            if part is not None and region is not None and total is not None:
                sums[i] = region.add(_begun(sums[i], part, total), part, in_place)

    with torch.autocast(like.device.type, enabled=False):
        for piece in pieces:
            add(piece)
    for i, total in enumerate(totals):
        if total is not None:
            sums[i] = _begun(sums[i], like, total).to(total.dtype)
    return sums


def _begun(partial_sum: Tensor | None, part: Tensor, total: Total) -> Tensor:
    """A new sum is made like its first part, so that `vmap` batches it as it does the parts."""
    dtype = accumulator(total.dtype) if total.overlaps else total.dtype
    return part.new_zeros(total.shape, dtype=dtype) if partial_sum is None else partial_sum


@dataclass(frozen=True)
class Blockwise:
    pieces: Callable[[Tensors], Iterable[Piece]]
    """Takes the inputs. It may hold no tensor itself, as `torch.func` unwraps only the inputs."""
    totals: Sequence[Total | None]

    def run(self, inputs: Tensors) -> Tensors:
        """The results, computed by plain operations, all of which autograd may record."""
        return sum_pieces(self.pieces(inputs), inputs, self.totals)

    def apply(self, inputs: Tensors, known: Tensors = ()) -> Tensors:
        """The results, which autograd records as one node. `known` are their values, if at hand."""
        if are_legacy_batched(inputs):  # Autograd would lose a custom node on such a tensor.
            return known if known and not torch.is_grad_enabled() else self.run(inputs)
        values = [x if x is None else x.detach() for x in known]
        results: Tensors = _Node.apply(self, len(inputs), *inputs, *values)  # type: ignore[no-untyped-call]
        return results

    def gradient(self, inputs: Tensors, wanted: Sequence[bool]) -> Blockwise:
        """Maps such `inputs`, followed by the results' cotangents, to the `wanted` gradients."""

        def pieces(given: Tensors) -> Iterator[Piece]:
            for step, reads, writes in self.pieces(given[: len(wanted)]):
                yield Piece(GradientStep(step, wanted), [*reads, *writes], reads)

        totals = [
            Total(x.shape, x.dtype, overlaps=True) if is_wanted and x is not None else None
            for x, is_wanted in zip(inputs, wanted, strict=True)
        ]
        return Blockwise(pieces, totals)

    def tangent(self) -> Blockwise:
        """Maps the inputs, followed by their tangents, to the results' tangents."""

        def pieces(given: Tensors) -> Iterator[Piece]:
            for step, reads, writes in self.pieces(given[: len(given) // 2]):
                yield Piece(TangentStep(step), [*reads, *reads], writes)

        return Blockwise(pieces, self.totals)


class _Node(torch.autograd.Function):
    """Takes a `Blockwise`, the number of its inputs, the inputs, and any known results."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Blockwise, count: int, *tensors: Tensor | None) -> Any:
        inputs = [x if x is None else x.detach() for x in tensors]
        return tuple(inputs[count:] or function.run(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.function, count, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[:count])
        ctx.save_for_forward(*tensors[:count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        if torch.is_inference_mode_enabled():  # The steps' own autograd would record nothing.
            with torch.inference_mode(False), torch.no_grad():
                return _Node.backward(ctx, *(x if x is None else x.clone() for x in cotangents))
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        gradient = ctx.function.gradient(inputs, wanted[: len(inputs)])
        found = gradient.apply([*inputs, *cotangents])
        return None, None, *found, *[None] * (len(wanted) - len(found))

    @staticmethod
    def jvp(ctx: Any, _function: None, _count: None, *tangents: Tensor | None) -> Any:
        inputs = ctx.saved_tensors
        return tuple(ctx.function.tangent().apply([*inputs, *tangents[: len(inputs)]]))
