"""What each chip does in its own way for the SVD. layout.py defines the groups that these functions take.

On the host
    as_batch(x)                         x [..., m, n] as [count, m, n], with strides that `load_columns` can read.
    on_chip_tile(m, n)                  The Tile and the warps for matrices with m >= n, or None if they do not fit.
    schedule().plan_rounds(...)         The launches that take blocks.py through all its rounds.

Small matrices
    own_tiles(tiles)                    The Walk of this program over that many tiles.
    load_columns(x, strides, ...)       The Sides of a group of matrices, in float32, and zero where there is no entry.
    store_columns(x, sides, ...)        The reverse, to contiguous matrices or their transposes.
    take(tile, lanes)                   tile[row, lanes[row, lane]]. A lone row of either serves for all of the other's.

A pair of blocks
    blocks_of(index, turn, pairs)       Their numbers, as Sides. Each two meet once in any 2 * pairs - 1 rounds.
    parts_of(pair, WIDTH)               Its columns, as one Part or as several that each move as a tile.
    symmetric(tile)                     A tile of a Gram matrix, from what `dot_floats` gave with SYMMETRIC.
    as_rotation(corners, parts)         Q, from its tile for each two parts, in the form that `rotated` takes.
    rotated(tiles, rotation, PART)      One part of X Q, from those of X. All hold a column in each row.
    column_per_lane(rows, columns)      The sum of these offsets, for a load that is to put a column on each lane.
    latest_stamp(stamps, pairs)         The largest of a matrix's stamps, which other programs may be raising.
"""

from types import ModuleType

from ..runtime import ASCEND

if ASCEND:
    from .ascend import pairs, small
else:
    from .nvidia import pairs, small  # type: ignore[no-redef]

as_batch, on_chip_tile, own_tiles = small.as_batch, small.on_chip_tile, small.own_tiles
load_columns, store_columns, take = small.load_columns, small.store_columns, small.take

parts_of, symmetric, as_rotation, rotated = pairs.parts_of, pairs.symmetric, pairs.as_rotation, pairs.rotated
blocks_of, column_per_lane, latest_stamp = pairs.blocks_of, pairs.column_per_lane, pairs.latest_stamp


def schedule() -> ModuleType:
    """It is imported late, because it runs the shared maths, which itself imports this file."""
    if ASCEND:
        from .ascend import rounds
    else:
        from .nvidia import rounds  # type: ignore[no-redef]
    return rounds
