"""The part of the layer's backward that needs whole tokens: from the gradients of y, post and comb to the *factors*.

A token's factors are the gradient of its projection flat(x) @ fn.T, and three numbers. With them, the gradient of the
streams can be found one tile at a time:

    dx[i] = pre[i] * (of_dy * norm_weight * dy + of_y * y) + of_x * x[i] + (gradient of the projection) @ fn[:, i]

Here y is sum_i pre[i] * x[i], before any norm. Without a norm, the bracket is dy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.blocks import as_rows, load_block, store_lane_sums, token_sums
from ..common.floats import load_scalar
from ..common.functions import rms_factor
from ..common.mixes import Mixes
from ..common.mixing_weights import BACKWARD_GROUP, gate_backward, head_logits, load_parameters, weights_backward
from ..common.partials import sum_partials
from ..common.ranges import Range, tile_range
from ..runtime import Launch, cdiv, empty, plan, programs
from ..target import load_mixes, store_block, store_mixes
from .arguments import Gradients, Options, Weights
from .gating import Gating, gating_arguments, inverse_rms_backward
from .shape import Shape


@triton.jit
def _store_factor(factors: tl.tensor, rows: Range, block: tl.tensor, SHAPE: tl.constexpr) -> None:
    store_block(factors, SHAPE.factors.length, rows, block, 1, 1)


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
    inner_eps: tl.tensor,
    outer_eps: tl.tensor,
    post_scale: tl.tensor,
    post_eps: tl.tensor,
    norm_eps: tl.tensor,
    SHAPE: tl.constexpr,
    GROUP: tl.constexpr,
    NORM: tl.constexpr,
    DEEPSEEK: tl.constexpr,
) -> None:
    """factors [tokens, FactorsRow], and in partials[tile] the tile's share of the gradients of base, then scale.

    A row of `products` holds each stream's inner product with norm_weight * dy; then, with a NORM, that with y.
    A tile is a block of GROUP tokens, one on each lane.
    """
    N: tl.constexpr = SHAPE.N
    STATS: tl.constexpr = SHAPE.stats
    ROW: tl.constexpr = SHAPE.factors
    gating = Gating(eps, inner_eps, outer_eps, post_scale, post_eps)
    if SHAPE.is_head:
        head_scale = load_scalar(scale)
    else:
        parameters = load_parameters(scale, base, N, GROUP)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, GROUP), tl.num_programs(0)):
        rows = tile_range(tile, tokens, GROUP)
        grad_pre = load_block(products, products_stride, rows, 1, N, GROUP)
        if NORM:
            pre = load_block(stats + STATS.pre, STATS.length, rows, 1, N, GROUP)
            with_y = load_block(products + N, products_stride, rows, 1, N, GROUP)
            of_dy = rms_factor(token_sums(pre * with_y, N), SHAPE.D, norm_eps)
            # In this order, since the cube of of_dy may leave float32's range.
            of_y = -(of_dy * token_sums(pre * grad_pre, N)) * of_dy * of_dy * (1.0 / SHAPE.D)
            grad_pre = of_dy * grad_pre + of_y * with_y
            _store_factor(factors + ROW.of_dy, rows, of_dy, SHAPE)
            _store_factor(factors + ROW.of_y, rows, of_y, SHAPE)
        inverse_rms = load_block(stats + STATS.inverse_rms, STATS.length, rows, 1, 1, GROUP)
        partial = partials + tl.cast(tile, tl.int64) * (SHAPE.MIXES + (1 if SHAPE.is_head else 3))
        if SHAPE.is_head:
            gate = load_block(stats, STATS.length, rows, 1, N, GROUP)
            grad = gate_backward(head_logits(gate, head_scale, base, N), grad_pre)
            store_lane_sums(partial, rows, grad, 1, N)
            store_lane_sums(partial + N, rows, token_sums(grad * gate, N), 1, 1)
            store_block(factors, ROW.length, rows, grad * head_scale * inverse_rms, 1, N)
            along_mixes = token_sums(grad * gate, N) * head_scale
        else:
            mixes = load_mixes(stats, STATS.length, rows, N, GROUP)
            of_post = load_block(grad_post, post_stride, rows, 1, N, GROUP)
            given = Mixes(grad_pre, of_post, load_block(grad_comb, comb_stride, rows, N, N, GROUP))
            grads = weights_backward(
                mixes, parameters, given, partial, rows, iters, gating.eps, gating.post_scale, N, DEEPSEEK
            )
            of_projection = Mixes(grads.pre * inverse_rms, grads.post * inverse_rms, grads.comb * inverse_rms)
            store_mixes(factors, ROW.length, rows, of_projection, N)
            along_gates = token_sums(grads.pre * mixes.pre + grads.post * mixes.post, N)
            along_mixes = along_gates + token_sums(grads.comb * mixes.comb, N)
        of_x = inverse_rms_backward(along_mixes, inverse_rms, SHAPE, gating)
        _store_factor(factors + ROW.of_x, rows, of_x, SHAPE)


@plan
def _plan(
    device: torch.device,
    tokens: int,
    shape: Shape,
    norm: bool,
    options: Options,
    post_stride: int,
    comb_stride: int,
    products_stride: int,
) -> Launch:
    group = BACKWARD_GROUP[shape.N]
    return Launch(
        factors_kernel,
        programs(cdiv(tokens, group), device),
        warps=1,
        tokens=tokens,
        post_stride=post_stride,
        comb_stride=comb_stride,
        products_stride=products_stride,
        iters=options.sinkhorn_iters,
        **gating_arguments(options),
        norm_eps=float(options.norm_eps),
        SHAPE=shape,
        GROUP=group,
        NORM=norm,
        DEEPSEEK=options.convention == "deepseek",
    )


def find_factors(
    products: Tensor,
    products_stride: int,
    stats: Tensor,
    grads: Gradients,
    weights: Weights,
    options: Options,
    shape: Shape,
) -> tuple[Tensor, Tensor]:
    """Each token's factors; and the gradients of base, then scale. The `weights` are contiguous."""
    tokens, n = stats.numel() // stats.shape[-1], shape.N
    (grad_post, post_stride), (grad_comb, comb_stride) = as_rows(grads.post, n), as_rows(grads.comb, n * n)
    factors = empty(stats, tokens, shape.factors.length)
    partials = empty(stats, cdiv(tokens, BACKWARD_GROUP[n]), shape.MIXES + (1 if shape.is_head else 3))
    norm = weights.norm_weight is not None
    _plan(stats.device, tokens, shape, norm, options, post_stride, comb_stride, products_stride).run(
        stats=stats,
        scale=weights.scale,
        base=weights.base,
        products=products,
        grad_post=grad_post,
        grad_comb=grad_comb,
        factors=factors,
        partials=partials,
    )
    return factors, sum_partials(partials)
