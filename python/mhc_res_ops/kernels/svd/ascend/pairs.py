"""A pair of blocks as two tiles, since the copy engine moves only rows that are evenly spaced."""

import triton
import triton.language as tl

from ...target import dot_floats
from ..layout import Part, Sides, round_robin

AT_TABLE = tl.constexpr(2)  # pairs: one for each vector core beside a cube core


@triton.jit
def blocks_of(index: tl.tensor, turn: tl.tensor, pairs: tl.tensor) -> Sides:
    """Each two adjacent blocks are a couple, and it is the couples that meet in a round robin, two at a table.

    They stay for two rounds, in which each block meets the two of the other couple. A sweep starts with one more
    round, in which each block meets its own partner.
    """
    step, seat = turn % (2 * pairs - 1), index % AT_TABLE
    couples = round_robin(index // AT_TABLE, tl.maximum(step - 1, 0) // 2, tl.cdiv(pairs, AT_TABLE))
    own = 2 * tl.where(seat == 0, couples.left, couples.right)
    left, right = 2 * couples.left + seat, 2 * couples.right + (seat + step) % 2
    return Sides(tl.where(step == 0, own, left), tl.where(step == 0, own + 1, right))


@triton.jit
def parts_of(pair: Sides, WIDTH: tl.constexpr) -> tl.tuple:
    slot, left, right = tl.arange(0, WIDTH), pair.left, pair.right
    return (
        Part(left.first + slot, slot < left.columns, slot, slot),
        Part(right.first + slot, slot < right.columns, left.columns + slot, WIDTH + slot),
    )


@triton.jit
def symmetric(tile: tl.tensor) -> tl.tensor:
    """The cube's product is right as it is."""
    return tile


@triton.jit
def as_rotation(corners: tl.tuple, parts: tl.tuple) -> tl.tuple:
    return corners


@triton.jit
def rotated(tiles: tl.tuple, rotation: tl.tuple, PART: tl.constexpr) -> tl.tensor:
    total = tl.zeros_like(tiles[PART])
    for source in tl.static_range(len(tiles)):
        total = dot_floats(rotation[source * len(tiles) + PART].T, tiles[source], total)
    return total


@triton.jit
def column_per_lane(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The last axis always lies on the lanes."""
    return rows + columns


@triton.jit
def latest_stamp(stamps: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    """One by one, since a cube core has no vector unit."""
    latest = 0
    for pair in range(pairs):
        latest = tl.maximum(latest, tl.load(stamps + pair))
    return latest
