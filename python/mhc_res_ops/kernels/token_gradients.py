"""The part of the layer's backward that needs whole tokens: from the gradients of y, post and comb to `factors`.

A token's row of factors holds the gradient of its unnormalised mixes, then three numbers a, b and c with

    d x[i] = pre[i] * (a * norm_weight * dy + b * sum_j pre[j] * x[j]) + c * x[i] + (gradient of the mixes) @ fn[:, i]
"""

import triton
import triton.language as tl

from .collapse import rms_factor
from .lanes import fold, load_block, load_parts, store_block, store_lane_sums, store_parts, tile_rows
from .mixing_weights import gate_backward, head_logits, load_parameters, weights_backward
from .primitives import load_scalar, widen
from .streams import (
    added,
    apply_post,
    filled,
    load_post,
    load_row,
    load_sources,
    load_tile,
    load_weights,
    store_weights,
    tile_place,
    weighted_sum,
)


@triton.jit
def norm_backward(
    streams: tl.tuple, pre: tl.tuple, grad_y: tl.tensor, norm_weight: tl.tensor, a: tl.tensor, b: tl.tensor
) -> tl.tuple:
    """For a tile: the gradient of y before the norm, and each value's share in the gradient of norm_weight."""
    y, scaled = weighted_sum(streams, pre), grad_y * a
    return scaled * norm_weight + b * y, scaled * y


@triton.jit
def collapse_backward(
    streams: tl.tuple, pre: tl.tuple, grad_y: tl.tensor, through_fn: tl.tuple, c: tl.tensor
) -> tl.tuple:
    """For a tile: the gradient of the streams, given that of y before the norm and the last term of the formula."""
    through_y, through_rms = [weight * grad_y for weight in pre], [c * widen(stream) for stream in streams]
    return added(added(through_fn, through_y), through_rms)


@triton.jit
def _add_products(totals: tl.tuple, streams: tl.tuple, other: tl.tensor) -> tl.tuple:
    return added(totals, [widen(stream) * other for stream in streams])


@triton.jit(do_not_specialize=["tokens"])
def inner_products_kernel(
    x: tl.tensor,
    f: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    grad_y: tl.tensor,
    norm_weight: tl.tensor,
    stats: tl.tensor,
    products: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    stream_stride: tl.tensor,
    f_stride: tl.tensor,
    post_stride: tl.tensor,
    comb_stride: tl.tensor,
    grad_y_stride: tl.tensor,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """products[token] = each stream times norm_weight * dy; then, with a norm, each stream times the unnormalised y.

    After a fused hc_post the streams are computed again from its inputs, so that they need not be saved as well.
    """
    N: tl.constexpr = S.N
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        rows = tile_rows(token, tokens, 1)
        if f is not None:
            weights = load_post(post, comb, (post_stride, comb_stride), rows, S.N, 1)
        if norm_weight is not None:
            pre = load_weights(stats + S.MIXES, S.stats, rows, S.N, 1)
        with_grad = filled(tl.zeros((1, COLUMNS), tl.float32), N)
        with_y = with_grad
        for first in range(0, S.D, COLUMNS):
            place = tile_place(rows, first, S, 1, COLUMNS)
            streams = load_sources(x, f, (token_stride, stream_stride, f_stride), place, S)
            grad = widen(load_tile(grad_y, grad_y_stride, 0, place, 1, S)[0])
            if f is not None:
                streams = apply_post(streams, weights)
            if norm_weight is not None:
                grad *= load_row(norm_weight, place)
                with_y = _add_products(with_y, streams, weighted_sum(streams, pre))
            with_grad = _add_products(with_grad, streams, grad)
        store_weights(products, 2 * S.N, rows, [tl.sum(total, 1) for total in with_grad])
        if norm_weight is not None:
            store_weights(products + S.N, 2 * S.N, rows, [tl.sum(total, 1) for total in with_y])


@triton.jit
def _total(block: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return fold(fold(block, 0, N, N), 1, N, N)


@triton.jit(do_not_specialize=["tokens", "iters"])
def factors_kernel(
    stats: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    products: tl.tensor,
    grad_post: tl.tensor,
    grad_comb: tl.tensor,
    factors: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    post_stride: tl.tensor,
    comb_stride: tl.tensor,
    products_stride: tl.tensor,
    iters: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    S: tl.constexpr,
    GROUP: tl.constexpr,
    NORM: tl.constexpr,
    DEEPSEEK: tl.constexpr,
) -> None:
    """Also leaves in partials[tile] the tile's share of the gradients of base, then scale."""
    N: tl.constexpr = S.N
    HEAD: tl.constexpr = S.MIXES == N
    if not HEAD:
        parameters = load_parameters(scale, base, N, GROUP)
    else:
        head_scale = load_scalar(scale)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, GROUP), tl.num_programs(0)):
        rows = tile_rows(tile, tokens, GROUP)
        grad_pre = load_block(products, products_stride, rows, 1, N, GROUP)
        if NORM:
            pre = load_block(stats + S.MIXES, S.stats, rows, 1, N, GROUP)
            with_y = load_block(products + N, products_stride, rows, 1, N, GROUP)
            a = rms_factor(_total(pre * with_y, N), S.D, norm_eps)
            b = -(a * _total(pre * grad_pre, N)) * a * a * (1.0 / S.D)  # in this order, as a**3 may leave the range
            grad_pre = a * grad_pre + b * with_y
            store_block(factors + S.MIXES, S.factors, rows, a, 1, 1)
            store_block(factors + S.MIXES + 1, S.factors, rows, b, 1, 1)
        inverse_rms = load_block(stats + S.MIXES + N, S.stats, rows, 1, 1, GROUP)
        partial = partials + tl.cast(tile, tl.int64) * (S.MIXES + (1 if HEAD else 3))
        if HEAD:
            gate = load_block(stats, S.stats, rows, 1, N, GROUP)
            grad = gate_backward(head_logits(gate, head_scale, base, N), grad_pre)
            store_lane_sums(partial, rows, grad, 1, N)
            store_lane_sums(partial + N, rows, _total(grad * gate, N), 1, 1)
            store_block(factors, S.factors, rows, grad * head_scale * inverse_rms, 1, N)
            along = _total(grad * gate, N) * head_scale
        else:
            mixes = load_parts(stats, S.stats, rows, N, GROUP)
            grads = (grad_pre, load_block(grad_post, post_stride, rows, 1, N, GROUP))
            grads += (load_block(grad_comb, comb_stride, rows, N, N, GROUP),)
            grads = weights_backward(mixes, parameters, grads, partial, rows, iters, eps, N, DEEPSEEK)
            store_parts(factors, S.factors, rows, [grad * inverse_rms for grad in grads], N)
            along = _total(grads[0] * mixes[0] + grads[1] * mixes[1], N) + _total(grads[2] * mixes[2], N)
        store_block(
            factors + S.MIXES + 2, S.factors, rows, along * inverse_rms * inverse_rms * (-1.0 / (N * S.D)), 1, 1
        )
