"""One step of block Jacobi, on a pair of blocks of columns: their Gram matrix, its rotations Q, and the product with Q.

A column lies in memory as a row. A pair is (first column of each block, columns in each block), and only the second
block is short unless it is empty. Its Gram matrix, and then Q, has a row for each column and 2 * PAIRS values in a row,
of which each block takes half.
"""

import triton
import triton.language as tl

from ..common.floats import maximum
from ..runtime import ASCEND
from ..target import dot_floats
from . import jacobi

ALIGN = tl.constexpr(8)  # divides the length of a column in memory


@triton.jit
def aligned_rows(m: tl.tensor) -> tl.tensor:
    """The rows that a column of X V takes in memory. That of V follows them."""
    return tl.cdiv(tl.cast(m, tl.int64), ALIGN) * ALIGN


@triton.jit
def _parts(pair: tl.tuple, PAIRS: tl.constexpr) -> tl.tuple:
    """The pair's columns as one tile, or for Ascend's copy engine as one per block.

    Each part is four vectors: the columns, whether they exist, and their row and their place in a Gram matrix.
    """
    firsts, counts = pair
    if ASCEND:
        slot, parts = tl.arange(0, PAIRS), ()
        for k in tl.static_range(2):
            parts += ((firsts[k] + slot, slot < counts[k], k * counts[0] + slot, k * PAIRS + slot),)
    else:
        place = tl.arange(0, 2 * PAIRS)
        slot, first = place % PAIRS, place < PAIRS
        exists = slot < tl.where(first, counts[0], counts[1])
        parts = ((tl.where(first, firsts[0], firsts[1]) + slot, exists, tl.where(first, 0, counts[0]) + slot, place),)
    return parts


@triton.jit
def _rows(x: tl.tensor, lengths: tl.tuple, part: tl.tuple, step: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Addresses and mask of one step's rows, as [columns, rows]. `lengths` are those in memory, and of what is used."""
    row, first = tl.arange(0, ROWS)[None, :], tl.cast(step, tl.int64) * ROWS
    at = x + part[0][:, None].to(tl.int64) * (lengths[0] // ALIGN * ALIGN) + first + row
    return at, part[1][:, None] & (row < tl.minimum(lengths[1] - first, ROWS).to(tl.int32) // ALIGN * ALIGN)


@triton.jit
def _corner(small: tl.tensor, rows: tl.tuple, columns: tl.tuple, PAIRS: tl.constexpr) -> tl.tuple:
    return small + rows[2][:, None] * (2 * PAIRS) + columns[3][None, :], rows[1][:, None] & columns[1][None, :]


@triton.jit
def gram(x: tl.tensor, lengths: tl.tuple, pair: tl.tuple, steps: tl.tuple, out: tl.tensor, T: tl.constexpr) -> None:
    """The Gram matrix of the rows in a range of steps."""
    parts, sums = _parts(pair, T.pairs), ()
    COUNT: tl.constexpr = len(parts)
    for _ in tl.static_range(COUNT * COUNT):
        sums += (tl.zeros((2 * T.pairs // COUNT, 2 * T.pairs // COUNT), tl.float32),)
    for step in tl.range(steps[0], steps[1], num_stages=T.stages):
        tiles, added = (), ()
        for i in tl.static_range(COUNT):
            at, mask = _rows(x, lengths, parts[i], step, T.rows)
            tiles += (tl.load(at, mask=mask, other=0.0),)
        for k in tl.static_range(COUNT * COUNT):
            added += (dot_floats(tiles[k // COUNT], tiles[k % COUNT].T, sums[k], True),)
        sums = added
    for k in tl.static_range(COUNT * COUNT):
        at, mask = _corner(out, parts[k // COUNT], parts[k % COUNT], T.pairs)
        tl.store(at, sums[k] if ASCEND else (sums[k] + sums[k].T) * 0.5, mask=mask)


@triton.jit
def rotate(x: tl.tensor, lengths: tl.tuple, pair: tl.tuple, steps: tl.tuple, q: tl.tensor, T: tl.constexpr) -> None:
    """Multiply the rows in a range of steps by Q, in place."""
    parts, corners = _parts(pair, T.pairs), ()
    COUNT: tl.constexpr = len(parts)
    for k in tl.static_range(COUNT * COUNT):
        at, mask = _corner(q, parts[k // COUNT], parts[k % COUNT], T.pairs)
        corners += (tl.load(at, mask=mask, other=0.0),)
    if not ASCEND:  # NVIDIA's matrix units round towards zero, so what a column keeps of itself goes around them
        kept = tl.where((parts[0][3][:, None] == parts[0][3][None, :]) & (corners[0] > 0.5), 1.0, 0.0)
        change, kept = corners[0] - kept, tl.sum(kept, 1, keep_dims=True)
    for step in tl.range(steps[0], steps[1], num_stages=T.stages):
        places, tiles = (), ()
        for i in tl.static_range(COUNT):
            places += (_rows(x, lengths, parts[i], step, T.rows),)
            tiles += (tl.load(places[i][0], mask=places[i][1], other=0.0),)
        for j in tl.static_range(COUNT):
            turned = tl.zeros_like(tiles[0])
            if ASCEND:
                for i in tl.static_range(COUNT):
                    turned = dot_floats(corners[i * COUNT + j].T, tiles[i], turned)
            else:  # they also want the second operand's summed index adjacent
                turned = dot_floats(tiles[0].T, change, turned.T).T + tiles[0] * kept
            tl.store(places[j][0], turned, mask=places[j][1])


@triton.jit
def _revive(
    x: tl.tensor, sizes: tl.tuple, first: tl.tensor, count: tl.tensor, lost: tl.tensor, turn: tl.tensor
) -> None:
    """Add noise to those of a block's columns where `lost` is 1."""
    m, length = sizes
    slot, row = tl.arange(0, lost.numel)[:, None], tl.arange(0, 16)[None, :]
    column = slot.to(tl.float32) + tl.cast(first + (turn + 1) * 61, tl.float32)
    for step in range(tl.cdiv(m, 16)):
        start = tl.cast(step, tl.int64) * 16
        at = x + (first + slot).to(tl.int64) * length + start + row
        mask = (slot < count) & (row < tl.minimum(m - start, 16).to(tl.int32))
        fresh = jacobi.scatter(row.to(tl.float32) + tl.cast(start, tl.float32), column) * jacobi.noise_size(m)
        tl.store(at, tl.load(at, mask=mask, other=0.0) + fresh * lost.T, mask=mask)


@triton.jit
def _cosines(sides: tl.tuple, squares: tl.tuple) -> tl.tensor:
    """The sum of the squared cosines between columns, from the two sides of their Gram matrix and of the identity."""
    inverse = [tl.rsqrt(maximum(square, jacobi.LOST * jacobi.LOST)) for square in squares]
    of_rows = tl.sum(sides[0][1] * inverse[0] + sides[1][1] * inverse[1], 1, keep_dims=True)
    left = sides[0][0] * (1.0 - sides[0][1]) * inverse[0] * of_rows
    right = sides[1][0] * (1.0 - sides[1][1]) * inverse[1] * of_rows
    return tl.sum(tl.sum(left * left + right * right, 0)) * 0.5


@triton.jit
def solve(
    x: tl.tensor,
    grams: tl.tensor,
    norms: tl.tensor,
    stamp: tl.tensor,
    pair: tl.tuple,
    sizes: tl.tuple,
    turn: tl.tensor,
    PAIRS: tl.constexpr,
) -> None:
    """Sum the shares of a Gram matrix, and note the columns' lengths in `norms`. Unless that is all there is, put Q in
    place of the first share and set `stamp` to turn + 1.

    Q also sorts the columns by length, which saves many sweeps on a graded matrix.
    """
    m, length, width, shares, most_sweeps = sizes
    firsts, counts = pair
    columns, slot = counts[0] + counts[1], tl.arange(0, PAIRS)[None, :]
    row = tl.arange(0, 2 * PAIRS)[:, None]
    offsets, masks = row * (2 * PAIRS) + slot, [(row < columns) & (slot < count) for count in counts]
    if not ASCEND:  # one value at a time, which puts a column on each lane
        offsets = tl.multiple_of(offsets, [1, 1])
    first, second = tl.zeros((2 * PAIRS, PAIRS), tl.float32), tl.zeros((2 * PAIRS, PAIRS), tl.float32)
    for share in range(shares):
        at = grams + share * (4 * PAIRS) * width + offsets
        first += tl.load(at, mask=masks[0], other=0.0)
        second += tl.load(at + PAIRS, mask=masks[1], other=0.0)
    place = jacobi.places(width, 0, PAIRS, PAIRS)
    left, right = (first, jacobi.identity(place[0], PAIRS)), (second, jacobi.identity(place[1], PAIRS))
    diagonal = [jacobi.inner(side, side, True) for side in (left, right)]
    lost = jacobi.lost(diagonal, place, columns)
    any_lost = tl.sum(lost[0] + lost[1]) > 0.0
    for k in tl.static_range(2):
        at = tl.arange(0, PAIRS)
        tl.store(norms + firsts[k] + at, tl.sqrt(diagonal[k]).reshape(PAIRS), mask=at < counts[k])
        if any_lost:
            _revive(x, (m, length), firsts[k], counts[k], lost[k], turn)

    remaining = _cosines((left, right), diagonal)
    if any_lost | (remaining > jacobi.CONVERGED):
        sweeps = 0
        while (sweeps < most_sweeps) & (remaining > jacobi.CONVERGED):
            left, right, met = jacobi.sweep(left, right, width, 1.0, PAIRS, True)
            remaining = tl.sum(met)
            sweeps += 1
        diagonal = [tl.abs(jacobi.inner(side, side, True)) for side in (left, right)]
        sources = jacobi.descending(diagonal, jacobi.places(width, sweeps % 2, PAIRS, PAIRS), columns, width, PAIRS)
        q = jacobi.pick(left[1], right[1], sources, PAIRS)
        for k in tl.static_range(2):
            tl.store(grams + offsets + k * PAIRS, q[k], mask=masks[k])
        tl.store(stamp + tl.arange(0, 1), tl.zeros((1,), tl.int32) + (turn + 1))
