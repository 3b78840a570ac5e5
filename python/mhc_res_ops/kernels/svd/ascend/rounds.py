"""The launches of block Jacobi. The host cannot know when a matrix is done, so it queues all rounds that are allowed,
and each launch passes over the matrices that are finished.

Programs cannot wait for each other. So a program takes a *table* of four blocks, and keeps it for the two or three
rounds in which they meet only each other (pairs.py). Its cube core multiplies for both pairs, and each of its two
vector cores solves one. Where programs share a pair's rows, or there is no second pair, each phase is a launch.
"""

import itertools
from dataclasses import replace

import torch
import triton
import triton.language as tl
from triton.language.extra.cann import extension

from ...runtime import Launch, cores, programs
from ..block_pair import Sizes
from ..blocks import GRAM, ROTATE, SOLVE, Blocks, Buffers, Cut, Limits, Rounds, cut_up, run_phase, unfinished
from ..layout import View
from .pairs import AT_TABLE

# The Gram matrix of the widest blocks fills the Unified Buffer, and the cube's own tile is 16 x 16. With fewer rows
# than a share, a pair's products take a fraction of the time of its rotations.
LIMITS = Limits(Blocks(WIDTH=32, ROWS=128), least_width=16, least_share=4096, pairs_together=AT_TABLE.value)


@triton.jit(do_not_specialize=[*Sizes._fields, "turn"])
def svd_phase_kernel(
    x: tl.tensor,
    grams: tl.tensor,
    norms: tl.tensor,
    stamps: tl.tensor,
    matrices: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    pairs: tl.tensor,
    shares: tl.tensor,
    sweeps: tl.tensor,
    turn: tl.tensor,
    PHASE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """One PHASE of x = x Q for each pair of blocks, in round `turn`. Buffers and Sizes give the shapes."""
    buffers, sizes = Buffers(x, grams, norms, stamps), Sizes(matrices, m, n, length, width, pairs, shares, sweeps)
    tasks = pairs if PHASE == SOLVE else pairs * shares
    for work in range(tl.program_id(0), matrices * tasks, tl.num_programs(0)):
        if unfinished(stamps + tl.cast(work // tasks, tl.int64) * pairs, pairs, turn) | (turn < 2):
            run_phase(buffers, sizes, work // tasks, work % tasks, turn, PHASE, BLOCKS)


@triton.jit(do_not_specialize=[*Sizes._fields, "first_turn", "end_turn"])
def svd_table_kernel(
    x: tl.tensor,
    grams: tl.tensor,
    norms: tl.tensor,
    stamps: tl.tensor,
    matrices: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    pairs: tl.tensor,
    shares: tl.tensor,
    sweeps: tl.tensor,
    first_turn: tl.tensor,
    end_turn: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """x = x Q for each pair of blocks, in the rounds for which the tables stay as they are. There is one share.

    The three cores of a program signal each other, so they must agree on whether a matrix is finished. They do: stamps
    only rise, and only while it is not. No core reads a stamp to learn what another has done in this launch, since the
    scalar caches are not coherent.
    """
    buffers, sizes = Buffers(x, grams, norms, stamps), Sizes(matrices, m, n, length, width, pairs, shares, sweeps)
    for first in range(tl.program_id(0) * AT_TABLE, matrices * pairs, tl.num_programs(0) * AT_TABLE):
        matrix, table = first // pairs, first % pairs
        working = unfinished(stamps + tl.cast(matrix, tl.int64) * pairs, pairs, first_turn)
        for turn in range(first_turn, tl.where(working, end_turn, first_turn)):
            for seat in range(AT_TABLE):
                run_phase(buffers, sizes, matrix, table + seat, turn, GRAM, BLOCKS)
            # Outside such a scope the cube would follow the branches of its vector cores, which do not take the same.
            with extension.scope(core_mode="vector"):
                for core in range(extension.sub_vec_id(), AT_TABLE, AT_TABLE):
                    run_phase(buffers, sizes, matrix, table + tl.cast(core, tl.int32), turn, SOLVE, BLOCKS)
            for seat in range(AT_TABLE):
                run_phase(buffers, sizes, matrix, table + seat, turn, ROTATE, BLOCKS)


def _by_phases(device: torch.device, cut: Cut) -> list[Launch]:
    pairs = cut.sizes.matrices * cut.sizes.pairs
    cube = programs(pairs * cut.sizes.shares, device, cube=True)
    return [
        Launch(svd_phase_kernel, grid, **cut.sizes._asdict(), turn=turn, PHASE=phase.value, BLOCKS=cut.blocks)
        for turn in range(cut.turns)
        for grid, phase in ((cube, GRAM), (programs(pairs, device), SOLVE), (cube, ROTATE))
    ]


def _by_tables(device: torch.device, cut: Cut) -> list[Launch]:
    """A sweep's first tables last three rounds, and the others two."""
    grid = programs(cut.sizes.matrices * cut.sizes.pairs // AT_TABLE.value, device, cube=True)
    sweep, blocks = 2 * cut.sizes.pairs - 1, replace(cut.blocks, ALWAYS_ROTATES=True)
    ends = [start + end for start in range(0, cut.turns, sweep) for end in range(3, sweep + 1, 2)]
    return [
        Launch(svd_table_kernel, grid, **cut.sizes._asdict(), first_turn=first, end_turn=end, BLOCKS=blocks)
        for first, end in itertools.pairwise([0, *ends])
    ]


def plan_rounds(device: torch.device, view: View, length: int) -> Rounds:
    cut = cut_up(view, length, LIMITS, room=cores(device) // 2)
    has_tables = cut.sizes.pairs > 1 and cut.sizes.shares == 1
    return Rounds((_by_tables if has_tables else _by_phases)(device, cut), cut)
