"""A pair of blocks as two tiles, since the copy engine moves only rows that are evenly spaced."""

import triton
import triton.language as tl

from ...target import dot_floats
from ..layout import Part, Sides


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
