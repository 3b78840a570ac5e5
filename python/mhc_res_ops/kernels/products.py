"""Matrix products at float32 accuracy from matrix units that take narrower values.

A float32 value is the sum of three bfloat16 parts, and the product of two parts is exact. Two parts hold 16 bits, which
is all of a float16, and 256 times finer than the bfloat16 streams that they are used beside. Two float16 parts hold 22
bits and take half the products of three, but each line that is summed over must be scaled into float16's range.
"""

import triton
import triton.language as tl

from .primitives import dot, maximum, narrow_pairs, padded, stack, unit_of, unstack, widen
from .runtime import ASCEND

LOW = tl.constexpr(2.0**-11)


@triton.constexpr_function
def part_count(streams: tl.dtype) -> int:
    """How many parts a float32 operand has beside streams of this dtype."""
    return 3 if streams.primitive_bitwidth == 32 else 2


@triton.jit
def half_unit(size: tl.tensor) -> tl.tensor:
    """The power of two in whose units values up to `size` fill float16's range."""
    return maximum(unit_of(size), 2.0**-102) * 2.0**-13


@triton.jit
def halves(x: tl.tensor) -> tl.tuple:
    """Two float16 parts with x = high + low * LOW, for x in a `half_unit`. Values from 2**-14 keep 22 bits."""
    high = narrow_pairs(x, tl.float16)
    return high, narrow_pairs((x - widen(high)) * (1.0 / LOW), tl.float16)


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
    """On NVIDIA, the tiles as one wide tile, since each product there starts with a wait. Zeros pad it."""
    if not ASCEND:
        ROWS: tl.constexpr = tiles[0].shape[0]
        wide = stack(tiles).reshape(ROWS, tiles[0].shape[1], padded(len(tiles))).permute(0, 2, 1)
        tiles = (wide.reshape(ROWS, wide.numel // ROWS),)
    return tiles


@triton.jit
def apart(tiles: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """The inverse of `side_by_side`."""
    if len(tiles) < COUNT:
        ROWS: tl.constexpr = tiles[0].shape[0]
        COLUMNS: tl.constexpr = tiles[0].shape[1] // padded(COUNT)
        tall = tiles[0].reshape(ROWS, padded(COUNT), COLUMNS).permute(0, 2, 1).reshape(ROWS * COLUMNS, padded(COUNT))
        tiles = [tile.reshape(ROWS, COLUMNS) for tile in unstack(tall, COUNT)]
    return tiles


@triton.jit
def transposed(parts: tl.tuple) -> tl.tuple:
    return [part.T for part in parts]


@triton.jit
def dot_parts(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    """total + a @ b, without the products that are finer than the finest part."""
    for i in tl.static_range(len(a)):
        for j in tl.static_range(len(b)):
            if i + j < len(b) or j == 0:
                total = dot(a[i], b[j], total)
    return total


@triton.jit
def dot_floats(a: tl.tensor, b: tl.tensor, total: tl.tensor, SYMMETRIC: tl.constexpr = False) -> tl.tensor:
    """total + a @ b for float32 operands. If SYMMETRIC, only its symmetric part is right.

    On NVIDIA each operand is two TF32 parts. Triton's own tf32x3 spends twice the instructions on splitting them.
    """
    if ASCEND:
        total = dot(a, b, total)
    else:
        high = [((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True) for x in (a, b)]
        if SYMMETRIC:
            small = tl.dot((a - high[0]) * 2.0, high[1], input_precision="tf32")
        else:
            small = tl.dot(a - high[0], high[1], input_precision="tf32")
            small = tl.dot(high[0], b - high[1], small, input_precision="tf32")
        total += tl.dot(high[0], high[1], small, input_precision="tf32")
    return total
