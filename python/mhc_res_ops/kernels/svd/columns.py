"""Moves a group of small matrices between memory and the two tiles of jacobi.py.

The left tile holds the first `width` columns of each matrix, and the right one the rest. Ascend's copy engine wants
long runs, so there the contiguous group moves as one and is rearranged on chip.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..runtime import ASCEND
from ..target import store
from .jacobi import slots


class View(NamedTuple):
    """Matrices [count, m, n] with m >= n, which are the transposes of the input if that is `wide`."""

    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    wide: bool


def tall_view(x: Tensor) -> View:
    (count, m, n), (matrix, row, column) = x.shape, x.stride()
    return (
        View((count, n, m), (matrix, column, row), True) if m < n else View((count, m, n), (matrix, row, column), False)
    )


@triton.jit
def _access(
    x: tl.tensor, strides: tl.tuple, matrices: tl.tuple, shape: tl.tuple, SIDE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    rows, columns, width = shape
    ROWS: tl.constexpr = TILE[0]
    row, lane = tl.arange(0, ROWS)[:, None], tl.arange(0, TILE[1] * TILE[2])[None, :]
    matrix, slot = lane // TILE[2], lane % TILE[2]
    column = SIDE * width + slot
    at = x + (matrices[0] + matrix) * strides[0] + row.to(tl.int64) * strides[1] + column.to(tl.int64) * strides[2]
    return at, (row < rows) & (matrix < matrices[1]) & (slot < width) & (column < columns)


@triton.jit
def _divide(x: tl.tensor, by: tl.tensor) -> tl.tuple:
    """Quotient and remainder of small whole numbers held as floats."""
    quotient = tl.floor((x + 0.5) / by)
    return quotient, x - quotient * by


@triton.jit
def load_columns(x: tl.tensor, strides: tl.tuple, matrices: tl.tuple, shape: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """`matrices` comes from `tile_range`, `shape` is rows, columns and width, and TILE is rows, matrices and pairs."""
    tiles = ()
    if ASCEND:
        ROWS: tl.constexpr = TILE[0]
        LANES: tl.constexpr = TILE[1] * TILE[2]
        flat = tl.arange(0, 2 * ROWS * LANES)
        values = tl.load(x + matrices[0] * strides[0] + flat, mask=flat < matrices[1] * strides[0], other=0.0)
        row, slot = tl.arange(0, ROWS).to(tl.float32)[:, None], slots(TILE[2], LANES)
        matrix = (tl.arange(0, LANES).to(tl.float32)[None, :] - slot) * (1.0 / TILE[2])
        rows, columns, width = [tl.cast(size, tl.float32) for size in shape]
        steps = [tl.cast(stride, tl.float32) for stride in strides]
        for side in tl.static_range(2):
            column = slot + side * width
            real = tl.where(row < rows, 1.0, 0.0) * tl.where((slot < width) & (column < columns), 1.0, 0.0)
            index = (row * steps[1] + (matrix * steps[0] + column * steps[2])) * real
            tile = tl.gather(values.to(tl.float32), index.to(tl.int32).reshape(ROWS * LANES), 0)
            tiles += (tl.where(real > 0.0, tile.reshape(ROWS, LANES), 0.0),)
    else:
        for side in tl.static_range(2):
            at, mask = _access(x, strides, matrices, shape, side, TILE)
            tiles += (tl.load(at, mask=mask, other=0.0).to(tl.float32),)
    return tiles


@triton.jit
def store_columns(
    x: tl.tensor, tiles: tl.tuple, matrices: tl.tuple, shape: tl.tuple, PAIRS: tl.constexpr, TRANSPOSED: tl.constexpr
) -> None:
    """Write contiguous matrices, or their transposes."""
    ROWS: tl.constexpr = tiles[0].shape[0]
    LANES: tl.constexpr = tiles[0].shape[1]
    size = shape[0] * shape[1]
    if ASCEND:
        rows, columns, width = [tl.cast(count, tl.float32) for count in shape]
        PIECE: tl.constexpr = min(2 * ROWS * LANES, 1024)
        for first in range(0, matrices[1] * size, PIECE):
            flat = first + tl.arange(0, PIECE)
            matrix, within = _divide(flat.to(tl.float32), rows * columns)
            if TRANSPOSED:
                column, row = _divide(within, rows)
            else:
                row, column = _divide(within, columns)
            index = row * LANES + matrix * PAIRS + tl.where(column < width, column, column - width)
            index = tl.where(matrix < LANES // PAIRS, index, 0.0).to(tl.int32)
            left, right = [tl.gather(tile.reshape(ROWS * LANES), index, 0) for tile in tiles]
            at = x + matrices[0] * size + flat
            store(at, tl.where(column < width, left, right), flat < matrices[1] * size)
    else:
        strides = (size, 1, shape[0]) if TRANSPOSED else (size, shape[1], 1)
        for side in tl.static_range(2):
            at, mask = _access(x, strides, matrices, shape, side, (ROWS, LANES // PAIRS, PAIRS))
            store(at, tiles[side], mask)
