"""Block Jacobi in one launch: a team of programs takes a matrix through all its rounds, with the jobs in a queue."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime import INTERPRETED, Launch, cdiv, cores, shrink
from ..block_pair import Sizes
from ..blocks import GRAM, ROTATE, SOLVE, Blocks, Buffers, Limits, Rounds, cut_up, run_phase, unfinished
from ..layout import View
from . import job_queue
from .pairs import NARROW_WIDTH


class Choice(NamedTuple):
    limits: Limits
    warps: int
    per_sm: int  # programs that an H100's multiprocessor holds at a time


if INTERPRETED:  # narrow blocks, so that small tests have several pairs
    USUAL = NARROW = Choice(Limits(Blocks(NARROW_WIDTH, ROWS=256), least_width=8, least_share=256), warps=4, per_sm=2)
else:
    USUAL = Choice(Limits(Blocks(32, ROWS=64, STAGES=3), least_width=8, least_share=128), warps=4, per_sm=2)
    NARROW = Choice(USUAL.limits._replace(widest=Blocks(NARROW_WIDTH, ROWS=64, STAGES=3)), warps=2, per_sm=4)
# Counts of 32 columns that would leave much of the usual blocks empty.
NARROW_COUNTS = 1, 3, 5


@triton.jit
def _take_jobs(
    buffers: Buffers,
    sizes: Sizes,
    matrix: tl.tensor,
    queue: tl.tensor,
    turns: tl.tensor,
    split: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """Work on a matrix until it is done. A job is a pair's round or, if pairs are `split`, one task of a phase."""
    pairs = sizes.pairs
    stamps, tasks = buffers.stamps + tl.cast(matrix, tl.int64) * pairs, pairs * sizes.shares
    jobs = tl.where(split, 2 * tasks + pairs, pairs)  # in a round
    state, working = job_queue.take(queue, AFTER_JOB=False), True
    while working:
        turn, job = job_queue.number(state) // jobs, job_queue.number(state) % jobs
        # A job waits for all those before its phase.
        phase = tl.where(job < tasks, GRAM, tl.where(job < tasks + pairs, SOLVE, ROTATE))
        task = job - tl.where(phase == GRAM, 0, tl.where(phase == SOLVE, tasks, tasks + pairs))
        working = job_queue.wait(queue, state, turn * jobs + job - task)
        if working & (phase == GRAM):
            working = (turn < turns) & (unfinished(stamps, pairs, turn) | (turn < 2))
        if working:
            for each in tl.static_range(3):
                end = tl.where(split, tl.where(phase == each, task + 1, 0), pairs if each == SOLVE else tasks)
                for mine in range(task, end, pairs):
                    run_phase(buffers, sizes, matrix, mine, turn, each, BLOCKS)
                tl.debug_barrier()
            state = job_queue.take(queue, AFTER_JOB=True)
    job_queue.close(queue)


@triton.jit(do_not_specialize=[*Sizes._fields, "turns", "team"])
def svd_queued_rounds_kernel(
    x: tl.tensor,
    grams: tl.tensor,
    norms: tl.tensor,
    stamps: tl.tensor,
    queues: tl.tensor,
    matrices: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    pairs: tl.tensor,
    shares: tl.tensor,
    sweeps: tl.tensor,
    turns: tl.tensor,
    team: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """x = x Q for each pair of blocks, in up to `turns` rounds, with `team` programs to a matrix.

    Buffers and Sizes give the shapes. `queues` [matrices] starts as zeros.
    """
    buffers, sizes = Buffers(x, grams, norms, stamps), Sizes(matrices, m, n, length, width, pairs, shares, sweeps)
    matrix = tl.program_id(0) // team
    _take_jobs(buffers, sizes, matrix, queues + matrix, turns, team > pairs, BLOCKS)


def plan_rounds(device: torch.device, view: View, length: int) -> Rounds:
    choice = NARROW if cdiv(view.n, 32) in NARROW_COUNTS else USUAL
    room = cores(device) * max(choice.per_sm // shrink(device), 1)
    cut = cut_up(view, length, choice.limits, room)
    team = min(cut.sizes.pairs * cut.helpers, room)
    launch = Launch(
        svd_queued_rounds_kernel,
        view.matrices * team,
        warps=choice.warps,
        **cut.sizes._asdict(),
        turns=cut.turns,
        team=team,
        BLOCKS=cut.blocks,
    )
    return Rounds([launch], cut, queued=True)
