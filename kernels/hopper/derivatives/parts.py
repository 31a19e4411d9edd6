"""What the three derivative kernels share, beyond the forward kernel's roles."""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...attention.arguments import DerivativeStrides, named_tuple
from ...common.gluon import Shared, accumulator_layout
from ...common.memory import Place, token_offsets
from ..arguments import WARPGROUP_ROWS, HopperVariant
from ..results import store_rows

ROWS = gl.constexpr(WARPGROUP_ROWS)
# For the second consumer and the four single warps. The first consumer gets as many registers.
WORKER_WARPS, WORKER_REGISTERS = gl.constexpr((4, 1, 1, 1, 1)), gl.constexpr((240, 24, 24, 24, 24))

RESULTS = "out", "lse", "d_lse", "row_terms"
DerivativePointers: Any = named_tuple(
    "DerivativePointers", (*DerivativeStrides._fields, *RESULTS, "schedule", "partials")
)


@dataclass(frozen=True)
class DerivativeVariant(HopperVariant):
    k_stages: int = 0
    """The tiles of K in shared memory, where `stages` counts only V's."""


@gluon.jit
def zeros(WIDTH: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, WIDTH], gl.float32, accumulator_layout(WIDTH))


@gluon.jit
def start_product(owned: Shared, streamed: Shared) -> Any:
    """Issues `owned @ streamed.T`."""
    result = zeros(streamed.shape[0])
    return warpgroup_mma(owned, streamed.permute((1, 0)), result, use_acc=False, is_async=True)


@gluon.jit
def store_tile(
    base: gl.tensor,
    stride: gl.tuple,
    place: Place,
    live: gl.tensor,
    tile: gl.tensor,
    C: gl.constexpr,
) -> None:
    starts = token_offsets(stride, place) * C.q_vector
    store_rows(base, starts, live, tile.to(base.dtype.element_ty), 0, C)
