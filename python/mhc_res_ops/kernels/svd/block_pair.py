"""One step of block Jacobi, on a pair of blocks of columns: their Gram matrix, its rotations Q, and the product with Q.

A pair is the Sides of two Blocks. Only the right one is short, unless it is empty. Its Gram matrix, and then Q, has a
row for each column and 2 * WIDTH values in a row, of which each block takes half.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.floats import maximum
from ..target import dot_floats
from . import jacobi
from .jacobi import MATRIX, ROTATIONS
from .layout import ALIGN, Block, Part, Sides
from .target import as_rotation, column_per_lane, parts_of, rotated, symmetric

_NOISE_ROWS = tl.constexpr(16)  # that get noise at a time: few, since this is rare and must not take room on chip
_NOISE_STEP = tl.constexpr(61)  # columns by which the noise moves on in each round; a prime, unlike a block's width


class Sizes(NamedTuple):
    """Those of a launch. On the host they are integers."""

    matrices: tl.tensor
    m: tl.tensor
    n: tl.tensor
    length: tl.tensor  # of a column in memory: that of X V, then that of V if it is wanted
    width: tl.tensor  # columns of a block
    pairs: tl.tensor  # of blocks in a matrix
    shares: tl.tensor  # into which a pair's rows are cut
    sweeps: tl.tensor  # over a Gram matrix, at most


class Steps(NamedTuple):
    """A range of the steps that cover a column's first `rows` values."""

    first: tl.tensor
    end: tl.tensor
    rows: tl.tensor


@triton.jit
def aligned_rows(m: tl.tensor) -> tl.tensor:
    """The rows that a column of X V takes in memory. That of V follows them."""
    return tl.cdiv(tl.cast(m, tl.int64), ALIGN) * ALIGN


@triton.jit
def _rows(
    x: tl.tensor, length: tl.tensor, rows: tl.tensor, part: Part, step: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """Addresses and mask of one step's rows, as [columns, ROWS]. Rounding to ALIGN only shows the compiler that."""
    row, first = tl.arange(0, ROWS)[None, :], tl.cast(step, tl.int64) * ROWS
    at = x + part.column[:, None].to(tl.int64) * (length // ALIGN * ALIGN) + first + row
    return at, part.exists[:, None] & (row < tl.minimum(rows - first, ROWS).to(tl.int32) // ALIGN * ALIGN)


@triton.jit
def _corner(small: tl.tensor, rows: Part, columns: Part, WIDTH: tl.constexpr) -> tl.tuple:
    """Addresses and mask of the tile of a Gram matrix, or of Q, where two parts meet."""
    at = small + rows.gram_row[:, None] * (2 * WIDTH) + columns.gram_column[None, :]
    return at, rows.exists[:, None] & columns.exists[None, :]


@triton.jit
def gram(x: tl.tensor, length: tl.tensor, pair: Sides, steps: Steps, out: tl.tensor, BLOCKS: tl.constexpr) -> None:
    """The Gram matrix of the rows in a range of steps."""
    parts, sums = parts_of(pair, BLOCKS.WIDTH), ()
    COUNT: tl.constexpr = len(parts)
    SIDE: tl.constexpr = 2 * BLOCKS.WIDTH // COUNT
    for _ in tl.static_range(COUNT * COUNT):
        sums += (tl.zeros((SIDE, SIDE), tl.float32),)
    for step in tl.range(steps.first, steps.end, num_stages=BLOCKS.STAGES):
        tiles, added = (), ()
        for i in tl.static_range(COUNT):
            at, mask = _rows(x, length, steps.rows, parts[i], step, BLOCKS.ROWS)
            tiles += (tl.load(at, mask=mask, other=0.0),)
        for k in tl.static_range(COUNT * COUNT):
            added += (dot_floats(tiles[k // COUNT], tiles[k % COUNT].T, sums[k], SYMMETRIC=True),)
        sums = added
    for k in tl.static_range(COUNT * COUNT):
        at, mask = _corner(out, parts[k // COUNT], parts[k % COUNT], BLOCKS.WIDTH)
        tl.store(at, symmetric(sums[k]), mask=mask)


@triton.jit
def rotate(x: tl.tensor, length: tl.tensor, pair: Sides, steps: Steps, q: tl.tensor, BLOCKS: tl.constexpr) -> None:
    """Multiply the rows in a range of steps by Q, in place."""
    parts, corners = parts_of(pair, BLOCKS.WIDTH), ()
    COUNT: tl.constexpr = len(parts)
    for k in tl.static_range(COUNT * COUNT):
        at, mask = _corner(q, parts[k // COUNT], parts[k % COUNT], BLOCKS.WIDTH)
        corners += (tl.load(at, mask=mask, other=0.0),)
    rotation = as_rotation(corners, parts)
    for step in tl.range(steps.first, steps.end, num_stages=BLOCKS.STAGES):
        addresses, masks, tiles = (), (), ()
        for i in tl.static_range(COUNT):
            rows_at, inside = _rows(x, length, steps.rows, parts[i], step, BLOCKS.ROWS)
            addresses, masks = addresses + (rows_at,), masks + (inside,)
            tiles += (tl.load(rows_at, mask=inside, other=0.0),)
        for j in tl.static_range(COUNT):
            tl.store(addresses[j], rotated(tiles, rotation, j), mask=masks[j])


@triton.jit
def _revive(x: tl.tensor, sizes: Sizes, block: Block, lost: tl.tensor, turn: tl.tensor) -> None:
    """Add noise to those of a block's columns where `lost` is 1."""
    slot, row = tl.arange(0, lost.numel)[:, None], tl.arange(0, _NOISE_ROWS)[None, :]
    column = slot.to(tl.float32) + tl.cast(block.first + (turn + 1) * _NOISE_STEP, tl.float32)
    for step in range(tl.cdiv(sizes.m, _NOISE_ROWS)):
        start = tl.cast(step, tl.int64) * _NOISE_ROWS
        at = x + (block.first + slot).to(tl.int64) * sizes.length + start + row
        mask = (slot < block.columns) & (row < tl.minimum(sizes.m - start, _NOISE_ROWS).to(tl.int32))
        fresh = jacobi.scatter(row.to(tl.float32) + tl.cast(start, tl.float32), column) * jacobi.noise_size(sizes.m)
        tl.store(at, tl.load(at, mask=mask, other=0.0) + fresh * lost.T, mask=mask)


@triton.jit
def _cosines(left: tl.tuple, right: tl.tuple, squares: Sides) -> tl.tensor:
    """The sum of the squared cosines between columns, from stacks of their Gram matrix and the identity."""
    left_inverse, right_inverse = [tl.rsqrt(maximum(square, jacobi.LOST * jacobi.LOST)) for square in squares]
    of_rows = tl.sum(left[ROTATIONS] * left_inverse + right[ROTATIONS] * right_inverse, 1, keep_dims=True)
    of_left = left[MATRIX] * (1.0 - left[ROTATIONS]) * left_inverse * of_rows
    of_right = right[MATRIX] * (1.0 - right[ROTATIONS]) * right_inverse * of_rows
    return tl.sum(tl.sum(of_left * of_left + of_right * of_right, 0)) * 0.5


@triton.jit
def solve(
    x: tl.tensor,
    grams: tl.tensor,
    norms: tl.tensor,
    stamp: tl.tensor,
    pair: Sides,
    sizes: Sizes,
    turn: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """Sum the shares of a Gram matrix, and note the columns' lengths in `norms`. Unless the columns are orthogonal,
    put Q in place of the first share and set `stamp` to turn + 1.

    Q also sorts the columns by length, which saves many sweeps on a graded matrix.
    """
    WIDTH: tl.constexpr = BLOCKS.WIDTH
    width, columns = sizes.width, pair.left.columns + pair.right.columns
    slot, row = tl.arange(0, WIDTH)[None, :], tl.arange(0, 2 * WIDTH)[:, None]
    offsets = column_per_lane(row * (2 * WIDTH), slot)
    masks = Sides((row < columns) & (slot < pair.left.columns), (row < columns) & (slot < pair.right.columns))
    left_gram, right_gram = tl.zeros((2 * WIDTH, WIDTH), tl.float32), tl.zeros((2 * WIDTH, WIDTH), tl.float32)
    for share in range(sizes.shares):
        at = grams + share * (4 * WIDTH) * width + offsets
        left_gram += tl.load(at, mask=masks.left, other=0.0)
        right_gram += tl.load(at + WIDTH, mask=masks.right, other=0.0)
    place = jacobi.places(width, 0, WIDTH, WIDTH)
    left, right = (left_gram, jacobi.identity(place.left, WIDTH)), (right_gram, jacobi.identity(place.right, WIDTH))
    squares = jacobi.squared_lengths(left, right, GRAM=True)
    lost = jacobi.lost(squares, place, columns)
    any_lost = tl.sum(lost.left + lost.right) > 0.0
    for side in tl.static_range(2):
        block, lane = pair[side], tl.arange(0, WIDTH)
        tl.store(norms + block.first + lane, tl.sqrt(squares[side]).reshape(WIDTH), mask=lane < block.columns)
        if any_lost:
            _revive(x, sizes, block, lost[side], turn)

    remaining = _cosines(left, right, squares)
    if any_lost | (remaining > jacobi.CONVERGED):
        sweeps = 0
        while (sweeps < sizes.sweeps) & (remaining > jacobi.CONVERGED):
            left, right, met = jacobi.sweep(left, right, width, 1.0, WIDTH, GRAM=True)
            remaining = tl.sum(met)
            sweeps += 1
        keys = Sides(tl.abs(jacobi.inner(left, left, GRAM=True)), tl.abs(jacobi.inner(right, right, GRAM=True)))
        sources = jacobi.descending(keys, jacobi.places(width, sweeps % 2, WIDTH, WIDTH), columns, width, WIDTH)
        q = jacobi.pick(left[ROTATIONS], right[ROTATIONS], sources, WIDTH)
        for side in tl.static_range(2):
            tl.store(grams + offsets + side * WIDTH, q[side], mask=masks[side])
        tl.store(stamp + tl.arange(0, 1), tl.zeros((1,), tl.int32) + (turn + 1))
    elif BLOCKS.ALWAYS_ROTATES:
        for side in tl.static_range(2):
            tl.store(grams + offsets + side * WIDTH, jacobi.identity(place[side], WIDTH), mask=masks[side])
