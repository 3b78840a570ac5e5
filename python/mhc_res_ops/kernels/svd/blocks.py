"""Block one-sided Jacobi, for matrices that do not fit on chip.

Each column of X V, followed by that of V, lies in memory as a row. The columns form an even number of blocks, which
meet in a round robin. A round has the three phases of block_pair.py for each pair. A pair that is orthogonal already is
left alone, and a matrix is done when all its pairs have been. Programs may share a pair by splitting its rows.

On NVIDIA a team of programs takes a matrix through all its rounds, in one launch, with the jobs in a queue
(job_queue.py). On Ascend each phase is a launch, for
the cube cores or the vector cores, which passes over the finished matrices.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .. import SVD_MAX_SIDE
from ..runtime import ASCEND, Launch, cdiv, ceil_pow2, cores, per_chip, plan, programs, shrink
from . import block_pair, job_queue
from .block_pair import ALIGN


class Tiling(NamedTuple):
    pairs: int  # columns of a block, at most
    least_pairs: int  # what the matrix units need
    rows: int  # of one step of a product
    share: int  # least rows that are worth a program of their own
    warps: int = 4
    stages: int | None = None
    per_sm: int = 2


TILING = per_chip(
    nvidia=Tiling(32, 8, 64, 128, stages=3), ascend=Tiling(32, 16, 128, 1024), interpreter=Tiling(8, 8, 256, 256)
)
# For one, three or five times 32 columns, which would leave much of the wider blocks empty.
NARROW = per_chip(nvidia=Tiling(16, 8, 64, 128, warps=2, stages=3, per_sm=4), ascend=TILING, interpreter=TILING)
MAX_SIDE = tl.constexpr(SVD_MAX_SIDE)
MOST_PAIRS = tl.constexpr(SVD_MAX_SIDE // (2 * NARROW.pairs))
MOST_HELPERS = 64
LONGEST_SUM = 16384  # rows that one running sum of a Gram matrix covers
# A lone pair is rotated until its Gram matrix has no more to tell, so that a few rounds finish it.
LONE_SWEEPS, LONE_ROUNDS = 12, 16
GRAM, SOLVE, ROTATE, ALL = (tl.constexpr(phase) for phase in range(4))


def most_sweeps(pairs: int) -> int:
    """About twice what the hardest matrices take."""
    return 30 + 2 * pairs


@triton.jit
def _pair_of(pair: tl.tensor, turn: tl.tensor, pairs: tl.tensor, width: tl.tensor, n: tl.tensor) -> tl.tuple:
    last = 2 * pairs - 1
    a, b = (turn + pair) % last, tl.where(pair == 0, last, (turn + last - pair) % last)
    firsts = (tl.minimum(a, b) * width, tl.maximum(a, b) * width)
    return firsts, [tl.minimum(tl.maximum(n - first, 0), width) for first in firsts]


@triton.jit
def _steps(length: tl.tensor, share: tl.tensor, shares: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """One of `shares` ranges of the steps that cover `length` rows."""
    steps = tl.cdiv(tl.cast(length, tl.int64), ROWS).to(tl.int32)
    each = tl.cdiv(steps, shares)
    return share * each, tl.minimum(share * each + each, steps)


@triton.jit
def unfinished(stamps: tl.tensor, pairs: tl.tensor, turn: tl.tensor) -> tl.tensor:
    """Whether the rounds before `turn` do not end in a whole sweep without a rotation."""
    if ASCEND:  # a cube core has no vector unit
        latest = 0
        for pair in range(pairs):
            latest = tl.maximum(latest, tl.load(stamps + pair))
    else:
        pair = tl.arange(0, MOST_PAIRS)
        latest = tl.max(tl.load(stamps + pair, mask=pair < pairs, other=0, volatile=True))
    return turn < latest + 2 * pairs - 1


@triton.jit
def _run_phase(
    buffers: tl.tuple,
    sizes: tl.tuple,
    matrix: tl.tensor,
    task: tl.tensor,
    turn: tl.tensor,
    PHASE: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`task` is a pair and a share of its rows, or for SOLVE just a pair."""
    x, grams, norms, stamps = buffers
    count, m, n, length, width, pairs, shares, sweeps = sizes
    index, share, matrix = task % pairs, task // pairs, tl.cast(matrix, tl.int64)
    pair, size = _pair_of(index, turn, pairs, width, n), 4 * T.pairs * width
    x += matrix * n * (length // ALIGN * ALIGN)
    gram, stamp = grams + (matrix * pairs + index) * shares * size, stamps + matrix * pairs + index
    if PHASE == GRAM:
        rows = block_pair.aligned_rows(m)
        block_pair.gram(x, (length, rows), pair, _steps(rows, share, shares, T.rows), gram + share * size, T)
    elif PHASE == SOLVE:
        norms += (matrix + tl.minimum(turn, 1) * count) * n
        block_pair.solve(x, gram, norms, stamp, pair, (m, length, width, shares, sweeps), turn, T.pairs)
    elif tl.load(stamp) == turn + 1:
        block_pair.rotate(x, (length, length), pair, _steps(length, share, shares, T.rows), gram, T)


@triton.jit
def _take_jobs(
    buffers: tl.tuple,
    sizes: tl.tuple,
    matrix: tl.tensor,
    queue: tl.tensor,
    turns: tl.tensor,
    split: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Work on a matrix until it is done. A job is a pair's round or, if pairs are `split`, one task of a phase."""
    _x, _grams, _norms, stamps = buffers
    _count, _m, _n, _length, _width, pairs, shares, _sweeps = sizes
    own, tasks = stamps + tl.cast(matrix, tl.int64) * pairs, pairs * shares
    jobs = tl.where(split, 2 * tasks + pairs, pairs)  # in a round
    state, working = job_queue.take(queue, False), True
    while working:
        turn, job = job_queue.number(state) // jobs, job_queue.number(state) % jobs
        # A job waits for all those before its phase.
        phase = tl.where(job < tasks, GRAM, tl.where(job < tasks + pairs, SOLVE, ROTATE))
        task = job - tl.where(phase == GRAM, 0, tl.where(phase == SOLVE, tasks, tasks + pairs))
        working = job_queue.wait(queue, state, turn * jobs + job - task)
        if working & (phase == GRAM):
            working = (turn < turns) & (unfinished(own, pairs, turn) | (turn < 2))
        if working:
            for each in tl.static_range(3):
                end = tl.where(split, tl.where(phase == each, task + 1, 0), pairs if each == SOLVE else tasks)
                for mine in range(task, end, pairs):
                    _run_phase(buffers, sizes, matrix, mine, turn, each, T)
                tl.debug_barrier()
            state = job_queue.take(queue, True)
    job_queue.close(queue)


@triton.jit(do_not_specialize=["count", "m", "n", "length", "width", "pairs", "shares", "sweeps", "turn", "team"])
def svd_blocks_kernel(
    x: tl.tensor,
    grams: tl.tensor,
    norms: tl.tensor,
    stamps: tl.tensor,
    queues: tl.tensor,
    count: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    pairs: tl.tensor,
    shares: tl.tensor,
    sweeps: tl.tensor,
    turn: tl.tensor,
    team: tl.tensor,
    PHASE: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """One phase of round `turn`, or ALL phases of that many rounds with `team` programs to a matrix.

    x is [count, n, length]. norms [2, count, n] gets the columns' lengths, at the start and at the end,
    which is why two rounds always run.
    stamps [count, pairs] starts as zeros, and holds 1 + the last round that rotated. So does queues [count], for ALL.
    """
    buffers, sizes = (x, grams, norms, stamps), (count, m, n, length, width, pairs, shares, sweeps)
    if PHASE == ALL:
        matrix = tl.program_id(0) // team
        _take_jobs(buffers, sizes, matrix, queues + matrix, turn, team > pairs, T)
    else:
        tasks = pairs if PHASE == SOLVE else pairs * shares
        for work in range(tl.program_id(0), count * tasks, tl.num_programs(0)):
            if unfinished(stamps + tl.cast(work // tasks, tl.int64) * pairs, pairs, turn) | (turn < 2):
                _run_phase(buffers, sizes, work // tasks, work % tasks, turn, PHASE, T)


class Plan(NamedTuple):
    launches: list[Launch]
    pairs: int
    grams: int  # values per matrix
    turns: int


@plan
def plan_blocks(device: torch.device, count: int, m: int, n: int, length: int) -> Plan:
    tiling = NARROW if cdiv(n, 32) in (1, 3, 5) else TILING
    pairs = cdiv(n, 2 * tiling.pairs)
    width = cdiv(n, 2 * pairs)
    tiling = tiling._replace(pairs=max(ceil_pow2(width), tiling.least_pairs))
    room = cores(device) // 2 if ASCEND else cores(device) * max(tiling.per_sm // shrink(device), 1)
    helpers = max(min(room // (count * pairs), m // tiling.share, MOST_HELPERS), 1)
    shares = cdiv(m, helpers * LONGEST_SUM) * helpers
    sweeps, turns = (LONE_SWEEPS, LONE_ROUNDS) if pairs == 1 else (1, most_sweeps(pairs) * (2 * pairs - 1))
    sizes = count, m, n, length, width, pairs, shares, sweeps

    def launch(grid: int, turn: int, team: int, phase: tl.constexpr) -> Launch:
        return Launch(svd_blocks_kernel, grid, *sizes, turn, team, warps=tiling.warps, PHASE=phase.value, T=tiling)

    if ASCEND:
        cube = programs(count * pairs * shares, device, cube=True)
        grids = (cube, GRAM), (programs(count * pairs, device), SOLVE), (cube, ROTATE)
        launches = [launch(grid, turn, 1, phase) for turn in range(turns) for grid, phase in grids]
    else:
        team = min(pairs * helpers, room)
        launches = [launch(count * team, turns, team, ALL)]
    return Plan(launches, pairs, pairs * shares * 4 * tiling.pairs * width, turns)
