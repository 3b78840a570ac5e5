"""The layer's backward over the streams, in one pass: back through hc_pre, then through hc_post, or either alone.

As in the forward, a program owns a slice of the columns and walks through the tokens. Its slice of fn, and of fn's
gradient, stays on chip. The gradient of the streams between the two steps never goes to memory. Sums over a token's
columns, for post and comb, leave one partial result per slice.
"""

import triton
import triton.language as tl

from .lanes import tile_rows
from .operands import load_operands
from .primitives import pinned, widen
from .products import apart, dot_parts, parts_of, side_by_side, transposed
from .runtime import ASCEND
from .streams import (
    added,
    apply_post,
    filled,
    load_post,
    load_row,
    load_sources,
    load_tile,
    load_weights,
    source_gradients,
    store_tile,
    store_weights,
    tile_place,
)
from .token_gradients import collapse_backward, norm_backward


@triton.jit
def _laid_out_as(values: tl.tuple, at: tl.tensor, never: tl.tensor) -> tl.tuple:
    """`values`, spread over NVIDIA's threads as a load from `at` is.

    Triton would otherwise hand the layout of the matrix units on to all later arithmetic, and every sum over a token's
    columns would cross warps. It keeps the layout of a load that it does not prefetch, even if that load never runs.
    """
    if not ASCEND:  # noqa: SIM102
        if never:
            loaded = tl.load(at).to(tl.float32)
            values = [loaded + value for value in values]
    return values


@triton.jit
def _add_products(grad_fn: tl.tuple, streams: tl.tuple, grad_mixes: tl.tuple) -> tl.tuple:
    """grad_fn, transposed, plus this tile's share."""
    wide, out = side_by_side(streams), ()
    for i in tl.static_range(len(wide)):
        out += (dot_parts(transposed(parts_of(wide[i], wide[i].dtype)), grad_mixes, grad_fn[i]),)
    return out


@triton.jit
def _pre_backward(
    streams: tl.tuple,
    through_fn: tl.tuple,
    grad_y: tl.tensor,
    norm_weight: tl.tensor,
    stats: tl.tensor,
    factors: tl.tensor,
    rows: tl.tuple,
    place: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    """The gradient of the streams by the formula in token_gradients.py, and each value's share in norm_weight's."""
    TOKENS: tl.constexpr = grad_y.shape[0]
    pre = load_weights(stats + S.MIXES, S.stats, rows, S.N, TOKENS)
    a, b, c = load_weights(factors + S.MIXES, S.factors, rows, 3, TOKENS)
    norm_share = tl.zeros_like(grad_y)
    if norm_weight is not None:
        grad_y, norm_share = norm_backward(streams, pre, grad_y, load_row(norm_weight, place), a, b)
    return collapse_backward(streams, pre, grad_y, through_fn, c), norm_share


@triton.jit
def _post_backward(
    sources: tl.tuple,
    weights: tl.tuple,
    grads: tl.tuple,
    grad_f: tl.tensor,
    partial: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tuple,
    place: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    """Returns the gradient of x and writes that of f. `partial` gets the slice's share for comb, then for post."""
    N: tl.constexpr = len(grads)
    of_sources, grad_comb = source_gradients(grads, weights), ()
    for i in tl.static_range(N):
        for j in tl.static_range(N):
            grad_comb += (tl.sum(widen(sources[i]) * grads[j], 1),)
    store_tile(grad_f, place, of_sources[N:], S)
    store_weights(partial, N * N, rows, grad_comb)
    grad_post = [tl.sum(widen(sources[N]) * grad, 1) for grad in grads]
    store_weights(partial + tl.cast(tokens, tl.int64) * (N * N), N, rows, grad_post)
    return of_sources[:N]


@triton.jit(do_not_specialize=["first_token", "tokens", "first_tile", "tiles", "groups"])
def stream_gradients_kernel(
    x: tl.tensor,
    f: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    grad_out: tl.tensor,
    grad_y: tl.tensor,
    fn: tl.tensor,
    prepared: tl.tensor,
    norm_weight: tl.tensor,
    stats: tl.tensor,
    factors: tl.tensor,
    through_fn: tl.tensor,
    grad_x: tl.tensor,
    grad_f: tl.tensor,
    token_partials: tl.tensor,
    weight_partials: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    first_tile: tl.tensor,
    tiles: tl.tensor,
    groups: tl.tensor,
    token_stride: tl.tensor,
    stream_stride: tl.tensor,
    f_stride: tl.tensor,
    post_stride: tl.tensor,
    comb_stride: tl.tensor,
    grad_y_stride: tl.tensor,
    grad_token_stride: tl.tensor,
    grad_stream_stride: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    W: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Without f there is no hc_post, and without fn no hc_pre. `groups` programs per slice take the tiles in turn.

    The partial sums are for the tokens from `first_token` up to `tokens`. weight_partials[group] is that group's
    share of the gradient of fn, then of norm_weight. A launch may also do one job of three: the product with the
    `prepared` fn, into `through_fn`; from there to grad_x; or the weights.
    """
    N: tl.constexpr = S.N
    ROWS: tl.constexpr = W.ROWS
    COLUMNS: tl.constexpr = W.COLUMNS
    STREAMS: tl.constexpr = x.dtype.element_ty
    lane, mix = tl.arange(0, TOKENS)[:, None], tl.arange(0, ROWS)[None, :]
    for work in range(tl.program_id(0), groups * W.SLICES, tl.num_programs(0)):
        piece, group = work % W.SLICES, work // W.SLICES
        grad_fn, grad_norm = (), tl.zeros((TOKENS, COLUMNS), tl.float32)
        if prepared is not None:
            operands = load_operands(fn, prepared, piece, STREAMS, S, W)[0]
        if weight_partials is not None:
            grad_fn = transposed(side_by_side(filled(tl.zeros((ROWS, COLUMNS), tl.float32), N)))
        for tile in tl.range(group, tiles, groups, num_stages=STAGES):
            rows = tile_rows(first_tile + tile, tokens, TOKENS)
            place = tile_place(rows, piece * COLUMNS, S, TOKENS, COLUMNS)
            if fn is not None:
                at = factors + (rows[0] + lane) * S.factors + mix
                grad_mixes = parts_of(pinned(tl.load(at, mask=(lane < rows[1]) & (mix < S.MIXES), other=0.0)), STREAMS)
            in_buffer = (place[0] - tl.cast(first_tile, tl.int64) * TOKENS,) + place[1:]
            if prepared is not None:
                zeros = tl.zeros((TOKENS, operands[0][0].shape[1]), tl.float32)
                grads = apart([dot_parts(grad_mixes, operand, zeros) for operand in operands], N)
                grads = _laid_out_as(grads, x + place[0] * S.D + place[1], tokens < 0)
                if through_fn is not None:
                    store_tile(through_fn, in_buffer, grads, S)
            elif through_fn is not None:
                grads = load_tile(through_fn, N * S.D, S.D, in_buffer, N, S)
            else:
                grads = filled(tl.zeros((TOKENS, COLUMNS), tl.float32), N)
            sources = load_sources(x, f, (token_stride, stream_stride, f_stride), place, S)
            if f is not None:
                weights = load_post(post, comb, (post_stride, comb_stride), rows, N, TOKENS)
            if grad_out is not None:
                given = load_tile(grad_out, grad_token_stride, grad_stream_stride, place, N, S)
            if fn is None:
                grads = [grad.to(tl.float32) for grad in given]
            else:
                streams = sources if f is None else apply_post(sources, weights)
                grad_y_tile = widen(load_tile(grad_y, grad_y_stride, 0, place, 1, S)[0])
                grads, norm_share = _pre_backward(
                    streams, grads, grad_y_tile, norm_weight, stats, factors, rows, place, S
                )
                if grad_out is not None:
                    grads = added(grads, given)
                if weight_partials is not None:
                    grad_fn, grad_norm = _add_products(grad_fn, streams, grad_mixes), grad_norm + norm_share
            if grad_x is not None:
                if f is not None:
                    count, in_run = tokens - first_token, (rows[0] - first_token, rows[1])
                    partial = token_partials + piece * tl.cast(count, tl.int64) * (N * N + N)
                    grads = _post_backward(sources, weights, grads, grad_f, partial, count, in_run, place, S)
                store_tile(grad_x, place, grads, S)
        if weight_partials is not None:
            SIZE: tl.constexpr = S.MIXES * N * S.D
            share = weight_partials + tl.cast(group, tl.int64) * (SIZE + (0 if norm_weight is None else S.D))
            row, column = tl.arange(0, ROWS)[:, None], piece * COLUMNS + tl.arange(0, COLUMNS)
            by_stream = apart(transposed(grad_fn), N)
            for i in tl.static_range(N):
                at = share + row * (N * S.D) + i * S.D + column[None, :]
                tl.store(at, by_stream[i], mask=(row < S.MIXES) & (column[None, :] < S.D))
            if norm_weight is not None:
                tl.store(share + SIZE + column, tl.sum(grad_norm, 0), mask=column < S.D)
