"""Addresses, loads and stores of head vectors in a strided tensor."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Place(NamedTuple):
    """The coordinates of head vectors in a tensor. `outer` is the sequence or the page."""

    outer: Any
    token: Any
    head: Any


@triton.jit
def offset(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """`index * stride` in 64 bits. Neither is negative, and unsigned it takes one instruction."""
    return tl.cast(index, tl.uint32).to(tl.int64) * stride


@triton.jit
def token_offsets(stride: tl.tuple, place: Place) -> tl.tensor:
    start = offset(place.head, stride[2]) + offset(place.outer, stride[0])
    return start + offset(place.token, stride[1])


@triton.jit
def head_starts(stride: tl.tuple, place: Place, VECTOR: tl.constexpr) -> tl.tensor:
    return (token_offsets(stride, place) * VECTOR)[:, None]


@triton.jit
def load_heads(
    base: tl.tensor,
    starts: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    first: tl.tensor = 0,
    mask: tl.tensor = None,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """Loads `BLOCK` elements from `first` of the head vector at each start, zero past `WIDTH`."""
    element = first + tl.arange(0, BLOCK)[None, :]
    address = base + offset(element, stride) + starts
    if WIDTH % BLOCK != 0:
        mask = element < WIDTH if mask is None else mask & (element < WIDTH)
    if TRANSPOSED:  # Transposing loaded words would keep Triton from pipelining their load.
        address, mask = address.T, mask if mask is None else mask.T
    return tl.load(address) if mask is None else tl.load(address, mask, other=0)


@triton.jit
def load_tile(
    base: tl.tensor,
    stride: tl.tuple,
    place: Place,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    return load_heads(base, head_starts(stride, place, VECTOR), stride[3], WIDTH, BLOCK)


@triton.jit
def store_tile(
    base: tl.tensor,
    stride: tl.tuple,
    place: Place,
    tile: tl.tensor,
    live: tl.tensor,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    element = tl.arange(0, tile.shape[1])[None, :]
    address = base + offset(element, stride[3]) + head_starts(stride, place, VECTOR)
    tl.store(address, tile, live[:, None] & (element < WIDTH))
