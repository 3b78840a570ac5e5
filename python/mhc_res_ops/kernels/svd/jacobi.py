"""One-sided Jacobi on chip: plane rotations that make a matrix's columns orthogonal.

Columns lie on the lanes, in a left and a right tile [rows, lanes], and each lane rotates its two. A matrix takes PAIRS
adjacent lanes, of which the first `width` hold columns. Each side is a tuple of tiles that all get the same rotations:
the matrix, then the product of the rotations if that is wanted. Values that belong to a column are [1, lanes].
"""

import triton
import triton.language as tl

from ..common.floats import maximum, unit_of
from ..runtime import ASCEND
from ..target import largest, reciprocal

# Lengths are in units of the matrix's largest entry. A column shorter than LOST has no direction left and gets NOISE,
# which the rotations turn into one more vector of the basis. A singular value under ZERO may be that noise, and is 0.
LOST, NOISE, ZERO = tl.constexpr(2.0**-36), tl.constexpr(2.0**-27), tl.constexpr(2.0**-25)
# Columns are orthogonal when the squares of their cosines, each pair counted once, add up to no more than this.
CONVERGED = tl.constexpr(2e-10)
_NEGLIGIBLE = tl.constexpr(1e-14)  # a squared cosine that rounding alone gives
_TINY = tl.constexpr(2.0**-90)


@triton.jit
def _fraction(x: tl.tensor) -> tl.tensor:
    return x - tl.floor(x)


@triton.jit
def scatter(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Values from -1/2 to 1/2 that make a matrix of full rank. `row` and `column` are float32."""
    a, b = _fraction((row + 1.0) * 0.7548777), _fraction((column + 1.0) * 0.5698403)
    return _fraction((a + 1.0) * (b + 1.0) * 1021.0 + a * a * 509.0) - 0.5


@triton.jit
def noise_size(rows: tl.tensor) -> tl.tensor:
    """The factor that makes a column of `scatter` about NOISE long."""
    return NOISE * tl.sqrt(12.0 / tl.cast(rows, tl.float32))


@triton.jit
def lost(squares: tl.tuple, place: tl.tuple, columns: tl.tensor) -> tl.tuple:
    """For each side, 1 where one of the first `columns` columns needs noise."""
    count, flags = tl.cast(columns, tl.float32), ()
    for k in tl.static_range(2):
        flags += (tl.where((squares[k] < LOST * LOST) & (place[k] < count), 1.0, 0.0),)
    return flags


@triton.jit
def singular_values(lengths: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.where(lengths < ZERO, 0.0, lengths) * unit_of(peak)


@triton.jit
def slots(PAIRS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Each lane's place within its matrix. Ascend compares floats in vectors, and integers one by one."""
    lane = tl.arange(0, LANES).to(tl.float32)[None, :]
    return lane - tl.floor(lane * (1.0 / PAIRS)) * PAIRS


@triton.jit
def _lanes_of(slot: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """The lanes that hold these slots of each lane's own matrix."""
    LANES: tl.constexpr = slot.shape[1]
    return (tl.arange(0, LANES).to(tl.float32)[None, :] - slots(PAIRS, LANES) + slot).to(tl.int32)


@triton.jit
def _take(tile: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """The values in other lanes of the same row. A lone row of `tile` or `lanes` serves for all rows of the other."""
    ROWS: tl.constexpr = max(tile.shape[0], lanes.shape[0])
    LANES: tl.constexpr = tile.shape[1]
    if ASCEND or ROWS == 1:  # Ascend would go row by row, and NVIDIA would hand a lone row's layout on to the tiles
        flat = tl.arange(0, tile.shape[0])[:, None] * LANES + lanes if tile.shape[0] > 1 else lanes
        taken = tl.gather(tile.reshape(tile.numel), flat.reshape(ROWS * LANES), 0)
        taken = taken[None, :] if ROWS == 1 else taken.reshape(ROWS, LANES)
    else:
        taken = tl.gather(tile.broadcast_to(ROWS, LANES), lanes.broadcast_to(ROWS, LANES), 1)
    return taken


@triton.jit
def _across(values: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """[PAIRS, lanes]: for each lane, the values of all lanes of its matrix."""
    slot = tl.arange(0, PAIRS).to(tl.float32)[:, None].broadcast_to(PAIRS, values.shape[1])
    return _take(values, _lanes_of(slot, PAIRS))


@triton.jit
def total(values: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """The sum over each lane's matrix."""
    return tl.sum(_across(values, PAIRS), 0, keep_dims=True)


@triton.jit
def peak_of(left: tl.tensor, right: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """The largest magnitude in each lane's matrix; infinity if that holds NaN."""
    size = maximum(tl.abs(left), tl.abs(right))
    return largest(_across(largest(tl.where(size < float("inf"), size, float("inf")), 0), PAIRS), 0)


@triton.jit
def places(width: tl.tensor, reverse: tl.tensor, PAIRS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """The numbers of the left and the right columns. An unused lane gets numbers that no column has."""
    slot, count = slots(PAIRS, LANES), tl.cast(width, tl.float32)
    direction = 1.0 - 2.0 * tl.cast(reverse, tl.float32)
    left = (slot - (count - 0.5)) * direction + (count - 0.5)
    return tl.where(slot < count, left, 4.0 * PAIRS), tl.where(slot < count, left + count * direction, 4.0 * PAIRS)


@triton.jit
def identity(place: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    return tl.where(tl.arange(0, 2 * PAIRS).to(tl.float32)[:, None] == place, 1.0, 0.0)


@triton.jit
def inner(a: tl.tuple, b: tl.tuple, GRAM: tl.constexpr) -> tl.tensor:
    """The inner products of columns. With GRAM the tiles are (X^T X) Q and Q, and stand for X Q."""
    return tl.sum(a[0] * b[1 if GRAM else 0], 0, keep_dims=True)


@triton.jit
def _rotation(a: tl.tensor, b: tl.tensor, product: tl.tensor) -> tl.tuple:
    """Cosine, sine and tangent of the least angle that makes columns of squared lengths a and b orthogonal."""
    gap = tl.abs(b - a) * 0.5 + _TINY
    size = reciprocal(gap + tl.abs(product))
    x, y = gap * size, tl.where(b < a, -product, product) * size
    half = 0.5 * tl.rsqrt(x * x + y * y)
    squared = 0.5 + x * half
    secant = tl.rsqrt(squared)
    cosine, sine = squared * secant, y * half * secant
    excess = (cosine * cosine - 1.0 + sine * sine) * 0.5  # it would build up over thousands of rotations
    return cosine - cosine * excess, sine - sine * excess, sine * secant


@triton.jit
def sweep(
    left: tl.tuple, right: tl.tuple, width: tl.tensor, active: tl.tensor, PAIRS: tl.constexpr, GRAM: tl.constexpr
) -> tl.tuple:
    """Rotate each two columns once, where `active` is 1. Returns the sides, and each lane's sum of squared cosines.

    After each rotation one lane swaps its columns, and all pass their right one on around the ring. This moves half
    as much as a round robin, and leaves the columns in reverse order.
    """
    slot, count = slots(PAIRS, left[0].shape[1]), tl.cast(width, tl.float32)
    previous = _lanes_of(tl.where(slot == 0.0, count - 1.0, tl.where(slot < count, slot - 1.0, slot)), PAIRS)
    a, b = inner(left, left, GRAM), inner(right, right, GRAM)
    cosines = tl.zeros_like(a)
    for step in range(2 * width - 1):
        product = inner(left, right, GRAM) * active
        squared = product * reciprocal(tl.abs(a) + _TINY) * (product * reciprocal(tl.abs(b) + _TINY))
        cosines += squared
        cosine, sine, tangent = _rotation(a, b, product)
        turn, swap = squared > _NEGLIGIBLE, slot == tl.cast(step // 2, tl.float32)
        cosine, sine, moved = tl.where(turn, cosine, 1.0), tl.where(turn, sine, 0.0), tl.where(turn, tangent, 0.0)
        stay = tl.where(swap, sine, cosine), tl.where(swap, cosine, -sine)
        go = tl.where(swap, cosine, sine), tl.where(swap, -sine, cosine)
        staying, going = (), ()
        for k in tl.static_range(len(left)):
            staying += (left[k] * stay[0] + right[k] * stay[1],)
            going += (_take(left[k] * go[0] + right[k] * go[1], previous),)
        left, right = staying, going
        a, b = a - moved * product, b + moved * product
        a, b = tl.where(swap, b, a), _take(tl.where(swap, a, b), previous)
    return left, right, cosines


@triton.jit
def descending(
    lengths: tl.tuple, place: tl.tuple, columns: tl.tensor, width: tl.tensor, PAIRS: tl.constexpr
) -> tl.tuple:
    """For `pick`: where each side finds its columns once the first `columns` are sorted by `lengths`."""
    LANES: tl.constexpr = lengths[0].shape[1]
    count = tl.cast(columns, tl.float32)
    keys = (tl.where(place[0] < count, lengths[0], -1.0), tl.where(place[1] < count, lengths[1], -1.0))
    own, other = slots(PAIRS, LANES), tl.arange(0, PAIRS).to(tl.float32)[:, None]
    others, ranks = (_across(keys[0], PAIRS), _across(keys[1], PAIRS)), ()
    for side in tl.static_range(2):
        ahead = tl.zeros((PAIRS, LANES), tl.float32)
        for k in tl.static_range(2):
            tie = tl.where(other + k * PAIRS < own + side * PAIRS, 1.0, 0.0)
            ahead += tl.where(others[k] == keys[side], tie, tl.where(others[k] > keys[side], 1.0, 0.0))
        ranks += (_across(tl.sum(ahead, 0, keep_dims=True), PAIRS),)
    sources = ()
    for side in tl.static_range(2):
        rank = own + side * tl.cast(width, tl.float32)
        found = tl.where(ranks[0] == rank, other, 0.0) + tl.where(ranks[1] == rank, other + PAIRS, 0.0)
        sources += (tl.sum(found, 0, keep_dims=True),)
    return sources


@triton.jit
def pick(left: tl.tensor, right: tl.tensor, sources: tl.tuple, PAIRS: tl.constexpr) -> tl.tuple:
    """Two new tiles. A lane's column is in slot `source` of the left tile, or `source` - PAIRS of the right one."""
    tiles = ()
    for k in tl.static_range(2):
        lanes = _lanes_of(tl.where(sources[k] < PAIRS, sources[k], sources[k] - PAIRS), PAIRS)
        tiles += (tl.where(sources[k] < PAIRS, _take(left, lanes), _take(right, lanes)),)
    return tiles
