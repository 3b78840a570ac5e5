"""Small matrices, with a column in each thread's registers. Every value is loaded and stored at its own address."""

import triton
import triton.language as tl
from torch import Tensor

from ...common.ranges import Range
from ...runtime import INTERPRETED, cdiv, ceil_pow2
from ...target import store
from ..layout import Shape, Sides, Strides, Tile, Walk

# Rows and columns that fit in the registers. The interpreter's are few, so that small tests reach the other path.
LARGEST = ((32, 16),) if INTERPRETED else ((256, 64), (512, 16))
WARP_LANES = 512 if INTERPRETED else 32  # the interpreter pays per program
ROWS_PER_WARP = 32  # of X and V together: a thread holds that many values of each of its two columns
MOST_WARPS = 8  # more would leave a thread too few registers


def as_batch(x: Tensor) -> Tensor:
    return x if x.dim() == 3 else x.reshape(-1, *x.shape[-2:])


def on_chip_tile(m: int, n: int) -> tuple[Tile, int] | None:
    if not any(m <= rows and n <= columns for rows, columns in LARGEST):
        return None
    pairs = max(ceil_pow2(cdiv(n, 2)), 2)
    rows = max(ceil_pow2(m), 2 * pairs)
    warps = min(ceil_pow2((rows + 2 * pairs) // ROWS_PER_WARP), MOST_WARPS)
    pairs = max(pairs, warps)  # with more warps than pairs, Triton would spread the lanes over warps
    return Tile(ROWS=rows, GROUP=max(WARP_LANES // pairs, 1), PAIRS=pairs), warps


@triton.jit
def own_tiles(tiles: tl.tensor) -> Walk:
    """Just one. Around a real loop, the compiler would hold every address of the results in registers."""
    first = tl.program_id(0)
    return Walk(first, first + 1, 1)


@triton.jit
def _access(
    x: tl.tensor,
    strides: Strides,
    matrices: Range,
    shape: Shape,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tuple:
    """Addresses and mask of the left (SIDE 0) or the right tile."""
    row, lane = tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    matrix, slot = lane // PAIRS, lane % PAIRS
    column = SIDE * shape.width + slot
    at = x + (matrices.first + matrix) * strides.matrix
    at = at + row.to(tl.int64) * strides.row + column.to(tl.int64) * strides.column
    return at, (row < shape.rows) & (matrix < matrices.length) & (slot < shape.width) & (column < shape.columns)


@triton.jit
def load_columns(x: tl.tensor, strides: Strides, matrices: Range, shape: Shape, TILE: tl.constexpr) -> Sides:
    tiles = ()
    for side in tl.static_range(2):
        at, mask = _access(x, strides, matrices, shape, side, TILE.ROWS, TILE.GROUP * TILE.PAIRS, TILE.PAIRS)
        tiles += (tl.load(at, mask=mask, other=0.0).to(tl.float32),)
    left, right = tiles
    return Sides(left, right)


@triton.jit
def store_columns(
    x: tl.tensor, tiles: Sides, matrices: Range, shape: Shape, PAIRS: tl.constexpr, TRANSPOSED: tl.constexpr
) -> None:
    size = shape.rows * shape.columns
    strides = Strides(size, 1, shape.rows) if TRANSPOSED else Strides(size, shape.columns, 1)
    for side in tl.static_range(2):
        at, mask = _access(x, strides, matrices, shape, side, tiles.left.shape[0], tiles.left.shape[1], PAIRS)
        store(at, tiles[side], mask)


@triton.jit
def take(tile: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = max(tile.shape[0], lanes.shape[0])
    LANES: tl.constexpr = tile.shape[1]
    if ROWS == 1:  # as a matrix, a lone row would hand its layout on to the tiles
        taken = tl.gather(tile.reshape(LANES), lanes.reshape(LANES), 0)[None, :]
    else:
        taken = tl.gather(tile.broadcast_to(ROWS, LANES), lanes.broadcast_to(ROWS, LANES), 1)
    return taken
