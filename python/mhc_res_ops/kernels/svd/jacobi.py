"""One-sided Jacobi on chip: plane rotations that make a matrix's columns orthogonal.

layout.py says how the columns lie on the lanes. A *stack* is a tuple of one side's tiles that all get the same
rotations: the MATRIX, then the product of the ROTATIONS if that is wanted. Values that belong to a column are
[1, lanes].
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.floats import maximum, unit_of
from ..target import largest, reciprocal
from .layout import Sides, slots
from .target import take

MATRIX, ROTATIONS = tl.constexpr(0), tl.constexpr(1)  # the tiles of a stack

# Lengths are in units of the matrix's largest entry. A column shorter than LOST has no direction left and gets NOISE,
# which the rotations turn into one more vector of the basis. A singular value under ZERO may be that noise, and is 0.
LOST, NOISE, ZERO = tl.constexpr(2.0**-36), tl.constexpr(2.0**-27), tl.constexpr(2.0**-25)
# Columns are orthogonal when the squares of their cosines, each pair counted once, add up to no more than this.
CONVERGED = tl.constexpr(2e-10)
_NEGLIGIBLE = tl.constexpr(1e-14)  # a squared cosine that rounding alone gives
_TINY = tl.constexpr(2.0**-90)  # keeps a divisor off zero, and is far below the square of LOST


class Rotation(NamedTuple):
    cosine: tl.tensor
    sine: tl.tensor
    tangent: tl.tensor


@triton.jit
def _fraction(x: tl.tensor) -> tl.tensor:
    return x - tl.floor(x)


@triton.jit
def scatter(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Values from -1/2 to 1/2 that make a matrix of full rank. `row` and `column` are float32.

    The two steps are 1 / p and 1 / p^2 of the plastic number p, whose multiples spread evenly. The two primes are large
    enough to wrap their product many times, and leave it a dozen bits of fraction.
    """
    a, b = _fraction((row + 1.0) * 0.7548777), _fraction((column + 1.0) * 0.5698403)
    return _fraction((a + 1.0) * (b + 1.0) * 1021.0 + a * a * 509.0) - 0.5


@triton.jit
def noise_size(rows: tl.tensor) -> tl.tensor:
    """The factor that makes a column of `scatter`, whose values have a variance of 1 / 12, about NOISE long."""
    return NOISE * tl.sqrt(12.0 / tl.cast(rows, tl.float32))


@triton.jit
def lost(squares: Sides, place: Sides, columns: tl.tensor) -> Sides:
    """1 where one of the first `columns` columns needs noise."""
    count = tl.cast(columns, tl.float32)
    return Sides(
        tl.where((squares.left < LOST * LOST) & (place.left < count), 1.0, 0.0),
        tl.where((squares.right < LOST * LOST) & (place.right < count), 1.0, 0.0),
    )


@triton.jit
def singular_values(lengths: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.where(lengths < ZERO, 0.0, lengths) * unit_of(peak)


@triton.jit
def _lanes_of(slot: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """The lanes that hold these slots of each lane's own matrix."""
    LANES: tl.constexpr = slot.shape[1]
    return (tl.arange(0, LANES).to(tl.float32)[None, :] - slots(PAIRS, LANES) + slot).to(tl.int32)


@triton.jit
def _across(values: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """[PAIRS, lanes]: for each lane, the values of all lanes of its matrix."""
    slot = tl.arange(0, PAIRS).to(tl.float32)[:, None].broadcast_to(PAIRS, values.shape[1])
    return take(values, _lanes_of(slot, PAIRS))


@triton.jit
def total(values: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """The sum over each lane's matrix."""
    return tl.sum(_across(values, PAIRS), 0, keep_dims=True)


@triton.jit
def peak_of(tiles: Sides, PAIRS: tl.constexpr) -> tl.tensor:
    """The largest magnitude in each lane's matrix; infinity if that holds NaN."""
    size = maximum(tl.abs(tiles.left), tl.abs(tiles.right))
    return largest(_across(largest(tl.where(size < float("inf"), size, float("inf")), 0), PAIRS), 0)


@triton.jit
def places(width: tl.tensor, reverse: tl.tensor, PAIRS: tl.constexpr, LANES: tl.constexpr) -> Sides:
    """The number of each column. An unused lane gets a number that no column has."""
    UNUSED: tl.constexpr = 4.0 * PAIRS
    slot, count = slots(PAIRS, LANES), tl.cast(width, tl.float32)
    direction = 1.0 - 2.0 * tl.cast(reverse, tl.float32)
    left = (slot - (count - 0.5)) * direction + (count - 0.5)
    return Sides(tl.where(slot < count, left, UNUSED), tl.where(slot < count, left + count * direction, UNUSED))


@triton.jit
def identity(place: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    return tl.where(tl.arange(0, 2 * PAIRS).to(tl.float32)[:, None] == place, 1.0, 0.0)


@triton.jit
def inner(a: tl.tuple, b: tl.tuple, GRAM: tl.constexpr) -> tl.tensor:
    """The inner products of two stacks' columns. With GRAM a stack is (X^T X) Q and Q, and stands for X Q."""
    return tl.sum(a[MATRIX] * b[ROTATIONS if GRAM else MATRIX], 0, keep_dims=True)


@triton.jit
def squared_lengths(left: tl.tuple, right: tl.tuple, GRAM: tl.constexpr) -> Sides:
    return Sides(inner(left, left, GRAM), inner(right, right, GRAM))


@triton.jit
def _rotation(a: tl.tensor, b: tl.tensor, product: tl.tensor) -> Rotation:
    """By the least angle that makes two columns orthogonal, whose squared lengths are a and b."""
    gap = tl.abs(b - a) * 0.5 + _TINY
    size = reciprocal(gap + tl.abs(product))
    x, y = gap * size, tl.where(b < a, -product, product) * size
    half = 0.5 * tl.rsqrt(x * x + y * y)
    squared = 0.5 + x * half
    secant = tl.rsqrt(squared)
    cosine, sine = squared * secant, y * half * secant
    excess = (cosine * cosine - 1.0 + sine * sine) * 0.5  # it would build up over thousands of rotations
    return Rotation(cosine - cosine * excess, sine - sine * excess, sine * secant)


@triton.jit
def sweep(
    left: tl.tuple, right: tl.tuple, width: tl.tensor, active: tl.tensor, PAIRS: tl.constexpr, GRAM: tl.constexpr
) -> tl.tuple:
    """Rotate each two columns once, where `active` is 1. Returns the stacks, and each lane's sum of squared cosines.

    After each rotation one lane swaps its columns, and all pass their right one on around the ring. This moves half
    as much as a round robin, and leaves the columns in reverse order.
    """
    slot, count = slots(PAIRS, left[MATRIX].shape[1]), tl.cast(width, tl.float32)
    previous = _lanes_of(tl.where(slot == 0.0, count - 1.0, tl.where(slot < count, slot - 1.0, slot)), PAIRS)
    a, b = squared_lengths(left, right, GRAM)
    cosines = tl.zeros_like(a)
    for step in range(2 * width - 1):
        product = inner(left, right, GRAM) * active
        squared = product * reciprocal(tl.abs(a) + _TINY) * (product * reciprocal(tl.abs(b) + _TINY))
        cosines += squared
        cosine, sine, tangent = _rotation(a, b, product)
        turn, swap = squared > _NEGLIGIBLE, slot == tl.cast(step // 2, tl.float32)
        cosine, sine, moved = tl.where(turn, cosine, 1.0), tl.where(turn, sine, 0.0), tl.where(turn, tangent, 0.0)
        # The weights of the two columns in the one that stays, and in the one that is passed on.
        stay = Sides(tl.where(swap, sine, cosine), tl.where(swap, cosine, -sine))
        go = Sides(tl.where(swap, cosine, sine), tl.where(swap, -sine, cosine))
        staying, going = (), ()
        for k in tl.static_range(len(left)):
            staying += (left[k] * stay.left + right[k] * stay.right,)
            going += (take(left[k] * go.left + right[k] * go.right, previous),)
        left, right = staying, going
        a, b = a - moved * product, b + moved * product
        a, b = tl.where(swap, b, a), take(tl.where(swap, a, b), previous)
    return left, right, cosines


@triton.jit
def descending(lengths: Sides, place: Sides, columns: tl.tensor, width: tl.tensor, PAIRS: tl.constexpr) -> tl.tuple:
    """For `pick`: where each side finds its columns once the first `columns` are sorted by `lengths`."""
    LANES: tl.constexpr = lengths.left.shape[1]
    count = tl.cast(columns, tl.float32)
    keys = Sides(tl.where(place.left < count, lengths.left, -1.0), tl.where(place.right < count, lengths.right, -1.0))
    own, other = slots(PAIRS, LANES), tl.arange(0, PAIRS).to(tl.float32)[:, None]
    others, ranks = Sides(_across(keys.left, PAIRS), _across(keys.right, PAIRS)), ()
    for side in tl.static_range(2):  # a column's rank is the count of those that are ahead of it
        ahead = tl.zeros((PAIRS, LANES), tl.float32)
        for k in tl.static_range(2):
            tie = tl.where(other + k * PAIRS < own + side * PAIRS, 1.0, 0.0)
            ahead += tl.where(others[k] == keys[side], tie, tl.where(others[k] > keys[side], 1.0, 0.0))
        ranks += (_across(tl.sum(ahead, 0, keep_dims=True), PAIRS),)
    left_ranks, right_ranks = ranks
    sources = ()
    for side in tl.static_range(2):
        rank = own + side * tl.cast(width, tl.float32)
        found = tl.where(left_ranks == rank, other, 0.0) + tl.where(right_ranks == rank, other + PAIRS, 0.0)
        sources += (tl.sum(found, 0, keep_dims=True),)
    return sources


@triton.jit
def pick(left: tl.tensor, right: tl.tensor, sources: tl.tuple, PAIRS: tl.constexpr) -> Sides:
    """Two new tiles. A lane's column is in slot `source` of the left tile, or `source` - PAIRS of the right one."""
    tiles = ()
    for side in tl.static_range(2):
        source = sources[side]
        lanes = _lanes_of(tl.where(source < PAIRS, source, source - PAIRS), PAIRS)
        tiles += (tl.where(source < PAIRS, take(left, lanes), take(right, lanes)),)
    new_left, new_right = tiles
    return Sides(new_left, new_right)
