"""The forward's second pass: from the partial sums to each token's weights, and y = sum_i pre[i] * x[i]."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ...common.blocks import load_block
from ...common.floats import load_scalar
from ...common.functions import rms_factor
from ...common.mixing_weights import comb_matrix, head_logits, load_parameters, logits_of, pre_gate
from ...common.ranges import Range, tile_range
from ...common.streams import weighted_sum
from ...common.tuples import padded
from ...nvidia.handover import counter_of, wait_for, wait_for_all
from ...target import load_mixes, store_block
from ..gating import Gating, inverse_rms_of, post_of
from .inputs import StreamStrides
from .tiles import Place, load_row, load_tiles, store_tiles, tile_place

# Up to this many partial sums for a token's `pre`, each warp reads them all, which saves the barriers between warps.
_FEW_PARTIALS = tl.constexpr(600)


@dataclass(frozen=True)
class Spanning:
    """How this pass divides a token: into spans, each of which is one program's work, and those into tiles."""

    COLUMNS: int  # of a tile
    TILES: int  # in a span
    SPANS: int
    HELD: int  # tiles of a span that are loaded at once
    SUMMED: int  # partial sums that are loaded at once
    LOADS_FIRST: bool  # the tiles are requested before `pre` is found: less latency, for more registers


class _Gates(NamedTuple):
    """What turns mixes into weights."""

    scale: tl.tensor
    base: tl.tensor
    iters: tl.tensor
    gating: Gating


class _Span(NamedTuple):
    token: Range
    first_column: tl.tensor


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
def _find_weights(
    partials: tl.tensor,
    gates: _Gates,
    stats: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    rows: Range,
    SHAPE: tl.constexpr,
    SUMMED: tl.constexpr,
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
    SLICES: tl.constexpr,
    DEEPSEEK: tl.constexpr,
) -> None:
    """Write the statistics of GROUP of a tile's TOKENS, and but for the head their post and comb."""
    N: tl.constexpr = SHAPE.N
    MIXES: tl.constexpr = SHAPE.MIXES
    STATS: tl.constexpr = SHAPE.stats
    ROWS: tl.constexpr = padded(MIXES + 1)
    gating = gates.gating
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
        logits = logits_of(mixes, load_parameters(gates.scale, gates.base, N, GROUP))
        store_block(stats + STATS.pre, STATS.length, rows, pre_gate(logits.pre, gating.eps), 1, N)
        store_block(post, N, rows, post_of(logits.post, gating), 1, N)
        store_block(comb, N * N, rows, comb_matrix(logits.comb, gates.iters, gating.eps, N, DEEPSEEK), N, N)


@triton.jit
def _pre_of_token(
    partials: tl.tensor, gates: _Gates, SHAPE: tl.constexpr, TOKENS: tl.constexpr, SLICES: tl.constexpr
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


@triton.jit
def _place(span: _Span, tile: tl.tensor, SHAPE: tl.constexpr, SPANNING: tl.constexpr, AMONG: tl.constexpr) -> Place:
    """A tile that is AMONG so many first ones of its span. Tiles that cannot pass the token's end get no mask."""
    END: tl.constexpr = ((SPANNING.SPANS - 1) * SPANNING.TILES + AMONG) * SPANNING.COLUMNS
    return tile_place(span.token, span.first_column + tile * SPANNING.COLUMNS, SHAPE, 1, SPANNING.COLUMNS, END)


@triton.jit
def _times_norm_weight(total: tl.tensor, norm_weight: tl.tensor, place: Place) -> tl.tensor:
    if norm_weight is not None:
        total *= load_row(norm_weight, place)
    return total


@triton.jit
def _collapse(
    x: tl.tensor,
    strides: StreamStrides,
    held: tl.tuple,
    pre: tl.tuple,
    norm_weight: tl.tensor,
    norm_eps: tl.tensor,
    y: tl.tensor,
    span: _Span,
    SHAPE: tl.constexpr,
    SPANNING: tl.constexpr,
) -> None:
    """One span, whose first tiles are `held`. With a norm it is the whole token, and other tiles are read twice."""
    TILES: tl.constexpr = SPANNING.TILES
    totals, factor = [weighted_sum(streams, pre) for streams in held], 1.0
    weighted = ()
    for k in tl.static_range(len(held)):
        weighted += (_times_norm_weight(totals[k], norm_weight, _place(span, k, SHAPE, SPANNING, k + 1)),)
    if norm_weight is not None:
        squares = weighted_sum(totals, totals)
        for tile in range(len(held), TILES):
            place = _place(span, tile, SHAPE, SPANNING, TILES)
            rest = weighted_sum(load_tiles(x, strides.token, strides.stream, place, SHAPE.N, SHAPE), pre)
            squares += rest * rest
        factor = rms_factor(tl.sum(squares, 1, keep_dims=True), SHAPE.D, norm_eps)
    for k in tl.static_range(len(held)):
        store_tiles(y, _place(span, k, SHAPE, SPANNING, k + 1), (weighted[k] * factor,), SHAPE, LAST_USE=True)
    for tile in range(len(held), TILES):
        place = _place(span, tile, SHAPE, SPANNING, TILES)
        total = weighted_sum(load_tiles(x, strides.token, strides.stream, place, SHAPE.N, SHAPE, LAST_USE=True), pre)
        store_tiles(y, place, (_times_norm_weight(total, norm_weight, place) * factor,), SHAPE, LAST_USE=True)


@triton.jit(do_not_specialize=["tokens", "first_tile", "tiles", "groups", "iters"])
def collapse_kernel(
    x: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    norm_weight: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    stats: tl.tensor,
    y: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    tokens: tl.tensor,
    first_tile: tl.tensor,
    tiles: tl.tensor,
    groups: tl.tensor,
    strides: StreamStrides,
    iters: tl.tensor,
    eps: tl.tensor,
    inner_eps: tl.tensor,
    outer_eps: tl.tensor,
    post_scale: tl.tensor,
    post_eps: tl.tensor,
    norm_eps: tl.tensor,
    SHAPE: tl.constexpr,
    SPANNING: tl.constexpr,
    TOKENS: tl.constexpr,
    SLICES: tl.constexpr,
    GROUP: tl.constexpr,
    DEEPSEEK: tl.constexpr,
    EARLY: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """stats, post, comb and y [tokens, D], from x [tokens, N, D] and the `partials` of `project_kernel`.

    Each of that kernel's tiles has two kinds of programs here. The first few find the weights of GROUP tokens each.
    Each of the others collapses one span of one token, and sums the few partials for `pre` itself, so that it need not
    wait for Sinkhorn. EARLY and BATCH are those of the first pass.
    """
    SPANS: tl.constexpr = SPANNING.SPANS
    HELD: tl.constexpr = SPANNING.HELD
    FINDERS: tl.constexpr = TOKENS // GROUP
    PROGRAMS: tl.constexpr = FINDERS + TOKENS * SPANS  # for a tile
    gates = _Gates(scale, base, iters, Gating(eps, inner_eps, outer_eps, post_scale, post_eps))
    for work in range(tl.program_id(0), tiles * PROGRAMS, tl.num_programs(0)):
        tile, index = work // PROGRAMS, work % PROGRAMS - FINDERS  # of a span, or negative for a finder
        if BATCH:
            wait_for(counters + counter_of(tile, groups, BATCH), SLICES, work % PROGRAMS == PROGRAMS - 1)
        elif EARLY:
            wait_for_all()
        partial = partials + tl.cast(tile, tl.int64) * (SLICES * (SHAPE.MIXES + 1) * TOKENS)
        rows = tile_range(first_tile + tile, tokens, TOKENS)
        if index < 0:
            group = tile_range((first_tile + tile) * FINDERS + index + FINDERS, tokens, GROUP)
            lanes = partial + (index + FINDERS) * GROUP
            _find_weights(
                lanes, gates, stats, post, comb, group, SHAPE, SPANNING.SUMMED, TOKENS, GROUP, SLICES, DEEPSEEK
            )
        if (index >= 0) & (index < rows.length * SPANS):
            token = tile_range(rows.first + index // SPANS, tokens, 1)
            span, held = _Span(token, index % SPANS * (SPANNING.TILES * SPANNING.COLUMNS)), ()
            for k in tl.static_range(HELD):
                place = _place(span, k, SHAPE, SPANNING, k + 1)
                held += (load_tiles(x, strides.token, strides.stream, place, SHAPE.N, SHAPE, LAST_USE=True),)
            if SPANNING.LOADS_FIRST:  # or the assembler puts those loads off until it has the weights
                tl.debug_barrier()
            pre = _pre_of_token(partial + index // SPANS, gates, SHAPE, TOKENS, SLICES)
            _collapse(x, strides, held, pre, norm_weight, norm_eps, y, span, SHAPE, SPANNING)
    if BATCH and tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_all()  # so that the end of this kernel is also the end of the first pass
