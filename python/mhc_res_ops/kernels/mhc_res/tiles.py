"""Where a tile of the streams lies, and the weights that mix it.

Streams are addressed as [items, N, rows, length]. Where S and D lie evenly in memory they form one row, so that tiles
do not stop at the end of each token.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.floats import load_scalar


class Sizes(NamedTuple):
    items: tl.tensor
    rows: tl.tensor
    length: tl.tensor


class Place(NamedTuple):
    """A tile's first item, and for each lane how many items further it lies, in which row and in which column."""

    item: tl.tensor
    further: tl.tensor
    row: tl.tensor
    column: tl.tensor
    mask: tl.tensor


class Matrix(NamedTuple):
    """h or its transpose: out[t] = sum_r matrix[r, t] * x[r]."""

    address: tl.tensor
    source_stride: tl.tensor
    target_stride: tl.tensor


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a // b for int32 values that are not negative, in fewer instructions."""
    return (a.to(tl.uint32) // tl.cast(b, tl.uint32)).to(tl.int32)


@triton.jit
def locate(tile: tl.tensor, first_item: tl.tensor, sizes: Sizes, BLOCK: tl.constexpr, SPAN: tl.constexpr) -> Place:
    """Unless SPAN is 0, a tile of BLOCK lanes runs on across short rows, whose length SPAN divides."""
    items, rows, length = sizes
    lane = tl.arange(0, BLOCK)
    if SPAN:
        start = first_item * length + tl.cast(tile, tl.int64) * BLOCK
        line, column = start // length, (start % length).to(tl.int32) + lane
        row = line % rows + tl.max_constancy(quotient(column, length).to(tl.int64), SPAN)
        column = (column.to(tl.uint32) % tl.cast(length, tl.uint32)).to(tl.int64)
        item, further, row = line // rows, row // rows, row % rows
        column = tl.max_contiguous(tl.multiple_of(column, SPAN), SPAN)
        left = tl.cast(items, tl.int64) * rows * length - start
        place = Place(item, further, row, column, lane < tl.minimum(left, BLOCK).to(tl.int32))
    else:
        per_row = tl.cdiv(length, BLOCK)
        line = tl.cast(tile // per_row, tl.int64)
        start = tl.cast(tile % per_row, tl.int64) * BLOCK
        place = Place(line // rows, 0, line % rows, start + lane, lane < tl.minimum(length - start, BLOCK).to(tl.int32))
    return place


@triton.jit
def offset(place: Place, item_stride: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor) -> tl.tensor:
    """Of each lane's value in the first stream."""
    return (
        place.item * item_stride + place.further * item_stride + place.row * row_stride + place.column * column_stride
    )


@triton.jit
def load_weights(matrix: Matrix, target: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """Those of each source stream in one target stream."""
    column, weights = matrix.address + target * tl.cast(matrix.target_stride, tl.int64), ()
    for source in tl.static_range(N):
        weights += (load_scalar(column + source * tl.cast(matrix.source_stride, tl.int64)),)
    return weights


@triton.jit
def as_float32(streams: tl.tuple) -> tl.tuple:
    return [stream.to(tl.float32) for stream in streams]
