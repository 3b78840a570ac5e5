"""Matrix products at float32 accuracy from matrix units that take narrower values.

A float32 value is the sum of three bfloat16 *parts*, and the product of two parts is exact. Two parts hold 16 bits,
which is all of a float16, and 256 times finer than the bfloat16 streams that they are used beside. Two float16
*halves* hold 22 bits and take half the products of three parts, but each line that is summed over must first be scaled
into float16's range.
"""

import triton
import triton.language as tl

from ..target import MULTIPLIES_FLOAT32, dot, narrow_tile, widen
from .floats import maximum, unit_of

LOW = tl.constexpr(2.0**-11)  # what the low half counts in: the high one takes the first 11 bits


@triton.constexpr_function
def part_count(streams: tl.dtype) -> int:
    """How many parts a float32 operand has beside streams of this dtype."""
    return 3 if streams.primitive_bitwidth == 32 else 2


@triton.jit
def half_unit(size: tl.tensor) -> tl.tensor:
    """The power of two in whose units values up to `size` are under 2**14, and so fill float16's range.

    It is at least 2**-115, which leaves room for LOW above float32's subnormal numbers.
    """
    return maximum(unit_of(size), 2.0**-102) * 2.0**-13


@triton.jit
def halves(x: tl.tensor) -> tl.tuple:
    """Two float16 tiles with x = high + low * LOW, for x in a `half_unit`. Values from 2**-14 keep 22 bits."""
    high = narrow_tile(x, tl.float16)
    return high, narrow_tile((x - widen(high)) * (1.0 / LOW), tl.float16)


@triton.jit
def parts_of(x: tl.tensor, STREAMS: tl.constexpr) -> tl.tuple:
    """`x` as an operand of `dot_parts`, beside streams of the dtype STREAMS."""
    if x.dtype == tl.bfloat16 and tl.bfloat16 == STREAMS:
        parts = (x,)
    elif MULTIPLIES_FLOAT32 and tl.bfloat16 != STREAMS:
        parts = (x.to(tl.float32),)
    else:
        rest, parts = x.to(tl.float32), ()
        for _ in tl.static_range(part_count(STREAMS)):
            part = narrow_tile(rest, tl.bfloat16)
            rest -= widen(part)
            parts += (part,)
    return parts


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
