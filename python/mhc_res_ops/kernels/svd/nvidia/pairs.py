"""A pair of blocks as one tile, multiplied on the tensor cores."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import SVD_MAX_SIDE
from ...runtime import INTERPRETED
from ...target import dot_floats
from ..layout import Part, Sides, round_robin

NARROW_WIDTH = 8 if INTERPRETED else 16  # columns of the narrowest blocks into which a matrix is cut
MOST_PAIRS = tl.constexpr(SVD_MAX_SIDE // (2 * NARROW_WIDTH))

blocks_of = round_robin


class Rotation(NamedTuple):
    """Q = change + diag(kept). Tensor cores round towards zero, so what a column keeps of itself goes around them."""

    change: tl.tensor
    kept: tl.tensor  # 1 or 0 for each column


@triton.jit
def parts_of(pair: Sides, WIDTH: tl.constexpr) -> tl.tuple:
    place = tl.arange(0, 2 * WIDTH)
    slot, is_left = place % WIDTH, place < WIDTH
    exists = slot < tl.where(is_left, pair.left.columns, pair.right.columns)
    column = tl.where(is_left, pair.left.first, pair.right.first) + slot
    return (Part(column, exists, tl.where(is_left, 0, pair.left.columns) + slot, place),)


@triton.jit
def symmetric(tile: tl.tensor) -> tl.tensor:
    return (tile + tile.T) * 0.5


@triton.jit
def as_rotation(corners: tl.tuple, parts: tl.tuple) -> Rotation:
    (q,) = corners
    (part,) = parts
    kept = tl.where((part.gram_column[:, None] == part.gram_column[None, :]) & (q > 0.5), 1.0, 0.0)
    return Rotation(q - kept, tl.sum(kept, 1, keep_dims=True))


@triton.jit
def rotated(tiles: tl.tuple, rotation: Rotation, PART: tl.constexpr) -> tl.tensor:
    """The product is transposed, as tensor cores want the summed index of the second operand adjacent."""
    (tile,) = tiles
    zeros = tl.zeros_like(tile)
    return dot_floats(tile.T, rotation.change, zeros.T).T + tile * rotation.kept


@triton.jit
def column_per_lane(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Told that nothing is aligned, the compiler loads one value at a time, with the next one in the next thread."""
    return tl.multiple_of(rows + columns, [1, 1])


@triton.jit
def latest_stamp(stamps: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    pair = tl.arange(0, MOST_PAIRS)
    return tl.max(tl.load(stamps + pair, mask=pair < pairs, other=0, volatile=True))
