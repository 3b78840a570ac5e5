"""Block one-sided Jacobi, for matrices that do not fit on chip.

Each column of X V, followed by that of V, lies in memory as a row. The columns form an even number of blocks, which
meet in a round robin. A round has the three phases of block_pair.py for each pair. A pair that is orthogonal already is
left alone, and a matrix is done when all its pairs have been. Programs may share a pair by splitting its rows.

Which program runs which phase, and when, is up to each chip's rounds.py.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import Launch, cdiv, ceil_pow2
from . import block_pair
from .block_pair import Sizes, Steps
from .layout import ALIGN, Block, Sides, View
from .target import blocks_of, latest_stamp

GRAM, SOLVE, ROTATE = (tl.constexpr(phase) for phase in range(3))
MOST_HELPERS = 64  # programs that share a pair: one program has to add up their Gram matrices
LONGEST_SUM = 16384  # rows that one running sum of a Gram matrix covers, which bounds its rounding
# A lone pair is rotated until its Gram matrix has no more to tell, so that a few rounds finish it.
LONE_SWEEPS, LONE_ROUNDS = 12, 16


@dataclass(frozen=True)
class Blocks:
    WIDTH: int  # columns of a block, with padding
    ROWS: int  # of one step of a product
    STAGES: int | None = None  # steps whose loads are under way at a time
    ALWAYS_ROTATES: bool = False  # an orthogonal pair too, by the identity, so that ROTATE need not read its stamp


class Limits(NamedTuple):
    """How a chip likes its matrices cut."""

    widest: Blocks
    least_width: int  # that the matrix units need
    least_share: int  # rows that are worth a program of their own
    pairs_together: int = 1  # a matrix has one pair, or a multiple of this


class Cut(NamedTuple):
    sizes: Sizes
    blocks: Blocks
    helpers: int  # programs that a pair has work for
    turns: int  # rounds that are allowed


class Rounds(NamedTuple):
    """What a chip's `plan_rounds` returns. The launches take the tensors of Buffers."""

    launches: list[Launch]
    cut: Cut
    queued: bool = False  # they also take `queues` [count], int64 zeros


class Buffers(NamedTuple):
    x: tl.tensor  # [count, n, length]
    grams: tl.tensor  # [count, pairs, shares, 2 * width, 2 * WIDTH]; Q replaces the first share
    norms: tl.tensor  # [2, count, n]: the columns' lengths in the first round and in the last, so two always run
    stamps: tl.tensor  # [count, pairs]: zeros at first, then 1 + the last round in which that pair was rotated


def most_sweeps(pairs: int) -> int:
    """About twice what the hardest matrices take."""
    return 30 + 2 * pairs


def cut_up(view: View, length: int, limits: Limits, room: int) -> Cut:
    """Blocks of even width, and shares of the rows if the pairs alone would not give `room` programs work."""
    pairs = cdiv(view.n, 2 * limits.widest.WIDTH)
    if pairs > 1:
        pairs = cdiv(pairs, limits.pairs_together) * limits.pairs_together
    width = cdiv(view.n, 2 * pairs)
    helpers = max(min(room // (view.matrices * pairs), view.m // limits.least_share, MOST_HELPERS), 1)
    shares = cdiv(view.m, helpers * LONGEST_SUM) * helpers
    sweeps, turns = (LONE_SWEEPS, LONE_ROUNDS) if pairs == 1 else (1, most_sweeps(pairs) * (2 * pairs - 1))
    sizes = Sizes(view.matrices, view.m, view.n, length, width, pairs, shares, sweeps)
    return Cut(sizes, replace(limits.widest, WIDTH=max(ceil_pow2(width), limits.least_width)), helpers, turns)


@triton.jit
def _pair_of(index: tl.tensor, turn: tl.tensor, sizes: Sizes) -> Sides:
    blocks = blocks_of(index, turn, sizes.pairs)
    left, right = blocks.left * sizes.width, blocks.right * sizes.width
    return Sides(
        Block(left, tl.minimum(tl.maximum(sizes.n - left, 0), sizes.width)),
        Block(right, tl.minimum(tl.maximum(sizes.n - right, 0), sizes.width)),
    )


@triton.jit
def _steps(rows: tl.tensor, share: tl.tensor, shares: tl.tensor, ROWS: tl.constexpr) -> Steps:
    """One of `shares` ranges of the steps that cover this many rows."""
    steps = tl.cdiv(tl.cast(rows, tl.int64), ROWS).to(tl.int32)
    each = tl.cdiv(steps, shares)
    return Steps(share * each, tl.minimum(share * each + each, steps), rows)


@triton.jit
def unfinished(stamps: tl.tensor, pairs: tl.tensor, turn: tl.tensor) -> tl.tensor:
    """Whether the rounds before `turn` do not end in a whole sweep without a rotation."""
    return turn < latest_stamp(stamps, pairs) + 2 * pairs - 1


@triton.jit
def run_phase(
    buffers: Buffers,
    sizes: Sizes,
    matrix: tl.tensor,
    task: tl.tensor,
    turn: tl.tensor,
    PHASE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """`task` is a pair and a share of its rows, or for SOLVE just a pair."""
    pairs, shares, length = sizes.pairs, sizes.shares, sizes.length
    index, share, matrix = task % pairs, task // pairs, tl.cast(matrix, tl.int64)
    pair, size = _pair_of(index, turn, sizes), 4 * BLOCKS.WIDTH * sizes.width
    x = buffers.x + matrix * sizes.n * (length // ALIGN * ALIGN)
    gram, stamp = buffers.grams + (matrix * pairs + index) * shares * size, buffers.stamps + matrix * pairs + index
    if PHASE == GRAM:
        steps = _steps(block_pair.aligned_rows(sizes.m), share, shares, BLOCKS.ROWS)
        block_pair.gram(x, length, pair, steps, gram + share * size, BLOCKS)
    elif PHASE == SOLVE:
        norms = buffers.norms + (matrix + tl.minimum(turn, 1) * sizes.matrices) * sizes.n
        block_pair.solve(x, gram, norms, stamp, pair, sizes, turn, BLOCKS)
    elif BLOCKS.ALWAYS_ROTATES or tl.load(stamp) == turn + 1:
        block_pair.rotate(x, length, pair, _steps(length, share, shares, BLOCKS.ROWS), gram, BLOCKS)
