"""The second pass of the layer: from the partial sums to each token's weights, and y = sum_i pre[i] * x[i].

For each tile of the first pass, one piece of work finds the weights, and one for each token and span of columns
collapses the streams. On NVIDIA both kinds share a launch, and a collapse sums the few partials that it needs itself.
On Ascend the weights come first, in a launch of their own.

`static_range` takes only constexprs, and the `+ 0` in its bounds makes one of a dataclass's field.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .handover import counter_of, wait_for, wait_for_all
from .lanes import load_block, load_parts, store_block, tile_rows
from .mixing_weights import comb_matrix, head_logits, load_parameters, logits_of, post_gate, pre_gate
from .primitives import load_scalar, padded, reciprocal
from .streams import load_row, load_tile, load_weights, store_tile, tile_place, weighted_sum


@dataclass(frozen=True)
class Spanning:
    """How the second pass divides a token."""

    COLUMNS: int  # of a tile
    TILES: int  # in a span
    SPANS: int
    HELD: int  # tiles of a span that are loaded at once
    SUMMED: int  # partial sums that are loaded at once
    HURRIED: bool  # latency counts for more than registers do


@triton.jit
def rms_factor(squares: tl.tensor, count: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    return reciprocal(tl.sqrt(squares * (1.0 / count) + eps))


@triton.jit
def _sum_slices(
    partials: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    SLICES: tl.constexpr,
    STRIDE: tl.constexpr,
    MOST: tl.constexpr,
) -> tl.tensor:
    STEP: tl.constexpr = min(padded(SLICES), max(MOST // offsets.numel, 1))
    total = tl.zeros((STEP, offsets.numel), tl.float32)
    for first in range(0, SLICES, STEP):
        piece = first + tl.arange(0, STEP)[:, None]
        total += tl.load(partials + piece * STRIDE + offsets[None, :], mask=(piece < SLICES) & mask[None, :], other=0.0)
    return tl.sum(total, 0)


@triton.jit
def _find_weights(
    partials: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    stats: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    rows: tl.tuple,
    options: tl.tuple,
    S: tl.constexpr,
    C: tl.constexpr,
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
    SLICES: tl.constexpr,
    DEEPSEEK: tl.constexpr,
) -> None:
    """Write the statistics of GROUP of a tile's tokens, and post and comb unless they are None."""
    iters, eps, rms_eps = options
    STRIDE: tl.constexpr = (S.MIXES + 1) * TOKENS
    ROWS: tl.constexpr = padded(S.MIXES + 1)
    flat, row = tl.arange(0, ROWS * GROUP), tl.arange(0, ROWS)[:, None]
    offsets = flat if GROUP == TOKENS else flat // GROUP * TOKENS + flat % GROUP
    sums = _sum_slices(partials, offsets, flat < (S.MIXES + 1) * GROUP, SLICES, STRIDE, C.SUMMED).reshape(ROWS, GROUP)
    squares = tl.sum(tl.where(row.to(tl.float32) == S.MIXES, sums, 0.0), 0, keep_dims=True)
    factor = rms_factor(squares, S.N * S.D, rms_eps)
    token, mix = tl.arange(0, GROUP)[:, None], tl.arange(0, ROWS)[None, :]
    tl.store(stats + (rows[0] + token) * S.stats + mix, (sums * factor).T, mask=(token < rows[1]) & (mix < S.MIXES))
    # The padding too, so that a row has the same bits every time.
    for k in tl.static_range(S.MIXES + S.N, S.stats + 0):
        store_block(stats + k, S.stats, rows, factor.reshape(1, 1, GROUP), 1, 1)
    tl.debug_barrier()
    if comb is None:
        logits = head_logits(load_block(stats, S.stats, rows, 1, S.N, GROUP), load_scalar(scale), base, S.N)
        store_block(stats + S.MIXES, S.stats, rows, pre_gate(logits, eps), 1, S.N)
    else:
        parts = logits_of(load_parts(stats, S.stats, rows, S.N, GROUP), load_parameters(scale, base, S.N, GROUP))
        store_block(stats + S.MIXES, S.stats, rows, pre_gate(parts[0], eps), 1, S.N)
        store_block(post, S.N, rows, post_gate(parts[1]), 1, S.N)
        store_block(comb, S.N * S.N, rows, comb_matrix(parts[2], iters, eps, S.N, DEEPSEEK), S.N, S.N)


@triton.jit
def _pre_from_partials(
    partials: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    options: tl.tuple,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tuple:
    """`partials` points at one token's lane."""
    _iters, eps, rms_eps = options
    # Every warp sums by itself, without barriers, unless there is too much to read four times.
    STEP: tl.constexpr = min(padded(SLICES), 32 if SLICES * (S.N + 1) < 600 else 128)
    sums = ()
    for k in tl.static_range(S.N + 1):
        total = tl.zeros((STEP,), tl.float32)
        for first in range(0, SLICES, STEP):
            piece = first + tl.arange(0, STEP)
            at = partials + (piece * (S.MIXES + 1) + (S.MIXES if k == S.N else k)) * TOKENS
            total += tl.load(at, mask=piece < SLICES, other=0.0)
        sums += (total,)
    factor = rms_factor(tl.sum(sums[S.N]), S.N * S.D, rms_eps) * load_scalar(scale)
    pre = ()
    for i in tl.static_range(S.N + 0):
        pre += (pre_gate(tl.sum(sums[i]) * factor + load_scalar(base + i), eps),)
    return pre


@triton.jit
def _place(span: tl.tuple, tile: tl.tensor, S: tl.constexpr, C: tl.constexpr, TILES: tl.constexpr) -> tl.tuple:
    """A tile of the span (token, first column), which is one of its first TILES."""
    END: tl.constexpr = ((C.SPANS - 1) * C.TILES + TILES) * C.COLUMNS
    return tile_place(span[0], span[1] + tile * C.COLUMNS, S, 1, C.COLUMNS, END)


@triton.jit
def _weighted(total: tl.tensor, norm_weight: tl.tensor, place: tl.tuple) -> tl.tensor:
    if norm_weight is not None:
        total *= load_row(norm_weight, place)
    return total


@triton.jit
def _collapse(
    x: tl.tensor,
    strides: tl.tuple,
    held: tl.tuple,
    pre: tl.tuple,
    norm_weight: tl.tensor,
    norm_eps: tl.tensor,
    y: tl.tensor,
    span: tl.tuple,
    S: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """One span, whose first tiles are `held`. With a norm it is the whole token, and other tiles are read twice."""
    totals, factor = [weighted_sum(streams, pre) for streams in held], 1.0
    weighted = ()
    for k in tl.static_range(len(held)):
        weighted += (_weighted(totals[k], norm_weight, _place(span, k, S, C, k + 1)),)
    if norm_weight is not None:
        squares = weighted_sum(totals, totals)
        for tile in range(C.HELD, C.TILES):
            rest = weighted_sum(load_tile(x, strides[0], strides[1], _place(span, tile, S, C, C.TILES), S.N, S), pre)
            squares += rest * rest
        factor = rms_factor(tl.sum(squares, 1, keep_dims=True), S.D, norm_eps)
    for k in tl.static_range(len(held)):
        store_tile(y, _place(span, k, S, C, k + 1), (weighted[k] * factor,), S, True)
    for tile in range(C.HELD, C.TILES):
        place = _place(span, tile, S, C, C.TILES)
        total = weighted_sum(load_tile(x, strides[0], strides[1], place, S.N, S, True), pre)
        store_tile(y, place, (_weighted(total, norm_weight, place) * factor,), S, True)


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
    token_stride: tl.tensor,
    stream_stride: tl.tensor,
    iters: tl.tensor,
    eps: tl.tensor,
    rms_eps: tl.tensor,
    norm_eps: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    SLICES: tl.constexpr,
    C: tl.constexpr,
    WEIGHTS: tl.constexpr,
    SPANS: tl.constexpr,
    DEEPSEEK: tl.constexpr,
    EARLY: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """A tile has WEIGHTS pieces of work that find its weights, then SPANS for each token that collapse it."""
    PIECES: tl.constexpr = WEIGHTS + TOKENS * SPANS
    options = (iters, eps, rms_eps)
    for work in range(tl.program_id(0), tiles * PIECES, tl.num_programs(0)):
        tile, piece = work // PIECES, work % PIECES - WEIGHTS
        if counters is not None:
            wait_for(counters + counter_of(tile, groups, BATCH), SLICES, work % PIECES == PIECES - 1)
        elif EARLY:
            wait_for_all()
        partial = partials + tl.cast(tile, tl.int64) * (SLICES * (S.MIXES + 1) * TOKENS)
        rows = tile_rows(first_tile + tile, tokens, TOKENS)
        if WEIGHTS > 0 and piece < 0:
            GROUP: tl.constexpr = TOKENS // WEIGHTS
            group = tile_rows((first_tile + tile) * WEIGHTS + piece + WEIGHTS, tokens, GROUP)
            lanes = partial + (piece + WEIGHTS) * GROUP
            _find_weights(lanes, scale, base, stats, post, comb, group, options, S, C, TOKENS, GROUP, SLICES, DEEPSEEK)
        if SPANS > 0 and (piece >= 0) & (piece < rows[1] * SPANS):
            token = tile_rows(rows[0] + piece // SPANS, tokens, 1)
            span, held = (token, piece % SPANS * (C.TILES * C.COLUMNS)), ()
            for k in tl.static_range(C.HELD + 0):
                held += (load_tile(x, token_stride, stream_stride, _place(span, k, S, C, k + 1), S.N, S, True),)
            if C.HURRIED:  # or NVIDIA's assembler puts those loads off until it has the weights
                tl.debug_barrier()
            if WEIGHTS > 0:
                pre = _pre_from_partials(partial + piece // SPANS, scale, base, options, S, TOKENS, SLICES)
            else:
                pre = load_weights(stats + S.MIXES, S.stats, token, S.N, 1)
            strides = (token_stride, stream_stride)
            _collapse(x, strides, held, pre, norm_weight, norm_eps, y, span, S, C)
    if counters is not None and tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_all()  # so that the end of this kernel is also the end of the first pass
