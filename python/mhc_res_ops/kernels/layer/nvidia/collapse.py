"""The forward's second pass: from the partial sums to each token's weights, and y = sum_i pre[i] * x[i]."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ...common.functions import rms_factor
from ...common.ranges import Range, tile_range
from ...common.streams import weighted_sum
from ...nvidia.handover import counter_of, wait_for, wait_for_all
from ..gating import Gating, Results
from .inputs import StreamStrides
from .tiles import Place, load_row, load_tiles, load_weights, store_tiles, tile_place
from .weights import Gates, find_weights, pre_of_token


@dataclass(frozen=True)
class Spanning:
    """How this pass divides a token: into spans, each of which is one program's work, and those into tiles."""

    COLUMNS: int  # of a tile
    TILES: int  # in a span
    SPANS: int
    HELD: int  # tiles of a span that are loaded at once
    SUMMED: int  # partial sums that are loaded at once
    LOADS_FIRST: bool  # the tiles are requested before `pre` is found: less latency, for more registers


class _Span(NamedTuple):
    token: Range
    first_column: tl.tensor


@triton.jit
def span_of(first_token: tl.tensor, index: tl.tensor, tokens: tl.tensor, SPANNING: tl.constexpr) -> _Span:
    """Span number `index`, counted from the start of `first_token`."""
    token = tile_range(first_token + index // SPANNING.SPANS, tokens, 1)
    return _Span(token, index % SPANNING.SPANS * (SPANNING.TILES * SPANNING.COLUMNS))


@triton.jit
def _place(span: _Span, tile: tl.tensor, SHAPE: tl.constexpr, SPANNING: tl.constexpr, AMONG: tl.constexpr) -> Place:
    """A tile that is AMONG so many first ones of its span. Tiles that cannot pass the token's end get no mask."""
    END: tl.constexpr = ((SPANNING.SPANS - 1) * SPANNING.TILES + AMONG) * SPANNING.COLUMNS
    return tile_place(span.token, span.first_column + tile * SPANNING.COLUMNS, SHAPE, 1, SPANNING.COLUMNS, END)


@triton.jit
def load_held(
    x: tl.tensor, strides: StreamStrides, span: _Span, SHAPE: tl.constexpr, SPANNING: tl.constexpr
) -> tl.tuple:
    """The span's first tiles."""
    held = ()
    for k in tl.static_range(SPANNING.HELD + 0):
        place = _place(span, k, SHAPE, SPANNING, k + 1)
        held += (load_tiles(x, strides.token, strides.stream, place, SHAPE.N, SHAPE, LAST_USE=True),)
    return held


@triton.jit
def _times_norm_weight(total: tl.tensor, norm_weight: tl.tensor, place: Place) -> tl.tensor:
    if norm_weight is not None:
        total *= load_row(norm_weight, place)
    return total


@triton.jit
def collapse_span(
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
    given_pre: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    norm_weight: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    stats: tl.tensor,
    y: tl.tensor,
    next_pre: tl.tensor,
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
    wait for Sinkhorn. In the shifted layer it reads given_pre [tokens, N] instead, and the finders write next_pre.
    EARLY and BATCH are those of the first pass.
    """
    SPANS: tl.constexpr = SPANNING.SPANS
    FINDERS: tl.constexpr = TOKENS // GROUP
    PROGRAMS: tl.constexpr = FINDERS + TOKENS * SPANS  # for a tile
    gates = Gates(scale, base, iters, Gating(eps, inner_eps, outer_eps, post_scale, post_eps))
    results = Results(stats, next_pre, post, comb)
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
            find_weights(
                lanes, gates, given_pre, results, group, SHAPE, SPANNING.SUMMED, TOKENS, GROUP, SLICES, DEEPSEEK
            )
        if (index >= 0) & (index < rows.length * SPANS):
            span = span_of(rows.first, index, tokens, SPANNING)
            held = load_held(x, strides, span, SHAPE, SPANNING)
            if given_pre is not None:
                pre = load_weights(given_pre, SHAPE.N, span.token, SHAPE.N, 1)
            else:
                if SPANNING.LOADS_FIRST:  # or the assembler puts those loads off until it has the weights
                    tl.debug_barrier()
                pre = pre_of_token(partial + index // SPANS, gates, SHAPE, TOKENS, SLICES)
            collapse_span(x, strides, held, pre, norm_weight, norm_eps, y, span, SHAPE, SPANNING)
    if BATCH and tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_all()  # so that the end of this kernel is also the end of the first pass
