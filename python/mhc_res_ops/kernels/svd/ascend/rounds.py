"""Block Jacobi with a launch for each phase, on the cube or the vector cores. It passes over finished matrices."""

import torch
import triton
import triton.language as tl

from ...runtime import Launch, cores, programs
from ..block_pair import Sizes
from ..blocks import GRAM, ROTATE, SOLVE, Blocks, Buffers, Limits, Rounds, cut_up, run_phase, unfinished
from ..layout import View

# The Gram matrix of the widest blocks fills the Unified Buffer, and the cube's own tile is 16 x 16.
LIMITS = Limits(Blocks(WIDTH=32, ROWS=128), least_width=16, least_share=1024)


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


def plan_rounds(device: torch.device, view: View, length: int) -> Rounds:
    cut = cut_up(view, length, LIMITS, room=cores(device) // 2)
    pairs = view.matrices * cut.sizes.pairs
    cube = programs(pairs * cut.sizes.shares, device, cube=True)
    launches = [
        Launch(svd_phase_kernel, grid, **cut.sizes._asdict(), turn=turn, PHASE=phase.value, BLOCKS=cut.blocks)
        for turn in range(cut.turns)
        for grid, phase in ((cube, GRAM), (programs(pairs, device), SOLVE), (cube, ROTATE))
    ]
    return Rounds(launches, cut)
