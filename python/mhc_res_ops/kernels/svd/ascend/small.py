"""Small matrices. The copy engine wants long runs, so a contiguous group moves as one and is rearranged on chip."""

import triton
import triton.language as tl
from torch import Tensor

from ...common.ranges import Range
from ...runtime import cdiv, ceil_pow2, floor_pow2
from ...target import store
from ..layout import Shape, Sides, Strides, Tile, Walk, slots

MOST_ROWS, MOST_COLUMNS = 64, 32  # of a matrix that fits the Unified Buffer
VALUES = 2048  # of one side, X and V together
PIECE = tl.constexpr(1024)  # values that are stored at a time, each of which needs room for its index


def as_batch(x: Tensor) -> Tensor:
    """By way of one dimension, so that an axis of length 1 has the usual stride too."""
    return x.contiguous().view(-1).view(-1, *x.shape[-2:])


def on_chip_tile(m: int, n: int) -> tuple[Tile, int] | None:
    if m > MOST_ROWS or n > MOST_COLUMNS:
        return None
    pairs = max(ceil_pow2(cdiv(n, 2)), 2)
    rows = max(ceil_pow2(m), 2 * pairs)
    lanes = floor_pow2(VALUES // (rows + 2 * pairs))
    return Tile(ROWS=rows, GROUP=max(lanes // pairs, 1), PAIRS=pairs), 1


@triton.jit
def own_tiles(tiles: tl.tensor) -> Walk:
    return Walk(tl.program_id(0), tiles, tl.num_programs(0))


@triton.jit
def _divide(x: tl.tensor, by: tl.tensor) -> tl.tuple:
    """Quotient and remainder of small whole numbers held as floats."""
    quotient = tl.floor((x + 0.5) / by)
    return quotient, x - quotient * by


@triton.jit
def load_columns(x: tl.tensor, strides: Strides, matrices: Range, shape: Shape, TILE: tl.constexpr) -> Sides:
    ROWS: tl.constexpr = TILE.ROWS
    LANES: tl.constexpr = TILE.GROUP * TILE.PAIRS
    flat = tl.arange(0, 2 * ROWS * LANES)
    values = tl.load(
        x + matrices.first * strides.matrix + flat, mask=flat < matrices.length * strides.matrix, other=0.0
    )
    row, slot = tl.arange(0, ROWS).to(tl.float32)[:, None], slots(TILE.PAIRS, LANES)
    matrix = (tl.arange(0, LANES).to(tl.float32)[None, :] - slot) * (1.0 / TILE.PAIRS)
    rows, columns, width = [tl.cast(size, tl.float32) for size in shape]
    matrix_step, row_step, column_step = [tl.cast(stride, tl.float32) for stride in strides]
    tiles = ()
    for side in tl.static_range(2):
        column = slot + side * width
        real = tl.where(row < rows, 1.0, 0.0) * tl.where((slot < width) & (column < columns), 1.0, 0.0)
        index = (row * row_step + (matrix * matrix_step + column * column_step)) * real
        tile = tl.gather(values.to(tl.float32), index.to(tl.int32).reshape(ROWS * LANES), 0)
        tiles += (tl.where(real > 0.0, tile.reshape(ROWS, LANES), 0.0),)
    left, right = tiles
    return Sides(left, right)


@triton.jit
def store_columns(
    x: tl.tensor, tiles: Sides, matrices: Range, shape: Shape, PAIRS: tl.constexpr, TRANSPOSED: tl.constexpr
) -> None:
    ROWS: tl.constexpr = tiles.left.shape[0]
    LANES: tl.constexpr = tiles.left.shape[1]
    STEP: tl.constexpr = min(2 * ROWS * LANES, PIECE)
    size = shape.rows * shape.columns
    rows, columns, width = [tl.cast(count, tl.float32) for count in shape]
    for first in range(0, matrices.length * size, STEP):
        flat = first + tl.arange(0, STEP)
        matrix, within = _divide(flat.to(tl.float32), rows * columns)
        if TRANSPOSED:
            column, row = _divide(within, rows)
        else:
            row, column = _divide(within, columns)
        index = row * LANES + matrix * PAIRS + tl.where(column < width, column, column - width)
        index = tl.where(matrix < LANES // PAIRS, index, 0.0).to(tl.int32)
        left, right = [tl.gather(tile.reshape(ROWS * LANES), index, 0) for tile in tiles]
        at = x + matrices.first * size + flat
        store(at, tl.where(column < width, left, right), flat < matrices.length * size)


@triton.jit
def take(tile: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """One gather over the whole tile. Along an axis, the compiler would go row by row."""
    ROWS: tl.constexpr = max(tile.shape[0], lanes.shape[0])
    LANES: tl.constexpr = tile.shape[1]
    flat = tl.arange(0, tile.shape[0])[:, None] * LANES + lanes if tile.shape[0] > 1 else lanes
    taken = tl.gather(tile.reshape(tile.numel), flat.reshape(ROWS * LANES), 0)
    return taken[None, :] if ROWS == 1 else taken.reshape(ROWS, LANES)
