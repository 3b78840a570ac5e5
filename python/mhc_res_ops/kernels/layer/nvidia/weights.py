"""From the partial sums of project.py to each token's weights, as steps of collapse.py."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.blocks import load_block
from ...common.floats import load_scalar
from ...common.mixing_weights import comb_matrix, head_logits, load_parameters, logits_of, pre_gate
from ...common.ranges import Range
from ...common.tuples import padded
from ...target import load_mixes, store_block
from ..gating import Gating, Results, inverse_rms_of, post_of

# Up to this many partial sums for a token's `pre`, each warp reads them all, which saves the barriers between warps.
_FEW_PARTIALS = tl.constexpr(600)


class Gates(NamedTuple):
    """What turns mixes into weights."""

    scale: tl.tensor
    base: tl.tensor
    iters: tl.tensor
    gating: Gating


@triton.jit
def _sum_slices(
    partials: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    SLICES: tl.constexpr,
    STRIDE: tl.constexpr,
    MOST: tl.constexpr,
) -> tl.tensor:
    """The sum over the slices, STRIDE apart, of the values at `offsets`. At MOST so many are loaded at once."""
    STEP: tl.constexpr = min(padded(SLICES), max(MOST // offsets.numel, 1))
    total = tl.zeros((STEP, offsets.numel), tl.float32)
    for first in range(0, SLICES, STEP):
        piece = first + tl.arange(0, STEP)[:, None]
        total += tl.load(partials + piece * STRIDE + offsets[None, :], mask=(piece < SLICES) & mask[None, :], other=0.0)
    return tl.sum(total, 0)


@triton.jit
def find_weights(
    partials: tl.tensor,
    gates: Gates,
    given_pre: tl.tensor,
    results: Results,
    rows: Range,
    SHAPE: tl.constexpr,
    SUMMED: tl.constexpr,
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
    SLICES: tl.constexpr,
    DEEPSEEK: tl.constexpr,
) -> None:
    """Write the statistics of GROUP of a tile's TOKENS, and their other `results`."""
    N: tl.constexpr = SHAPE.N
    MIXES: tl.constexpr = SHAPE.MIXES
    STATS: tl.constexpr = SHAPE.stats
    ROWS: tl.constexpr = padded(MIXES + 1)
    gating, stats = gates.gating, results.stats
    flat, row = tl.arange(0, ROWS * GROUP), tl.arange(0, ROWS)[:, None]
    offsets = flat if GROUP == TOKENS else flat // GROUP * TOKENS + flat % GROUP
    sums = _sum_slices(partials, offsets, flat < (MIXES + 1) * GROUP, SLICES, (MIXES + 1) * TOKENS, SUMMED)
    sums = sums.reshape(ROWS, GROUP)
    squares = tl.sum(tl.where(row.to(tl.float32) == MIXES, sums, 0.0), 0, keep_dims=True)
    inverse_rms = inverse_rms_of(squares, SHAPE, gating)
    token, mix = tl.arange(0, GROUP)[:, None], tl.arange(0, ROWS)[None, :]
    at = stats + (rows.first + token) * STATS.length + mix
    tl.store(at, (sums * inverse_rms).T, mask=(token < rows.length) & (mix < MIXES))
    for k in tl.static_range(tl.constexpr(STATS.inverse_rms), tl.constexpr(STATS.length)):
        store_block(stats + k, STATS.length, rows, inverse_rms.reshape(1, 1, GROUP), 1, 1)
    # The mixes are read back as blocks, which is the cheapest way to that layout.
    tl.debug_barrier()
    if SHAPE.is_head:
        mixes = load_block(stats, STATS.length, rows, 1, N, GROUP)
        pre = pre_gate(head_logits(mixes, load_scalar(gates.scale), gates.base, N), gating.eps)
        store_block(stats + STATS.pre, STATS.length, rows, pre, 1, N)
    else:
        mixes = load_mixes(stats, STATS.length, rows, N, GROUP)
        logits = logits_of(mixes, load_parameters(gates.scale, gates.base, N, GROUP, results.comb is not None))
        pre = pre_gate(logits.pre, gating.eps)
        if given_pre is not None:
            store_block(results.next_pre, N, rows, pre, 1, N)
            pre = load_block(given_pre, N, rows, 1, N, GROUP)
        store_block(stats + STATS.pre, STATS.length, rows, pre, 1, N)
        store_block(results.post, N, rows, post_of(logits.post, gating), 1, N)
        if results.comb is not None:
            comb = comb_matrix(logits.comb, gates.iters, gating.eps, N, DEEPSEEK)
            store_block(results.comb, N * N, rows, comb, N, N)


@triton.jit
def pre_of_token(
    partials: tl.tensor, gates: Gates, SHAPE: tl.constexpr, TOKENS: tl.constexpr, SLICES: tl.constexpr
) -> tl.tuple:
    """`pre` as scalars. `partials` points at the token's lane."""
    N: tl.constexpr = SHAPE.N
    STEP: tl.constexpr = min(padded(SLICES), 32 if SLICES * (N + 1) < _FEW_PARTIALS else 128)  # one warp, or four
    sums = ()
    for k in tl.static_range(N + 1):  # the mixes of pre, then the squares
        total = tl.zeros((STEP,), tl.float32)
        for first in range(0, SLICES, STEP):
            piece = first + tl.arange(0, STEP)
            at = partials + (piece * (SHAPE.MIXES + 1) + (SHAPE.MIXES if k == N else k)) * TOKENS
            total += tl.load(at, mask=piece < SLICES, other=0.0)
        sums += (total,)
    factor = inverse_rms_of(tl.sum(sums[N]), SHAPE, gates.gating) * load_scalar(gates.scale)
    pre = ()
    for i in tl.static_range(N):
        pre += (pre_gate(tl.sum(sums[i]) * factor + load_scalar(gates.base + i), gates.gating.eps),)
    return pre
