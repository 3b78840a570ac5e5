"""Matrix products at float32 accuracy from the bfloat16 matrix units.

A float32 value is the sum of three bfloat16 parts, and the product of two parts is exact. Two parts hold 16 bits, which
is all of a float16, and 256 times finer than the bfloat16 streams that they are used beside.
"""

import triton
import triton.language as tl

from .platform import ASCEND
from .primitives import dot, narrow_pairs, padded, stack, unstack, widen


@triton.constexpr_function
def part_count(streams: tl.dtype) -> int:
    """How many parts a float32 operand has beside streams of this dtype."""
    return 3 if streams.primitive_bitwidth == 32 else 2


@triton.jit
def parts_of(x: tl.tensor, STREAMS: tl.constexpr) -> tl.tuple:
    """`x` as an operand of `dot_parts`, beside streams of the dtype STREAMS."""
    if x.dtype == tl.bfloat16 and tl.bfloat16 == STREAMS:
        parts = (x,)
    elif ASCEND and tl.bfloat16 != STREAMS:  # the cube unit multiplies float32 itself
        parts = (x.to(tl.float32),)
    else:
        rest, parts = x.to(tl.float32), ()
        for _ in tl.static_range(part_count(STREAMS)):
            part = narrow_pairs(rest, tl.bfloat16)
            rest -= widen(part)
            parts += (part,)
    return parts


@triton.jit
def side_by_side(tiles: tl.tuple) -> tl.tuple:
    """On NVIDIA, a power of two of tiles as one wide tile, since each product there starts with a wait."""
    if not ASCEND and len(tiles) == padded(len(tiles)):
        ROWS: tl.constexpr = tiles[0].shape[0]
        wide = stack(tiles).reshape(ROWS, tiles[0].shape[1], len(tiles)).permute(0, 2, 1)
        tiles = (wide.reshape(ROWS, wide.numel // ROWS),)
    return tiles


@triton.jit
def apart(tiles: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """The inverse of `side_by_side`."""
    if len(tiles) < COUNT:
        ROWS: tl.constexpr = tiles[0].shape[0]
        COLUMNS: tl.constexpr = tiles[0].shape[1] // COUNT
        tall = tiles[0].reshape(ROWS, COUNT, COLUMNS).permute(0, 2, 1).reshape(ROWS * COLUMNS, COUNT)
        tiles = [tile.reshape(ROWS, COLUMNS) for tile in unstack(tall, COUNT)]
    return tiles


@triton.jit
def transposed(parts: tl.tuple) -> tl.tuple:
    return [part.T for part in parts]


@triton.jit
def dot_parts(a: tl.tuple, b: tl.tuple, total: tl.tensor, A_STEP: tl.constexpr = 1) -> tl.tensor:
    """total + a @ b, without the products that are finer than the finest part. a[i] starts at part i * A_STEP."""
    for i in tl.static_range(len(a)):
        for j in tl.static_range(len(b)):
            if i * A_STEP + j < len(b) or j == 0:
                total = dot(a[i], b[j], total)
    return total
