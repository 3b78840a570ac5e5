"""The second pass of the layer: from the partial sums to each token's weights, and y = sum_i pre[i] * x[i].

For each tile of the first pass, one piece of work finds the weights, and one for each token and span of columns
collapses the streams. On NVIDIA both kinds share a launch, and a collapse sums the few partials that it needs itself.
On Ascend the weights come first, in a launch of their own.
"""

import triton
import triton.language as tl

from .handover import wait_for, wait_for_all
from .lanes import load_block, load_parts, store_block, tile_rows
from .mixing_weights import comb_matrix, head_logits, load_parameters, logits_of, post_gate, pre_gate
from .platform import ASCEND
from .primitives import load_scalar, padded, reciprocal
from .streams import load_tile, load_weights, store_tile, tile_place, weighted_sum


@triton.jit
def rms_factor(squares: tl.tensor, count: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    return reciprocal(tl.sqrt(squares * (1.0 / count) + eps))


@triton.jit
def _sum_slices(partials: tl.tensor, offsets: tl.tensor, mask: tl.tensor, SLICES: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    STEP: tl.constexpr = min(padded(SLICES), max(8192 // offsets.numel, 1))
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
    TOKENS: tl.constexpr,
    SLICES: tl.constexpr,
    DEEPSEEK: tl.constexpr,
) -> None:
    """Write the statistics of a tile's tokens, and post and comb unless they are None."""
    iters, eps, rms_eps = options
    ROWS: tl.constexpr = padded(S.MIXES)
    STRIDE: tl.constexpr = (S.MIXES + 1) * TOKENS
    lane, flat, mix = tl.arange(0, TOKENS), tl.arange(0, ROWS * TOKENS), tl.arange(0, ROWS)[None, :]
    products = _sum_slices(partials, flat, flat < S.MIXES * TOKENS, SLICES, STRIDE).reshape(ROWS, TOKENS)
    factor = rms_factor(_sum_slices(partials + S.MIXES * TOKENS, lane, lane < TOKENS, SLICES, STRIDE), S.N * S.D, rms_eps)
    at = stats + (rows[0] + lane[:, None]) * S.stats + mix
    tl.store(at, (products * factor[None, :]).T, mask=(lane[:, None] < rows[1]) & (mix < S.MIXES))
    store_block(stats + S.MIXES + S.N, S.stats, rows, factor.reshape(1, 1, TOKENS), 1, 1)
    tl.debug_barrier()
    if comb is None:
        logits = head_logits(load_block(stats, S.stats, rows, 1, S.N, TOKENS), load_scalar(scale), base, S.N)
        store_block(stats + S.MIXES, S.stats, rows, pre_gate(logits, eps), 1, S.N)
    else:
        parts = logits_of(load_parts(stats, S.stats, rows, S.N, TOKENS), load_parameters(scale, base, S.N, TOKENS))
        store_block(stats + S.MIXES, S.stats, rows, pre_gate(parts[0], eps), 1, S.N)
        store_block(post, S.N, rows, post_gate(parts[1]), 1, S.N)
        store_block(comb, S.N * S.N, rows, comb_matrix(parts[2], iters, eps, S.N, DEEPSEEK), S.N, S.N)


@triton.jit
def _pre_from_partials(
    partials: tl.tensor, scale: tl.tensor, base: tl.tensor, options: tl.tuple, S: tl.constexpr, TOKENS: tl.constexpr, SLICES: tl.constexpr
) -> tl.tuple:
    """`partials` points at one token's lane."""
    _iters, eps, rms_eps = options
    k = tl.arange(0, padded(S.N + 1))
    sums = _sum_slices(partials, tl.where(k < S.N, k, S.MIXES) * TOKENS, k <= S.N, SLICES, (S.MIXES + 1) * TOKENS)
    factor = rms_factor(tl.sum(tl.where(k == S.N, sums, 0.0)), S.N * S.D, rms_eps)
    pre = ()
    for i in tl.static_range(S.N + 0):
        pre += (pre_gate(tl.sum(tl.where(k == i, sums, 0.0)) * factor * load_scalar(scale) + load_scalar(base + i), eps),)
    return pre


@triton.jit
def load_norm_weight(weight: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    return tl.load(weight + place[1], mask=place[1] < S.D // S.ALIGN * S.ALIGN, other=0.0).to(tl.float32)


@triton.jit
def _collapse(
    x: tl.tensor,
    strides: tl.tuple,
    pre: tl.tuple,
    norm_weight: tl.tensor,
    norm_eps: tl.tensor,
    y: tl.tensor,
    rows: tl.tuple,
    first: tl.tensor,
    S: tl.constexpr,
    SPAN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One token's SPAN columns from `first` on. With a norm that is all of them, twice if they exceed a tile."""
    factor = 1.0
    if norm_weight is not None and SPAN > COLUMNS:
        squares = tl.zeros((1, COLUMNS), tl.float32)
        for column in range(0, SPAN, COLUMNS):
            total = weighted_sum(load_tile(x, strides[0], strides[1], tile_place(rows, column, S, 1, COLUMNS), S.N, S), pre)
            squares += total * total
        factor = rms_factor(tl.sum(squares, 1, keep_dims=True), S.D, norm_eps)
    for column in range(0, SPAN, COLUMNS):
        place = tile_place(rows, first + column, S, 1, COLUMNS)
        total = weighted_sum(load_tile(x, strides[0], strides[1], place, S.N, S, True), pre)
        if norm_weight is not None:
            if SPAN > COLUMNS:
                total *= factor
            else:
                total *= rms_factor(tl.sum(total * total, 1, keep_dims=True), S.D, norm_eps)
            total *= load_norm_weight(norm_weight, place, S)
        store_tile(y, place, (total,), S, True)


@triton.jit(do_not_specialize=["tokens", "first_tile", "tiles", "iters"])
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
    token_stride: tl.tensor,
    stream_stride: tl.tensor,
    iters: tl.tensor,
    eps: tl.tensor,
    rms_eps: tl.tensor,
    norm_eps: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    SLICES: tl.constexpr,
    SPAN: tl.constexpr,
    COLUMNS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    SPANS: tl.constexpr,
    DEEPSEEK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A tile has WEIGHTS (0 or 1) pieces of work that find its weights, then SPANS for each token that collapse it."""
    PIECES: tl.constexpr = WEIGHTS + TOKENS * SPANS
    options = (iters, eps, rms_eps)
    for work in range(tl.program_id(0), tiles * PIECES, tl.num_programs(0)):
        tile, piece = work // PIECES, work % PIECES - WEIGHTS
        if counters is not None:
            wait_for(counters + tile, SLICES)
        elif EARLY:
            wait_for_all()
        partial = partials + tl.cast(tile, tl.int64) * (SLICES * (S.MIXES + 1) * TOKENS)
        rows = tile_rows(first_tile + tile, tokens, TOKENS)
        if WEIGHTS > 0 and piece < 0:
            _find_weights(partial, scale, base, stats, post, comb, rows, options, S, TOKENS, SLICES, DEEPSEEK)
        if SPANS > 0 and (piece >= 0) & (piece < rows[1] * SPANS):
            token = tile_rows(rows[0] + piece // SPANS, tokens, 1)
            if WEIGHTS > 0:
                pre = _pre_from_partials(partial + piece // SPANS, scale, base, options, S, TOKENS, SLICES)
            else:
                pre = load_weights(stats + S.MIXES, S.stats, token, S.N, 1)
            strides = (token_stride, stream_stride)
            _collapse(x, strides, pre, norm_weight, norm_eps, y, token, piece % SPANS * SPAN, S, SPAN, COLUMNS)
    if counters is not None and tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_all()  # so that the end of this kernel is also the end of the first pass
