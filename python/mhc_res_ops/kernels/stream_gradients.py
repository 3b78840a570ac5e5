"""The layer's backward over the streams, in one pass: back through hc_pre, then through hc_post, or either alone.

As in the forward, a program owns a slice of the columns and walks through the tokens. Its slice of fn, and of fn's
gradient, stays on chip. The gradient of the streams between the two steps never goes to memory. Sums over a token's
columns, for post and comb, leave one partial result per slice.
"""

import triton
import triton.language as tl

from .collapse import load_norm_weight
from .lanes import tile_rows
from .operands import load_operands
from .platform import ASCEND
from .primitives import pinned
from .products import apart, dot_parts, parts_of, side_by_side, transposed
from .streams import (
    apply_post,
    load_post,
    load_sources,
    load_tile,
    load_weights,
    store_tile,
    store_weights,
    tile_place,
    weighted_sum,
)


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
    """Returns the gradient of x, writes that of f, and leaves the slice's share for comb, then for post, in `partial`."""
    N: tl.constexpr = len(grads)
    grad_x, grad_comb = (), ()
    for i in tl.static_range(N):
        grad_x += (weighted_sum(grads, weights, i * N),)
        for j in tl.static_range(N):
            grad_comb += (tl.sum(sources[i].to(tl.float32) * grads[j], 1),)
    store_tile(grad_f, place, (weighted_sum(grads, weights, N * N),), S)
    store_weights(partial, N * N, rows, grad_comb)
    grad_post = [tl.sum(sources[N].to(tl.float32) * grad, 1) for grad in grads]
    store_weights(partial + tl.cast(tokens, tl.int64) * (N * N), N, rows, grad_post)
    return grad_x


@triton.jit(do_not_specialize=["tokens", "groups"])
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
    grad_x: tl.tensor,
    grad_f: tl.tensor,
    token_partials: tl.tensor,
    weight_partials: tl.tensor,
    tokens: tl.tensor,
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

    weight_partials[group] is that group's share of the gradient of fn, then of norm_weight.
    """
    N: tl.constexpr = S.N
    SLICES: tl.constexpr = W.SLICES
    ROWS: tl.constexpr = W.ROWS
    COLUMNS: tl.constexpr = W.COLUMNS
    STREAMS: tl.constexpr = x.dtype.element_ty
    lane, mix = tl.arange(0, TOKENS)[:, None], tl.arange(0, ROWS)[None, :]
    for work in range(tl.program_id(0), groups * SLICES, tl.num_programs(0)):
        piece, group = work % SLICES, work // SLICES
        column = piece * COLUMNS + tl.arange(0, COLUMNS)
        grad_norm = tl.zeros((TOKENS, COLUMNS), tl.float32)
        if fn is not None:
            operands = load_operands(fn, prepared, piece, STREAMS, S, W)
            WIDTH: tl.constexpr = operands[0][0].shape[1]
            grad_fn = [tl.zeros((WIDTH, ROWS), tl.float32) for _ in operands]
        for tile in tl.range(group, tl.cdiv(tokens, TOKENS), groups, num_stages=STAGES):
            rows = tile_rows(tile, tokens, TOKENS)
            place = tile_place(rows, piece * COLUMNS, S, TOKENS, COLUMNS)
            grads = ()
            if fn is not None:
                at = factors + (rows[0] + lane) * S.factors + mix
                grad_mixes = parts_of(pinned(tl.load(at, mask=(lane < rows[1]) & (mix < S.MIXES), other=0.0)), STREAMS)
                zeros = tl.zeros((TOKENS, WIDTH), tl.float32)
                grads = apart([dot_parts(grad_mixes, operand, zeros) for operand in operands], N)
                grads = _laid_out_as(grads, grad_x + place[0] * S.D + place[1], tokens < 0)
            sources = load_sources(x, f, (token_stride, stream_stride, f_stride), place, S)
            streams = sources
            if f is not None:
                weights = load_post(post, comb, (post_stride, comb_stride), rows, N, TOKENS)
            if grad_out is not None:
                given = load_tile(grad_out, grad_token_stride, grad_stream_stride, place, N, S)
            if fn is None:
                grads = [grad.to(tl.float32) for grad in given]
            else:
                if f is not None:
                    streams = apply_post(sources, weights)
                pre = load_weights(stats + S.MIXES, S.stats, rows, N, TOKENS)
                a, b, c = load_weights(factors + S.MIXES, S.factors, rows, 3, TOKENS)
                grad_sum = load_tile(grad_y, grad_y_stride, 0, place, 1, S)[0].to(tl.float32)
                if norm_weight is not None:
                    y = weighted_sum(streams, pre)
                    grad_norm += grad_sum * a * y
                    grad_sum = grad_sum * a * load_norm_weight(norm_weight, place, S) + b * y
                summed = ()
                for i in tl.static_range(N):
                    total = pre[i] * grad_sum + c * streams[i].to(tl.float32)
                    if grad_out is not None:
                        total += given[i].to(tl.float32)
                    summed += (total + grads[i],)
                grads, wide, gathered = summed, side_by_side(streams), ()
                for i in tl.static_range(len(wide)):
                    gathered += (dot_parts(transposed(parts_of(wide[i], STREAMS)), grad_mixes, grad_fn[i]),)
                grad_fn = gathered
            if f is not None:
                partial = token_partials + piece * tl.cast(tokens, tl.int64) * (N * N + N)
                grads = _post_backward(sources, weights, grads, grad_f, partial, tokens, rows, place, S)
            store_tile(grad_x, place, grads, S)
        if fn is not None:
            SIZE: tl.constexpr = S.MIXES * N * S.D
            share = weight_partials + tl.cast(group, tl.int64) * (SIZE + (0 if norm_weight is None else S.D))
            row, by_stream = tl.arange(0, ROWS)[:, None], apart(transposed(grad_fn), N)
            for i in tl.static_range(N):
                at = share + row * (N * S.D) + i * S.D + column[None, :]
                tl.store(at, by_stream[i], mask=(row < S.MIXES) & (column[None, :] < S.D))
            if norm_weight is not None:
                tl.store(share + SIZE + column, tl.sum(grad_norm, 0), mask=column < S.D)
